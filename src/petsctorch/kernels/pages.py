"""Put large tensors on huge pages, as NumPy does with its arrays and torch does not.

Faulting one in by small pages would take several times as long as the kernel that fills it.
"""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_SMALLEST_BYTES = 1 << 22


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return uninitialised, contiguous storage that starts on a cache line."""
    return on_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages under a new tensor that has no gaps, and return it."""
    if tensor.nbytes >= _SMALLEST_BYTES and tensor.is_cpu:
        lead = -tensor.data_ptr() % mmap.PAGESIZE
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them.
            _madvise()(tensor.data_ptr() + lead, tensor.nbytes - lead, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise
