"""The public functions: their checks, gradients and torch operators."""
