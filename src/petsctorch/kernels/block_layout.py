"""Where the blocks of a block-diagonal matrix lie, grouped by size."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from petsctorch.kernels.errors import raise_for_failed


class Group(NamedTuple):
    """Blocks of one size. With equal sizes throughout, `numbers` and `starts` are None."""

    size: int
    blocks: int
    numbers: Tensor | None = None  # Each block's place among all the blocks.
    starts: Tensor | None = None  # Each block's first row.

    @property
    def nbytes(self) -> int:
        return sum(index.nbytes for index in (self.numbers, self.starts) if index is not None)

    def numbers_of(self, members: Tensor) -> Tensor:
        """Turn places within the group into places among all the blocks."""
        return members if self.numbers is None else self.numbers[members.to(self.numbers.device)]

    def first_rows(self) -> Tensor:
        return torch.arange(self.blocks) * self.size if self.starts is None else self.starts

    def rows(self) -> Tensor:
        """Return each block's rows, as (blocks, size)."""
        return self.first_rows()[:, None] + torch.arange(self.size)


# `read(group, first, last)` returns those members of the group as (last - first, n, n). The
# result is only to be read, and only until the next call, so a reader may reuse its buffer.
Reader = Callable[[Group, int, int], Tensor]


def checked_sizes(sizes: Sequence[int] | Tensor, name: str = "sizes", smallest: int = 1) -> Tensor:
    """Return a sequence of integers as a 1-D int64 tensor on the CPU, which it does not share."""
    array = np.array(sizes.cpu().numpy() if isinstance(sizes, Tensor) else sizes)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a sequence of integers; got {array.dtype} of shape {array.shape}"
        )
    if array.size and array.min() < smallest:
        raise ValueError(
            f"{name} must be at least {smallest}, but entry {array.argmin()} is {array.min()}"
        )
    return torch.from_numpy(array.astype(np.int64, copy=False))


def offsets_of(lengths: Tensor) -> Tensor:
    """Return where each of consecutive runs of these lengths begins."""
    return lengths.cumsum(0) - lengths


def members_by_key(keys: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each distinct key with the ascending places that hold it."""
    ordered, places = keys.sort(stable=True)
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    return zip(distinct.tolist(), places.split(counts.tolist()), strict=False)


def groups_of(sizes: Tensor) -> list[Group]:
    """Group consecutive blocks of these `checked_sizes`."""
    if len(sizes) and bool((sizes == sizes[0]).all()):
        return [Group(int(sizes[0]), len(sizes))]
    starts = offsets_of(sizes)
    return [
        Group(size, len(numbers), compact(numbers), compact(starts[numbers]))
        for size, numbers in members_by_key(sizes)
    ]


def same_groups(these: Sequence[Group], those: Sequence[Group]) -> bool:
    """Say whether two lists of groups describe the same blocks."""
    return [group[:2] for group in these] == [group[:2] for group in those] and all(
        a.starts is b.starts
        or (a.starts is not None and b.starts is not None and a.starts.equal(b.starts))
        for a, b in zip(these, those, strict=True)
    )


def block_place(groups: Sequence[Group], number: int) -> range:
    """Return the rows of the block with this number."""
    for group in groups:
        if group.numbers is None or group.starts is None:
            return range(number * group.size, (number + 1) * group.size)
        for start in group.starts[group.numbers == number].tolist():
            return range(start, start + group.size)
    raise IndexError(f"there is no block {number}")


def raise_for_numbers(failed: list[int], batch: Sequence[int], fault: str) -> None:
    """Raise SingularBlockError for blocks with these row-major numbers in a batch of this shape."""
    mask = torch.zeros(batch, dtype=torch.bool, device="cpu")
    mask.view(-1)[failed] = True
    raise_for_failed(mask, fault)


def compact(indices: Tensor, device: torch.device | None = None) -> Tensor:
    """Return contiguous indices on `device`, in 32 bits if they fit."""
    fits = not indices.numel() or int(indices.max()) < 2**31
    return indices.to(device, torch.int32 if fits else torch.int64).contiguous()


def check_values(name: str, values: Sequence[object]) -> None:
    """Raise TypeError unless all `values` are dense tensors of one supported dtype and device."""
    for value in values:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            found = value.layout if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{name} must be dense torch tensors; got {found}")
        if value.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
            raise TypeError(f"{name} must be float32, float64 or complex; got {value.dtype}")
        first = values[0]
        assert isinstance(first, Tensor)
        if value.dtype != first.dtype or value.device != first.device:
            raise TypeError(
                f"{name} must share a dtype and device; got {first.dtype} on "
                f"{first.device} and {value.dtype} on {value.device}"
            )
