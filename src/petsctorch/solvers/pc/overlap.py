"""Widen each rank's box of a stencil into its neighbours', for restricted additive Schwarz."""

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.messages import new_tag
from petsctorch.bridge.scalars import SCALAR
from petsctorch.grid.exchange_plan import ExchangePlan, faces
from petsctorch.grid.halo import Halo
from petsctorch.grid.layout import Layout
from petsctorch.kernels.pages import allocate
from petsctorch.solvers.mat.stencil.product import Stencil


class Overlap:
    """A rank's box with up to `width` more layers wherever another rank's box borders on it.

    The methods are collective.
    """

    def __init__(self, stencil: Stencil, pc: PETSc.PC, width: int) -> None:
        self._comm = comm = pc.comm.tompi4py()
        self._layout = layout = stencil.layout
        layers = [min(width, *split) if len(split) > 1 else 0 for split in layout.splits]
        self._widths = [(count, count) for count in layers]
        plan = ExchangePlan(layout, self._widths, trimmed=True)
        self._halo, self._inside = Halo(plan, lambda: comm, new_tag(pc)), plan.interior
        self.values = allocate((*plan.shape, stencil.dof), SCALAR, stencil.device).zero_()

    def widened(self, stencil: Stencil) -> Stencil:
        """Return the stencil of the wider box, as a grid of its own."""
        coefficients, dim = stencil.coefficients, len(self._widths)
        # Axis by axis, so that a coefficient stays small along each on which it is constant.
        for axis in (axis for axis, width in enumerate(self._widths) if any(width)):
            plan = ExchangePlan(self._layout, self._widths, faces(dim, [axis]), trimmed=True)
            along = dim - 1 - axis
            coefficients = {at: self._widened(c, plan, along) for at, c in coefficients.items()}
        extents = [[extent] for extent in reversed(self.values.shape[:-1])]
        layout = Layout.of(extents, self._layout.owned_part().periodic, 0)
        return Stencil(layout, stencil.dof, coefficients)

    def _widened(self, own: torch.Tensor, plan: ExchangePlan, along: int) -> torch.Tensor:
        def spread(part: torch.Tensor, extent: int, shape: tuple[int, ...]) -> torch.Tensor:
            return part.expand(*shape[:along], extent, *shape[along + 1 :])

        whole, tag = spread(own, self._layout.shape[along], own.shape), self._halo.tag
        # Pickled, since each rank's coefficient has a shape of its own.
        requests = []
        for message in plan.sends:
            edge = (*(slice(None),) * along, plan.within_interior(message.box)[along])
            requests.append(self._comm.isend(whole[edge].numpy(), message.rank, tag))
        by_start = {plan.interior[along].start: whole} | {
            message.box[along].start: torch.tensor(self._comm.recv(None, message.rank, tag))
            for message in plan.receives
        }
        MPI.Request.waitall(requests)
        parts = [by_start[start] for start in sorted(by_start)]
        if own.shape[along] == 1 and all((part == own).all() for part in parts):
            return own  # Still constant along this axis.
        shape = torch.broadcast_shapes(*(part.narrow(along, 0, 1).shape for part in parts))
        return torch.cat([spread(part, part.shape[along], shape) for part in parts], along)

    def fill(self, x: torch.Tensor, *, fetch: bool) -> None:
        """Put the flat `x` into `values`, and around it the neighbours' values, or zeros."""
        if not fetch:
            self.values.zero_()
        owned = self.values[self._inside]
        owned.copy_(x.view(owned.shape))
        if fetch:
            self._halo.exchange(self.values.numpy())

    def take(self, out: torch.Tensor, *, give_back: bool) -> None:
        """Copy the owned `values` into the flat `out`, first adding the rest to their owners'."""
        if give_back:
            self._halo.add_back(self.values.numpy())
        owned = self.values[self._inside]
        out.view(owned.shape).copy_(owned)

    def block_row(self, point: int) -> int:
        """Return the matrix's block row for a point of the wider box. Not collective."""
        local = np.unravel_index(point, self.values.shape[:-1])
        places = [at - part.start for at, part in zip(local, self._inside, strict=True)][::-1]
        starts = (start for start, _ in self._layout.ranges)
        return int(self._layout.numbers([a + b for a, b in zip(starts, places, strict=True)]))
