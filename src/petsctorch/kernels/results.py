"""Allocate a function's results, or check those that the caller brought."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.checks import common_batch


class Result(NamedTuple):
    """The layout of one result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, like: Tensor) -> Tensor:
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


def dense(shape: Sequence[int], dtype: torch.dtype, by_columns: bool = False) -> Result:
    """Return a layout without gaps. Blocks lie by columns where torch.linalg's do."""
    order = list(reversed(range(len(shape))))
    if by_columns:
        order[:2] = order[1::-1]
    strides, step = [0] * len(shape), 1
    for d in order:
        strides[d], step = step, step * max(shape[d], 1)
    return Result(tuple(shape), tuple(strides), dtype)


def factor_results(a: Tensor) -> tuple[Result, Result]:
    """Return the results of a factorisation: blocks like a's, and `info`."""
    return dense(a.shape, a.dtype, by_columns=True), dense(a.shape[:-2], torch.int32)


def applied_result(a: Tensor, b: Tensor, by_columns: bool = True) -> tuple[Result]:
    """Return the result of solving or multiplying b by a."""
    batch: Any = common_batch(a.shape[:-2], b.shape[:-2])
    return (dense((*batch, a.shape[-2], b.shape[-1]), a.dtype, by_columns),)


def given(out: Any, count: int = 1) -> tuple[Any, ...]:
    """Return the `out` argument of a function with `count` results as a tuple."""
    if out is None:
        return ()
    if count == 1:
        return (out,)
    if not isinstance(out, tuple | list) or len(out) != count:
        found = len(out) if isinstance(out, tuple | list) else type(out).__name__
        raise TypeError(f"out must be a tuple of {count} tensors; got {found}")
    return tuple(out)


def require_fit(name: str, out: Any, result: Result, like: Tensor, resize: bool = True) -> None:
    """Require that `out` can take `result`. As in torch, one with no elements is resized."""
    if not isinstance(out, Tensor):
        raise TypeError(f"{name}: out must be a torch tensor, not {type(out).__name__}")
    if out.dtype != result.dtype:
        raise TypeError(f"{name}: out has dtype {out.dtype}, but the result has {result.dtype}")
    if out.device != like.device:
        raise ValueError(f"{name}: out is on {out.device}, but the inputs are on {like.device}")
    if out.shape != result.shape:
        if out.numel():
            raise ValueError(
                f"{name}: out has shape {tuple(out.shape)}, "
                f"but the result has shape {tuple(result.shape)}"
            )
        if resize:
            out.resize_(result.shape)
    strides = out.stride()
    if 0 in strides and out.numel() and distinct_bytes(out) < out.nbytes:
        raise ValueError(f"{name}: out is expanded (strides {strides}), so its entries overlap")


def distinct_bytes(tensor: Tensor) -> int:
    """Return the bytes of a tensor, counting an expanded dimension once."""
    nbytes = tensor.nbytes
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        nbytes //= length if length and not stride else 1
    return nbytes


def may_overlap(first: Tensor, second: Tensor) -> bool:
    if first.is_meta:
        return first.untyped_storage() is second.untyped_storage()
    (start, stop), (other_start, other_stop) = _extent(first), _extent(second)
    return start < other_stop and other_start < stop


def coincide(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors are the same view of the same memory."""
    return _placement(first) == _placement(second)


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    reach = sum([(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)])
    return start, start + (reach + 1) * tensor.itemsize


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.is_conj()
