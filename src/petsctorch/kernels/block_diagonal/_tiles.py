"""Equal-sized blocks or their factors, in the layout of `kernels/interleaving.py`."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from petsctorch.kernels.interleaving import LANES, interleave
from petsctorch.kernels.narrow import FIXED_POINT_ONE
from petsctorch.kernels.pages import allocate

Form = Literal["product", "lu", "cholesky"]

# Above this a tile outgrows the cache while it is factored, and LAPACK is faster.
_LARGEST_INTERLEAVED = 48


def lanes_for(size: int, count: int) -> int:
    """Return the lanes of a tile, avoiding heavy padding for a few large blocks."""
    return LANES if size <= 8 or (size <= _LARGEST_INTERLEAVED and count >= LANES) else 1


@dataclass(slots=True)
class Tiles:
    """`count` blocks of `size` rows in one storage format. All tensors are contiguous.

    form: what the entries are, always row by row.
        "product": size² entries of a matrix to multiply by: a block, or its inverse.
        "lu": size² entries, a unit L below the diagonal and U from it on.
        "cholesky": the size (size + 1) / 2 entries of the lower factor.
    values: (tiles, entries, lanes).
    scales: (tiles, lanes) float32, the step of int16 values. L's step is 1 / FIXED_POINT_ONE.
    pivots: (tiles, size, lanes) for "lu": row i of L U is row `pivots[:, i]` of the block.
    starts: (tiles, lanes), each block's first row in a vector. None means b * size.
    """

    form: Form
    size: int
    count: int
    values: Tensor
    scales: Tensor | None
    pivots: Tensor | None
    starts: Tensor | None = None

    @classmethod
    def empty(
        cls,
        form: Form,
        size: int,
        count: int,
        lanes: int,
        stored: torch.dtype,
        device: torch.device,
    ) -> "Tiles":
        """Allocate uninitialised tiles."""
        tiles = -(-count // lanes)
        entries = size * (size + 1) // 2 if form == "cholesky" else size * size
        values = allocate((tiles, entries, lanes), stored, device)
        scales = pivots = None
        if stored == torch.int16:
            scales = allocate((tiles, lanes), torch.float32, device)
        if form == "lu":
            index = torch.uint8 if size <= 256 else torch.int32
            pivots = allocate((tiles, size, lanes), index, device)
        return cls(form, size, count, values, scales, pivots)

    @property
    def lanes(self) -> int:
        return self.values.shape[2]

    @property
    def nbytes(self) -> int:
        held = (self.values, self.scales, self.pivots, self.starts)
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    def section(self, first: int, count: int) -> "Tiles":
        """Return a view of `count` blocks from tile `first` on."""
        tiles = slice(first, first - (-count // self.lanes))
        return replace(
            self,
            count=count,
            values=self.values[tiles],
            scales=None if self.scales is None else self.scales[tiles],
            pivots=None if self.pivots is None else self.pivots[tiles],
            starts=None if self.starts is None else self.starts[tiles],
        )

    def store_lu(self, factors: Tensor, swaps: Tensor) -> None:
        """Copy in (count, size, size) factors and their pivots, which are in LAPACK's format."""
        assert self.pivots is not None
        order = torch.lu_unpack(factors, swaps, unpack_data=False)[0].real.argmax(1)
        self.pivots.copy_(interleave(order, self.lanes))
        self.values.copy_(interleave(factors.flatten(1), self.lanes))

    def steps(self) -> Tensor | None:
        """Return the step of each fixed-point value, in a shape that broadcasts; else None."""
        if self.scales is None:
            return None
        if self.form != "lu":
            return self.scales[:, None]
        steps = self.scales[:, None].double()
        return torch.where(below_diagonal(self.size, steps.device), 1 / FIXED_POINT_ONE, steps)


def below_diagonal(size: int, device: torch.device) -> Tensor:
    """Return the (size², 1) mask of a row-major block's strictly lower entries."""
    return torch.ones(size, size, dtype=torch.bool, device=device).tril_(-1).view(-1, 1)
