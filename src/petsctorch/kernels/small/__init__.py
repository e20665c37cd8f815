"""Algebra on one small block, inside the kernels of any family."""
