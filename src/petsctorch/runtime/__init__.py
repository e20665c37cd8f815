"""Threads per rank, failing together, and the few ctypes calls into PETSc."""
