"""The block-diagonal operator."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from petsctorch.kernels.block_diagonal._packed import PackedBlocks, fault_of
from petsctorch.kernels.block_layout import (
    Group,
    Reader,
    check_values,
    checked_sizes,
    groups_of,
    offsets_of,
    raise_for_numbers,
)
from petsctorch.kernels.operator import Operator


class BlockDiagonal(Operator):
    """A block-diagonal matrix, factored once and applied often. It shares no memory with `blocks`.

    blocks: a tensor (..., n, n); or a sequence of square tensors of any sizes; or, with `sizes`,
        a 1-D tensor of all entries, block after block and row by row.
    factor: "lu" (pivoted, backward stable), "inverse" (the fastest solve), "cholesky" (reads the
        lower triangles), or None if the operator is only multiplied.
    precision: how the factors are stored: "full", "single", "half" or "adaptive".
    keep_blocks: False holds the factors alone, and gives up `multiply`.

    Raises SingularBlockError, with the blocks' indices, if any cannot be factored.
    """

    def __init__(
        self,
        blocks: Tensor | Sequence[Tensor],
        *,
        sizes: Sequence[int] | Tensor | None = None,
        factor: str | None = "lu",
        precision: str = "full",
        keep_blocks: bool = True,
    ) -> None:
        values, self._sizes = _joined(blocks, None if sizes is None else checked_sizes(sizes))
        if factor is None and (precision != "full" or not keep_blocks):
            raise ValueError("precision and keep_blocks apply to factors, but factor is None")
        if self._sizes is None:
            super().__init__(values.shape[:-1], values.dtype, values.device)
            self._groups = [Group(values.shape[-1], math.prod(values.shape[:-2]))]
        else:
            super().__init__((int(self._sizes.sum()),), values.dtype, values.device)
            self._groups = groups_of(self._sizes)
        self._values_shape = values.shape
        self._factor = factor
        self._blocks = self._factors = None
        if keep_blocks:
            self._blocks = PackedBlocks(self._groups, None, "full", values)
        if factor is not None:
            self._factors = PackedBlocks(self._groups, factor, precision, values)
        self.update(values)

    @property
    def nbytes(self) -> int:
        """The bytes of the packed blocks, their factors and their indices."""
        held = (self._blocks, self._factors, self._sizes, *self._groups)
        return sum(part.nbytes for part in held if part is not None)

    def update(self, blocks: Tensor | Sequence[Tensor]) -> None:
        """Take new values for blocks of the same sizes, and factor them in the same storage.

        After a SingularBlockError, `solve` refuses to run until an update succeeds.
        """
        values, sizes = _joined(blocks, self._sizes if isinstance(blocks, Tensor) else None)
        if sizes is not None and self._sizes is not None and not torch.equal(sizes, self._sizes):
            raise ValueError("update needs blocks of the same sizes, in the same order")
        held = (tuple(self._values_shape), self.dtype, self.device)
        if (given := (tuple(values.shape), values.dtype, values.device)) != held:
            raise ValueError(f"update needs blocks of {held}, as before; got {given}")
        self._track(values)
        self._factored = False
        read = self._reader(values.detach())
        if self._blocks is not None:
            self._blocks.fill(read)
        if self._factors is not None and (failed := self._factors.fill(read)):
            batch = values.shape[:-2] if self._sizes is None else self._sizes.shape
            raise_for_numbers(failed, batch, fault_of(self._factor))
        self._factored = True

    def _reader(self, values: Tensor) -> Reader:
        if self._sizes is None or len(self._groups) == 1:
            only = self._groups[0]
            stack = values.reshape(only.blocks, only.size, only.size)
            return lambda _, first, last: stack[first:last]
        offsets = offsets_of(self._sizes**2)

        def read(group: Group, first: int, last: int) -> Tensor:
            places = offsets[group.numbers_of(torch.arange(first, last))].to(values.device)
            windows = values.unfold(0, group.size**2, 1)
            if values.requires_grad:  # The gradient of every window would be far too large.
                rows = values[places[:, None] + torch.arange(group.size**2, device=values.device)]
            else:
                rows = windows.index_select(0, places)
            return rows.view(-1, group.size, group.size)

        return read

    def _kept_blocks(self) -> PackedBlocks:
        if self._blocks is None:
            raise RuntimeError("this BlockDiagonal can only solve: it has keep_blocks=False")
        return self._blocks

    def _multiply(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        self._kept_blocks().apply(x, out, transpose)

    def _write_diagonal(self, out: Tensor) -> None:
        for group in self._groups:
            if group.blocks and group.size:
                blocks = self._kept_blocks().read(group, 0, group.blocks)
                out[group.rows()] = blocks.diagonal(dim1=1, dim2=2)

    def _solve(self, b: Tensor, out: Tensor, transpose: bool) -> None:
        if self._factors is None:
            raise RuntimeError("this BlockDiagonal cannot solve: it has factor=None")
        if not self._factored:
            raise RuntimeError("this BlockDiagonal cannot solve: its last update failed")
        self._factors.apply(b, out, transpose)

    def _plain_multiply(self, values: Sequence[Tensor], x: Tensor, transpose: bool) -> Tensor:
        read, result = self._reader(values[0]), torch.zeros_like(x)
        for group in self._groups:
            blocks = read(group, 0, group.blocks)
            rows = group.rows().to(x.device)
            result = result.index_put((rows,), (blocks.mT if transpose else blocks) @ x[rows])
        return result


def kept_blocks(operator: BlockDiagonal) -> tuple[list[Group], Reader]:
    """Return where an operator's blocks lie, and how to read them."""
    return operator._groups, operator._kept_blocks().read


def _joined(
    blocks: Tensor | Sequence[Tensor], sizes: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return a stack (..., n, n) and None, or all entries in one row and the blocks' sizes."""
    if not isinstance(blocks, list | tuple):
        check_values("blocks", [blocks])
        assert isinstance(blocks, Tensor)
        if sizes is None and (blocks.ndim < 2 or blocks.shape[-1] != blocks.shape[-2]):
            raise ValueError(f"blocks must have shape (..., n, n); got {tuple(blocks.shape)}")
        if sizes is not None and blocks.shape != (needed := (int((sizes**2).sum()),)):
            raise ValueError(
                f"blocks of these sizes need entries of shape {needed}; got {tuple(blocks.shape)}"
            )
        return blocks, sizes
    if sizes is not None:
        raise ValueError("sizes goes with a 1-D tensor of entries, not with a sequence of blocks")
    if not blocks:
        raise ValueError("an empty sequence of blocks has no dtype; pass a (0, n, n) tensor")
    check_values("blocks", blocks)
    for number, block in enumerate(blocks):
        if block.ndim != 2 or block.shape[0] != block.shape[1]:
            raise ValueError(f"block {number} must be square; got shape {tuple(block.shape)}")
    sizes = checked_sizes([len(block) for block in blocks], "block sizes")
    return torch.cat([block.reshape(-1) for block in blocks]), sizes
