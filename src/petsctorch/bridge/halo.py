"""Carry out an exchange plan on tensors of any device, through packed buffers."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from mpi4py import MPI
from torch import Tensor

from petsctorch.bridge.messages import Route, Swap
from petsctorch.grid.exchange_plan import ExchangePlan, Message, extents


def _swap_for(
    plan: ExchangePlan, tag: int, dof: int, dtype: torch.dtype, device: torch.device
) -> Swap:
    def routes(messages: Sequence[Message]) -> list[Route]:
        return [Route(m.rank, tag, math.prod(extents(m.box)) * dof) for m in messages]

    return Swap(routes(plan.sends), routes(plan.receives), dtype, device)


class Channel(Protocol):
    """What a TensorHalo takes from a Halo."""

    @property
    def plan(self) -> ExchangePlan: ...

    @property
    def tag(self) -> int: ...

    def open_comm(self) -> MPI.Intracomm: ...


class TensorHalo:
    """Stands in for a Halo on one tensor, of which it keeps views. The methods are collective."""

    def __init__(self, halo: Channel, ghosted: Tensor, device: torch.device) -> None:
        self.plan = plan = halo.plan
        ghosted = ghosted.detach()  # Autograd could follow the copies, but not the messages.
        self._open_comm = halo.open_comm
        self._sent = [ghosted[message.box] for message in plan.sends]
        self._received = [ghosted[message.box] for message in plan.receives]
        self._copies = [(ghosted[copy.target], ghosted[copy.source]) for copy in plan.copies]
        self._swap = None
        if plan.sends or plan.receives:
            self._swap = _swap_for(plan, halo.tag, ghosted.shape[-1], ghosted.dtype, device)
        self.nbytes = self._swap.nbytes if self._swap else 0

    def exchange(self, ghosted: Tensor) -> None:
        self.end(self.begin(ghosted))

    def begin(self, ghosted: Tensor) -> object:
        if self._swap:
            self._swap.begin(self._open_comm(), self._sent)
        return self

    def end(self, pending: object) -> None:
        if self._swap:
            self._swap.end(self._received)
        for target, source in self._copies:
            target.copy_(source)

    def add_back(self) -> None:
        """Add the ghosts to their owners' points, as `Halo.add_back` does."""
        for target, source in reversed(self._copies):
            source.add_(target)
        if self._swap:
            for piece, ghosts in zip(self._swap.arrivals, self._received, strict=True):
                piece.view(ghosts.shape).copy_(ghosts)
            for edge, piece in zip(self._sent, self._swap.reverse(self._open_comm()), strict=True):
                edge.add_(piece.view(edge.shape))


class DetachedHalo:
    """The ghosts of tensors that have no room for any, such as a Vec's.

    `regions` has a contiguous (z, y, x, dof) tensor for each of the plan's receives, on three axes
    whatever the grid's. The plan must have no copies. The methods are collective, and take the
    owned points as one contiguous tensor.
    """

    @torch.inference_mode(False)  # Or the buffers could not be written outside that mode.
    def __init__(
        self,
        plan: ExchangePlan,
        comm: MPI.Intracomm,
        tag: int,
        dof: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._comm = comm
        self._swap = _swap_for(plan, tag, dof, dtype, device)
        self.regions = [
            piece.view(*(1,) * (3 - len(message.box)), *extents(message.box), dof)
            for piece, message in zip(self._swap.arrivals, plan.receives, strict=True)
        ]
        # Worked out once, since slicing a tensor at each product would cost more than the copy.
        owned = torch.empty((*extents(plan.interior), dof), device="meta")
        edges = [owned[plan.within_interior(message.box)] for message in plan.sends]
        self._edges = [(edge.shape, edge.stride(), edge.storage_offset()) for edge in edges]

    def fetch(self, owned: Tensor) -> None:
        """Fill the regions from their owners' points."""
        self._swap.begin(self._comm, self._edges_of(owned))
        self._swap.wait()

    def add_back(self, owned: Tensor) -> None:
        """Add the regions to their owners' points, which is the transpose of `fetch`."""
        returned = self._swap.reverse(self._comm)
        for edge, piece in zip(self._edges_of(owned), returned, strict=True):
            edge.add_(piece.view(edge.shape))

    def _edges_of(self, owned: Tensor) -> list[Tensor]:
        first = owned.storage_offset()
        return [owned.as_strided(shape, steps, first + at) for shape, steps, at in self._edges]
