"""Compile Numba kernels for fixed sizes, once per machine."""

import functools
from collections.abc import Callable
from typing import Any

import numba

from petsctorch.codegen.cpu.numba_cache import DiskCache

Kernel = Callable[..., Any]

# Blanket fastmath would also let LLVM drop the checks for NaN and infinity.
# Even these can fold math.isfinite(a + b) to True, so kernels test abs(x) < math.inf.
_FAST_MATH = {"contract", "reassoc", "nsz"}

# For helpers that kernels call: compiled into the caller, so its constants reach them.
inlined = numba.njit(inline="always", error_model="numpy")
# The same, but left to LLVM: a long kernel with many calls compiles several times faster.
subroutine = numba.njit(  # type: ignore[call-overload]
    forceinline=True, error_model="numpy", fastmath=_FAST_MATH, no_cpython_wrapper=True
)


def specialised(build: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Turn `build(*constants) -> function` into `build(*constants) -> compiled kernel`.

    LLVM unrolls and vectorises only loops whose bounds it knows, so `build` closes over them.
    The constants need a stable `repr`, which names the kernel in the disk cache. Kernels release
    the GIL, and divide by zero as NumPy does.
    """

    @functools.cache
    @functools.wraps(build)
    def compiled(*constants: Any) -> Kernel:
        function = build(*constants)
        # Numba links by name and a per-process counter, so kernels that different processes
        # cached could otherwise run each other's code.
        function.__qualname__ = f"{build.__module__}.{build.__name__}{constants!r}"
        kernel: Any = numba.njit(nogil=True, error_model="numpy", fastmath=_FAST_MATH)(function)
        kernel._cache = DiskCache(build, constants)
        return kernel

    return compiled
