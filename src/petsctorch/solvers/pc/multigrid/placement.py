"""Where a level lies among the ranks, and how arrays move from one such placement to another.

Any lines of a level are whole on one rank. Ranks that a small level leaves idle keep an empty box,
so all ranks run the same code and need no communicator but the matrix's.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from mpi4py import MPI
from torch import Tensor

from petsctorch.bridge.halo import TensorHalo
from petsctorch.bridge.messages import Route, Swap
from petsctorch.grid.exchange_plan import Box, ExchangePlan, extents
from petsctorch.grid.layout import Layout
from petsctorch.kernels.multigrid import Space, Step, Triple
from petsctorch.runtime.partition import process_grid, split_evenly

# With fewer unknowns than this, a rank's messages take longer than its arithmetic.
FEWEST_UNKNOWNS = 1 << 14
# Ranks drop out in large steps, since each costs a move in every cycle.
_GATHERED_BY = 4


class _Channel(NamedTuple):
    plan: ExchangePlan
    tag: int
    comm: MPI.Intracomm

    def open_comm(self) -> MPI.Intracomm:
        return self.comm


@dataclass(frozen=True)
class Placement:
    """A layout on three axes, with the means to send messages."""

    layout: Layout
    comm: MPI.Intracomm
    tag: int
    device: torch.device

    @functools.cached_property
    def space(self) -> Space:
        layout = self.layout
        box = tuple(itertools.starmap(range, layout.ranges))
        exchanges = functools.partial(_exchanges, layout, self.comm, self.tag)
        return Space(layout.sizes, layout.periodic, box, self.device, exchanges)

    @property
    def busy_ranks(self) -> int:
        return math.prod(map(_busy, self.layout.splits))

    @property
    def is_thin(self) -> bool:
        """Whether halving could leave a rank with a fine point, but no coarse one."""
        return any(1 in split and _busy(split) > 1 for split in self.layout.splits)

    @property
    def cuts_lines(self) -> bool:
        return _busy(self.layout.splits[0]) > 1

    def with_whole_lines(self, order: Sequence[int]) -> "Placement":
        """Return the placement with the axes in `order`, of which the first is not split."""
        layout = self.layout
        splits, periodic = [layout.splits[a] for a in order], [layout.periodic[a] for a in order]
        if len(splits[0]) > 1 or self.is_thin:
            length, *across = map(sum, splits)
            counts = process_grid(across, self.comm.size)
            splits = [(length,), *map(_spread, across, counts, counts)]
        return replace(self, layout=Layout.of(splits, periodic, layout.rank))

    def halved(self, axis: int) -> "Placement":
        """Return the even points along an axis, each on the rank that has it here."""
        starts = [(start + 1) // 2 for start in self.layout.starts[axis]]
        splits = list(self.layout.splits)
        splits[axis] = tuple(stop - start for start, stop in itertools.pairwise(starts))
        return self._with(splits)

    def gathered(self, unknowns: int) -> "Placement":
        """Return the placement on fewer ranks, or this one if they all have enough to do."""
        splits, sizes = self.layout.splits, self.layout.sizes
        wanted, busy = max(math.prod(sizes) * unknowns // FEWEST_UNKNOWNS, 1), [*map(_busy, splits)]
        if not (self.is_thin or self.busy_ranks >= min(wanted * _GATHERED_BY, wanted**2 + 1)):
            return self
        while math.prod(busy) > wanted:
            thinnest = min((a for a in range(3) if busy[a] > 1), key=lambda a: sizes[a] / busy[a])
            busy[thinnest] = (busy[thinnest] + 1) // 2
        return self._with(list(map(_spread, sizes, busy, map(len, splits))))

    def _with(self, splits: Sequence[Sequence[int]]) -> "Placement":
        return replace(self, layout=Layout.of(splits, self.layout.periodic, self.layout.rank))


def _busy(split: Sequence[int]) -> int:
    return sum(map(bool, split))


def _spread(size: int, busy: int, ranks: int) -> tuple[int, ...]:
    """Split an axis among at most `busy` of its ranks, which lie evenly apart."""
    busy = max(min(busy, size // 2), 1)
    parts = {part * ranks // busy: share for part, share in enumerate(split_evenly(size, busy))}
    return tuple(parts.get(rank, 0) for rank in range(ranks))


def _exchanges(
    layout: Layout, comm: MPI.Intracomm, tag: int, data: Tensor, widths: Triple
) -> list[Step]:
    if not any(
        width and (periodic or _busy(split) > 1)
        for width, periodic, split in zip(widths, layout.periodic, layout.splits, strict=True)
    ):
        return []
    plan = ExchangePlan(layout, [(width, width) for width in widths])
    ghosted = data.permute(1, 2, 3, 0)
    halo = TensorHalo(_Channel(plan, tag, comm), ghosted, data.device)
    return [functools.partial(halo.exchange, ghosted)]


class Move:
    """Copies (count, z, y, x) tensors of a rank's box to another placement and back. Collective.

    Axis k of `target` is axis `order[k]` of `source`.
    """

    def __init__(
        self,
        source: Placement,
        target: Placement,
        count: int,
        dtype: torch.dtype,
        order: Sequence[int] = (0, 1, 2),
    ) -> None:
        self._comm, rank = source.comm, source.layout.rank
        self._turn = (0, *(3 - order[axis] for axis in (2, 1, 0)))
        inverse = [order.index(axis) for axis in range(3)]
        sent = dict(_overlaps(source.layout, target.layout, order))
        received = dict(_overlaps(target.layout, source.layout, inverse))
        # Both are then boxes of tensors whose axes are in the target's order.
        sent = {other: tuple(box[2 - order[a]] for a in (2, 1, 0)) for other, box in sent.items()}
        self._kept = [(sent.pop(rank), received.pop(rank))] if rank in sent else []
        self._sent, self._received = list(sent.values()), list(received.values())
        sends, receives = (
            [Route(other, source.tag, count * math.prod(extents(box))) for other, box in each]
            for each in (sent.items(), received.items())
        )
        self._swap = Swap(sends, receives, dtype, source.device) if sends or receives else None

    @property
    def nbytes(self) -> int:
        return self._swap.nbytes if self._swap else 0

    @property
    def sends_messages(self) -> bool:
        return self._swap is not None

    def forward(self, source: Tensor, target: Tensor) -> None:
        source = source.permute(self._turn)
        if self._swap:
            self._swap.begin(self._comm, [source[:, *box] for box in self._sent])
        for before, after in self._kept:
            target[:, *after].copy_(source[:, *before])
        if self._swap:
            self._swap.end([target[:, *box] for box in self._received])

    def back(self, source: Tensor, target: Tensor) -> None:
        source = source.permute(self._turn)
        for before, after in self._kept:
            source[:, *before].copy_(target[:, *after])
        if self._swap:
            for piece, box in zip(self._swap.arrivals, self._received, strict=True):
                piece.view(-1, *extents(box)).copy_(target[:, *box])
            for piece, box in zip(self._swap.reverse(self._comm), self._sent, strict=True):
                source[:, *box].copy_(piece.view(-1, *extents(box)))


def _overlaps(own: Layout, other: Layout, order: Sequence[int]) -> Iterator[tuple[int, Box]]:
    """Yield the ranks of `other` that have points of this rank's box, and those within the box.

    Axis k of `other` is axis `order[k]` of `own`.
    """
    along_axes = []
    for starts, axis in zip(other.starts, order, strict=True):
        first, last = own.ranges[axis]
        spans = (
            (max(a, first) - first, min(b, last) - first) for a, b in itertools.pairwise(starts)
        )
        along_axes.append([(place, slice(a, b)) for place, (a, b) in enumerate(spans) if a < b])
    for parts in itertools.product(*along_axes):
        places, sides = zip(*parts, strict=True)
        yield other.rank_at(places), tuple(sides[order.index(axis)] for axis in (2, 1, 0))
