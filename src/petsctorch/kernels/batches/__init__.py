"""Stacks that are larger than memory."""
