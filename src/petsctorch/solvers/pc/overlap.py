"""Widen each rank's box of a stencil into its neighbours', for restricted additive Schwarz."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.messages import new_tag
from petsctorch.grid.layout import Layout
from petsctorch.kernels.pages import allocate
from petsctorch.solvers.mat.stencil.product import Stencil


class _Axis(NamedTuple):
    """An axis that ranks split. A missing neighbour is MPI.PROC_NULL, and adds no layers."""

    along: int  # its place in (z, y, x) arrays
    owned: int
    width: int
    neighbours: tuple[int, int]

    @property
    def below(self) -> int:
        return self.width * (self.neighbours[0] != MPI.PROC_NULL)

    @property
    def extent(self) -> int:
        return self.below + self.owned + self.width * (self.neighbours[1] != MPI.PROC_NULL)


def _split_axes(layout: Layout, width: int) -> Iterator[_Axis]:
    for axis, split in enumerate(layout.splits):
        if len(split) > 1:
            beyond = layout.ranks_along(axis)
            ends = (beyond[-1], beyond[0]) if layout.periodic[axis] else (MPI.PROC_NULL,) * 2
            ranks, at = [ends[0], *beyond, ends[1]], layout.place[axis]
            along = len(layout.splits) - 1 - axis
            yield _Axis(along, split[at], min(width, *split), (ranks[at], ranks[at + 2]))


class Overlap:
    """A rank's box with up to `width` more layers wherever another rank's box borders on it.

    The methods are collective. They go axis by axis, so that corners arrive by way of faces.
    """

    def __init__(self, stencil: Stencil, pc: PETSc.PC, width: int) -> None:
        self._comm, self._tag, self._layout = pc.comm.tompi4py(), new_tag(pc), stencil.layout
        self._axes = list(_split_axes(stencil.layout, width))
        shape, inside = list(stencil.shape), [slice(0, n) for n in stencil.shape]
        for axis in self._axes:
            shape[axis.along] = axis.extent
            inside[axis.along] = slice(axis.below, axis.below + axis.owned)
        self._inside = tuple(inside)
        like = next(iter(stencil.coefficients.values()))
        self.values = allocate((*shape, stencil.dof), like.dtype, like.device).zero_()

    def widened(self, stencil: Stencil) -> Stencil:
        """Return the stencil of the wider box, as a grid of its own."""
        coefficients = dict(stencil.coefficients)
        for axis in self._axes:
            coefficients = {at: self._widened(c, axis) for at, c in coefficients.items()}
        extents = [[extent] for extent in reversed(self.values.shape[:-1])]
        layout = Layout.of(extents, self._layout.owned_part().periodic, 0)
        return Stencil(layout, stencil.dof, coefficients)

    def _widened(self, own: torch.Tensor, axis: _Axis) -> torch.Tensor:
        def spread(part: torch.Tensor, extent: int, shape: tuple[int, ...]) -> torch.Tensor:
            return part.expand(*shape[: axis.along], extent, *shape[axis.along + 1 :])

        whole = spread(own, axis.owned, own.shape)
        parts = [whole]
        for side, start in enumerate((axis.owned - axis.width, 0)):
            sent = whole.narrow(axis.along, start, axis.width).numpy()
            to, source = axis.neighbours[1 - side], axis.neighbours[side]
            if (
                got := self._comm.sendrecv(sent, to, self._tag, None, source, self._tag)
            ) is not None:
                parts.insert(side * len(parts), torch.tensor(got))
        if own.shape[axis.along] == 1 and all((part == own).all() for part in parts):
            return own  # Still constant along this axis.
        shape = torch.broadcast_shapes(*(part.narrow(axis.along, 0, 1).shape for part in parts))
        return torch.cat([spread(p, p.shape[axis.along], shape) for p in parts], axis.along)

    def fill(self, x: torch.Tensor, *, fetch: bool) -> None:
        """Put the flat `x` into `values`, and around it the neighbours' values, or zeros."""
        if not fetch:
            self.values.zero_()
        owned = self.values[self._inside]
        owned.copy_(x.view(owned.shape))
        for axis in self._axes if fetch else ():
            for side in (0, 1):
                edge, layers = self._edge(axis, 1 - side), self._layers(axis, side)
                layers[...] = self._pass(edge, layers, axis, side)

    def take(self, out: torch.Tensor, *, give_back: bool) -> None:
        """Copy the owned `values` into the flat `out`, first adding the rest to their owners'."""
        for axis in reversed(self._axes) if give_back else ():
            for side in (0, 1):
                layers, edge = self._layers(axis, 1 - side), self._edge(axis, side)
                edge += self._pass(layers, edge, axis, side)
        owned = self.values[self._inside]
        out.view(owned.shape).copy_(owned)

    def _edge(self, axis: _Axis, side: int) -> np.ndarray:
        start = axis.below + side * (axis.owned - axis.width)
        return self.values.narrow(axis.along, start, axis.width).numpy()

    def _layers(self, axis: _Axis, side: int) -> np.ndarray:
        start, stop = (axis.below + axis.owned, axis.extent) if side else (0, axis.below)
        return self.values.narrow(axis.along, start, stop - start).numpy()

    def _pass(self, sent: np.ndarray, like: np.ndarray, axis: _Axis, side: int) -> np.ndarray:
        """Return what the neighbour on `side` sends, while sending to the one opposite."""
        received = np.zeros(like.shape, like.dtype)
        to, source = axis.neighbours[1 - side], axis.neighbours[side]
        self._comm.Sendrecv(np.ascontiguousarray(sent), to, self._tag, received, source, self._tag)
        return received

    def block_row(self, point: int) -> int:
        """Return the matrix's block row for a point of the wider box. Not collective."""
        local = np.unravel_index(point, self.values.shape[:-1])
        places = [at - part.start for at, part in zip(local, self._inside, strict=True)][::-1]
        starts = (start for start, _ in self._layout.ranges)
        return int(self._layout.numbers([a + b for a, b in zip(starts, places, strict=True)]))
