"""Numba kernels, specialised on block size and cached on disk."""
