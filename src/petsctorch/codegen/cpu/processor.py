"""The processor that kernels are compiled for."""

import os

from llvmlite import binding

# Numba's variables, so that one setting serves a program that uses both.
NAME = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if NAME == "generic" else binding.get_host_cpu_features().flatten()
)

_ENABLED = FEATURES.split(",")
VECTOR_BYTES = 64 if "+avx512f" in _ENABLED else 32 if "+avx" in _ENABLED else 16
VECTOR_REGISTERS = 16 if "+sse2" in _ENABLED and VECTOR_BYTES < 64 else 32
