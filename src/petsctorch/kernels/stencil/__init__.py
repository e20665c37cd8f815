"""Products with a stencil."""
