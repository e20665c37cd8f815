"""Tensors and sizes as the CPU kernels take them."""

import torch
from torch import Tensor

TYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in (torch.float64, torch.float32, torch.int64, torch.int32, torch.int16, torch.uint8)
}


def address(tensor: Tensor | None) -> int:
    """Return where a tensor's first element lies, or 0 for None."""
    return 0 if tensor is None else tensor.data_ptr()


def vector_layout(x: Tensor, out: Tensor) -> tuple[int, int, int, int, int]:
    """Return the columns of two (N,) or (N, k) tensors, and each one's row and column strides."""
    if x.ndim == 1:
        return 1, x.stride(0), 0, out.stride(0), 0
    return x.shape[1], x.stride(0), x.stride(1), out.stride(0), out.stride(1)


def unrolled_size(size: int, count: int, largest: int = 8) -> int:
    """Return the size to compile for, or 0 for the kernel that takes any size."""
    return size if size <= largest and count >= 1024 else 0
