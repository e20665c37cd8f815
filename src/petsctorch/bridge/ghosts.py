"""A ghost exchange that autograd can follow."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from petsctorch.bridge.halo import TensorHalo
from petsctorch.bridge.mpi_thread import calls_mpi
from petsctorch.grid.grid import Grid
from petsctorch.grid.halo import Halo
from petsctorch.runtime.device import usable_device
from petsctorch.runtime.gradients import wants_gradient
from petsctorch.runtime.together import failing_together, require_same

_counters: WeakKeyDictionary[Halo, Iterator[int]] = WeakKeyDictionary()


class _Call(NamedTuple):
    """`number` counts the calls with this halo, and so is the same on all ranks."""

    grid: Grid
    halo: Halo
    number: int

    def padded(self, owned: Tensor) -> Tensor:
        plan = self.halo.plan
        ghosted = owned.new_zeros((*plan.shape, *owned.shape[self.grid.dim :]))
        ghosted[plan.interior] = owned
        self._halo_on(ghosted).exchange(ghosted)
        return ghosted

    def folded(self, given: Tensor) -> Tensor:
        ghosted = given.resolve_conj().clone(memory_format=torch.contiguous_format)
        self._halo_on(ghosted).add_back()
        return ghosted[self.halo.plan.interior].clone()

    def _halo_on(self, ghosted: Tensor) -> TensorHalo:
        by_points = ghosted.view(*self.halo.plan.shape, -1)
        return TensorHalo(self.halo, by_points, ghosted.device)


@calls_mpi
class _Exchange(torch.autograd.Function):
    """The exchange or its transpose. Each is the other's backward pass."""

    @staticmethod
    def forward(context: Any, values: Tensor, call: _Call, transposed: bool) -> Tensor:
        context.call, context.transposed = call, transposed
        return call.folded(values) if transposed else call.padded(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        call = context.call
        # A rank that has left one out would otherwise take another exchange's messages for these.
        agreed = {"the number of the call": call.number, "shape": call.grid.sizes}
        require_same(call.grid.comm, "the backward pass of with_ghosts", **agreed)
        return _Exchange.apply(gradient, call, not context.transposed), None, None


def with_ghosts(grid: Grid, values: Tensor, ghost: int = 1, *, stencil: str = "box") -> Tensor:
    """Return a copy of this rank's `values` with `ghost` layers from their owners. Collective.

    Unlike `Field.exchange` it is differentiable, to any order. The backward pass is collective too:
    it adds each ghost's gradient to its owner's, so on every rank the loss must use the result.

    Args:
        values: `grid.shape`, and then any axes that are the same on all ranks.
        stencil: "box", or "star" to leave out edges and corners. Those are then zero, as are the
            ghosts past an edge that is not periodic; the result may be written in place.
    """
    if not isinstance(grid, Grid):
        raise TypeError(f"grid must be a petsctorch.Grid, not {grid!r}")
    with failing_together(grid.comm):
        if not isinstance(values, Tensor) or values.layout != torch.strided:
            raise TypeError(f"values must be a dense torch.Tensor, not {type(values).__name__}")
        if values.shape[: grid.dim] != grid.shape or not values.numel():
            raise ValueError(
                f"values has shape {tuple(values.shape)}, but must be this rank's points, "
                f"{grid.shape}, with at least one entry at each"
            )
        usable_device(values.device, "the tensor given to with_ghosts", in_petsc=False)
        halo = grid._field_halo(ghost, stencil)
    agreed = {"grid": repr(grid), "ghost": ghost, "stencil": stencil, "dtype": str(values.dtype)}
    agreed |= {"the shape at a point": tuple(values.shape[grid.dim :])}
    require_same(grid.comm, "with_ghosts", **agreed, requires_grad=wants_gradient(values))
    call = _Call(grid, halo, next(_counters.setdefault(halo, itertools.count())))
    return _Exchange.apply(values, call, False)
