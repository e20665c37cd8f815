"""Pick a kernel's implementation by device, dtype and block size.

A family of kernels is a module of the same name in each back end's folder, with the same
functions: `_torch/lu.py` always, `_cpu/lu.py` and `_triton/lu.py` where the table says so.
"""

import functools
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_FOLDERS = {"torch": "_torch", "numba": "_cpu", "triton": "_triton"}
_REAL = (torch.float32, torch.float64)
ANY_SIZE = sys.maxsize


class Row(NamedTuple):
    """The largest block size that each fast back end takes; 0 if it lacks the family."""

    numba: int = 0
    triton: int = 0
    numba_dtypes: tuple[torch.dtype, ...] = _REAL


TABLE: dict[str, Row] = {
    "cholesky": Row(numba=32, triton=32),
    "inverse": Row(numba=32, triton=32),
    "lines": Row(numba=48, triton=32),
    "lu": Row(numba=32, triton=32),
    "product": Row(numba=16, triton=16),
    "stencil": Row(numba=1024, triton=32),  # The kernel keeps 108 points' weights on the stack.
    "sparse_blocks": Row(numba=ANY_SIZE, triton=ANY_SIZE),
    "sweeps": Row(numba=ANY_SIZE, triton=32),
    "low_rank": Row(numba=ANY_SIZE, triton=ANY_SIZE),
    "tiles": Row(numba=ANY_SIZE, triton=32),
    "triangular": Row(numba=32, triton=32),
}


def pick(family: str, like: torch.Tensor, size: int) -> Any:
    """Return the module of `family` for blocks of `size` with the device and dtype of `like`."""
    row = TABLE[family]
    if _forced == "triton" or (_forced is None and like.is_cuda):
        if 0 < size <= row.triton and like.dtype in _REAL and _has_triton():
            return _module("triton", family)
    elif _forced != "torch" and like.is_cpu and 0 < size <= row.numba:
        return _module("numba" if like.dtype in row.numba_dtypes else "torch", family)
    return _module("torch", family)


@contextmanager
def forced(backend: str) -> Iterator[None]:
    """Use `backend` in the whole process wherever the table allows it, and plain torch elsewhere.

    "triton" takes CPU tensors too, for Triton's interpreter. Operators keep the back end that
    they were built with.
    """
    global _forced
    before, _forced = _forced, _known(backend)
    try:
        yield
    finally:
        _forced = before


def forced_backend() -> str | None:
    return _forced


def _known(backend: str | None) -> str | None:
    if backend is not None and backend not in _FOLDERS:
        raise ValueError(
            f"the kernel back end (PETSCTORCH_KERNELS) must be one of {', '.join(_FOLDERS)}; "
            f"got {backend!r}"
        )
    return backend


@functools.cache
def _has_triton() -> bool:
    try:
        importlib.import_module("petsctorch.kernels._triton.launch")
    except Exception as error:  # A broken installation can raise anything.
        warn_without_triton(f"{error}; Triton comes with the extra petsctorch[gpu]")
        return False
    return True


def warn_without_triton(reason: str) -> None:
    """Say that plain torch stands in for a Triton kernel, once in a process."""
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"petsctorch runs plain torch, which is slower, where Triton fails: {reason}",
            RuntimeWarning,
            stacklevel=2,
        )


@functools.cache
def _module(backend: str, family: str) -> Any:
    return importlib.import_module(f"petsctorch.kernels.{_FOLDERS[backend]}.{family}")


_warned = False
_forced = _known(os.environ.get("PETSCTORCH_KERNELS") or None)
