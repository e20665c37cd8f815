"""Check the functions' arguments. Shapes may be symbolic, under torch.compile."""

from collections.abc import Sequence

import torch
from torch import Tensor

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def require_matrices(name: str, first: Tensor, second: Tensor | None = None) -> None:
    """Require dense stacks of matrices with one floating dtype and one device."""
    both = (first,) if second is None else (first, second)
    for tensor in both:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} takes torch tensors, not {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} takes dense tensors, not {tensor.layout}")
    last = both[-1]
    if first.dtype != last.dtype or first.dtype not in _DTYPES:
        dtypes = " and ".join(str(tensor.dtype) for tensor in both)
        raise TypeError(
            f"{name} needs one dtype of float32, float64, complex64 and complex128; got {dtypes}"
        )
    if first.device != last.device:
        raise ValueError(f"{name} needs one device; got {first.device} and {last.device}")
    if first.dim() < 2 or last.dim() < 2:
        raise shape_error(name, "at least two dimensions; make a vector v[..., None]", *both)


def require_square(name: str, a: Tensor, b: Tensor | None = None, left: bool = True) -> None:
    """Require square blocks, and right-hand sides that fit them on the given side."""
    require_matrices(name, a, b)
    rows, columns = a.shape[-2:]
    if rows != columns:
        raise shape_error(name, "square blocks", *((a,) if b is None else (a, b)))
    if b is not None:
        if b.shape[-2 if left else -1] != rows:
            side = "rows" if left else "columns"
            raise shape_error(name, f"right-hand sides with {rows} {side}", a, b)
        require_broadcast(name, a, b)


def require_broadcast(name: str, a: Tensor, b: Tensor) -> None:
    if common_batch(a.shape[:-2], b.shape[:-2]) is None:
        raise shape_error(name, "batches that broadcast", a, b)


def common_batch(first: Sequence[int], second: Sequence[int]) -> Sequence[int] | None:
    """Broadcast two shapes, in a tenth of the time of torch.broadcast_shapes."""
    if first == second:
        return first
    dims = max(len(first), len(second))
    batch = []
    for d in range(-dims, 0):
        one = first[d] if -d <= len(first) else 1
        other = second[d] if -d <= len(second) else 1
        if one != other and one != 1 and other != 1:
            return None
        batch.append(other if one == 1 else one)
    return batch


def shape_error(name: str, need: str, *tensors: Tensor) -> ValueError:
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
    return ValueError(f"{name} needs {need}; got {'shapes' if tensors[1:] else 'shape'} {shapes}")
