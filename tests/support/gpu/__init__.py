"""Checks of the Triton kernels, which `scripts/gpu-check` runs. They need no pytest."""
