"""What a function reads besides the state, on a rank's cells and those around them.

A window is (nz, ny, nx, ...) float64, wider than the rank's cells by the reach each way, and of
length 1 along the axes on which its input is constant.
"""

import hashlib
import math
from collections.abc import Mapping

import torch
from mpi4py import MPI

from petsctorch.bridge.halo import TensorHalo
from petsctorch.grid.exchange_plan import ExchangePlan
from petsctorch.grid.grid import Grid
from petsctorch.grid.layout import Layout
from petsctorch.kernels.pages import allocate
from petsctorch.models.mesh import Mesh
from petsctorch.models.pde.conditions import Conditions
from petsctorch.models.pde.setting import (
    CAPACITY,
    INERTIA,
    MASK,
    SHIFT,
    STATE,
    TIME,
    UNITS,
    WEIGHTS,
    Offset,
    Setting,
    Spec,
    along,
)
from petsctorch.runtime.together import require_same


def _plan(layout: Layout, reach: Offset) -> ExchangePlan:
    return ExchangePlan(layout, [(width, width) for width in reach])


class Ghosted:
    """A window of `dof` values a cell, as `whole`, whose ghosts `exchange` fills collectively."""

    @torch.inference_mode(False)
    def __init__(self, grid: Grid, reach: Offset, dof: int, device: torch.device) -> None:
        halo = grid._halo(_plan, reach)
        self.whole = allocate((*halo.plan.shape, dof), torch.float64, device).zero_()
        self.owned = self.whole[halo.plan.interior]
        self._halo = halo if self.whole.is_cpu else TensorHalo(halo, self.whole, device)
        self._array = self.whole.numpy() if self.whole.is_cpu else self.whole

    def exchange(self) -> None:
        self._halo.exchange(self._array)  # type: ignore[arg-type]


class Inputs:
    """A model's inputs at one moment. Creation is collective.

    Args:
        cells: By name, tensors whose leading axes broadcast to this rank's cells.
        parameters: Those of the names that are the user's own.
    """

    def __init__(
        self,
        mesh: Mesh,
        species: int,
        conditions: Conditions,
        cells: Mapping[str, torch.Tensor],
        parameters: tuple[str, ...],
        *,
        less_local: bool = False,
    ) -> None:
        self.mesh, self.conditions, dim = mesh, conditions, mesh.grid.dim
        self._cells = {name: unexpanded(values, dim) for name, values in cells.items()}
        real, every = torch.float64, tuple(range(dim))
        specs = {STATE: Spec((species,), real, every), TIME: Spec((), real, ())}
        specs |= self._cell_specs() | conditions.specs
        for axis in every:
            specs[along("point", axis)] = specs[along("index", axis)] = Spec((), real, (axis,))
            specs[along("width", axis)] = Spec((), real, (axis,) * (mesh.edges[axis] is not None))
        for face in conditions.kinds:
            specs[face.input("cells")] = Spec((), torch.bool, (face.axis,))
        self.setting = Setting(
            dim, species, mesh.radial_power, conditions.kinds, specs, parameters, less_local
        )

    def _cell_specs(self) -> dict[str, Spec]:
        grid, comm = self.mesh.grid, self.mesh.grid.comm
        kinds = {name: (tuple(a.shape[grid.dim :]), a.dtype) for name, a in self._cells.items()}
        if comm.size > 1:
            require_same(comm, "solve", parameters=sorted(kinds.items(), key=str))
        axes = {}
        for name in sorted(self._cells):
            values = self._cells[name]
            varies = sum(1 << a for a in range(grid.dim) if values.shape[grid.dim - 1 - a] > 1)
            if split := sum(1 << a for a in range(grid.dim) if grid.proc_sizes[a] > 1):
                varies = comm.allreduce(varies, MPI.BOR)
            if split & ~varies:  # Each rank may give a number of its own.
                digest = hashlib.sha256(values.cpu().numpy().tobytes()).digest()
                varies |= split * comm.allreduce(digest != comm.bcast(digest), MPI.LOR)
            axes[name] = tuple(a for a in range(grid.dim) if varies >> a & 1)
        return {name: Spec(*kinds[name], axes[name]) for name in axes}

    @torch.inference_mode(False)
    def examples(self, state: torch.Tensor, time: float) -> dict[str, torch.Tensor]:
        """Return each input in a cell like this rank's first, (1, ...). Not collective."""
        dim, found = self.setting.dim, {STATE: state[:1].clone()}
        for name, (shape, dtype, _) in self.setting.inputs.items():
            if name in self._cells:
                found[name] = self._cells[name][(0,) * dim][None].to(state.device, copy=True)
            elif name in self.conditions.specs:
                found[name] = state.new_ones((1, *shape))
            elif name != STATE:
                found[name] = self._line(name, (0,) * dim, time)[:1].to(state.device, dtype)
        return found

    def owned(self, name: str) -> torch.Tensor:
        """Return an input other than a condition's in all of this rank's cells, (cells, ...)."""
        grid, (shape, dtype, _) = self.mesh.grid, self.setting.inputs[name]
        values = self._cells.get(name)
        if values is None:
            values = self.window(name, (0,) * grid.dim, torch.device("cpu")).to(dtype)
        return values.expand(*grid.shape, *shape).flatten(0, grid.dim - 1)

    @torch.inference_mode(False)
    def window(self, name: str, reach: Offset, device: torch.device) -> torch.Tensor:
        """Return a new window. Collective. That of the time or a condition is yet to be filled."""
        grid, (shape, _, axes) = self.mesh.grid, self.setting.inputs[name]
        extents = [
            n + 2 * width if axis in axes else 1
            for axis, (n, width) in enumerate(zip(grid.shape[::-1], reach, strict=True))
        ][::-1]
        out = torch.zeros((*extents, *shape), dtype=torch.float64, device=device)
        if name in self._cells and any(reach[axis] for axis in axes):
            out.copy_(self._widened(self._cells[name], reach, device)[tuple(map(slice, extents))])
        elif name in self._cells:
            out.copy_(self._cells[name])
        elif name not in self.conditions.specs:
            out.view(-1).copy_(self._line(name, reach, 0.0)[: out.numel()])
        return out

    def gathered(self, name: str, window: torch.Tensor, reach: Offset) -> torch.Tensor:
        """Apply the transpose of `window`, for values in cells. Collective.

        The result, on the host, has length 1 along the axes on which the input is constant.
        """
        grid, (shape, _, axes) = self.mesh.grid, self.setting.inputs[name]
        reach = tuple(width * (axis in axes) for axis, width in enumerate(reach))
        if not any(reach):
            return window.cpu()
        halo, cells = grid._halo(_plan, reach), tuple(map(slice, window.shape[: grid.dim]))
        whole = torch.zeros((*halo.plan.shape, math.prod(shape)), dtype=torch.float64, device="cpu")
        whole[cells] = window.reshape(*window.shape[: grid.dim], -1)
        for face in filter(self.conditions.is_own, reversed(self.conditions.kinds)):
            axis, width = self.mesh.array_axis(face.axis), reach[face.axis]
            ghosts, images = (0, width) if face.side < 0 else (-width, -2 * width)
            whole.narrow(axis, images, width).add_(whole.narrow(axis, ghosts, width).flip(axis))
            whole.narrow(axis, ghosts, width).zero_()
        halo.add_back(whole.numpy())
        owned = whole[halo.plan.interior][cells]
        return owned.reshape(*owned.shape[:-1], *shape)

    def inertia(self) -> torch.Tensor | None:
        """Return 0 in the algebraic equations and 1 in the others, if there are any. Collective.

        It is (nz, ny, nx, species), or the same in all cells, with axes of length 1.
        """
        grid, cells = self.mesh.grid, self._cells
        if CAPACITY not in cells:
            return None
        evolves = (cells[CAPACITY] != 0).cpu()
        if MASK in cells:
            evolves = evolves | ~cells[MASK][..., None].cpu()
        own = evolves.flatten(0, -2)
        found = grid.comm.allreduce(torch.stack([own.any(0), (~own).any(0)]).long().numpy()) > 0
        if not found[1].any():
            return None
        if found.all(axis=0).any():
            return evolves.expand(*grid.shape, -1).double()
        return own[0].view(*[1] * grid.dim, -1).double()

    def _widened(self, values: torch.Tensor, reach: Offset, device: torch.device) -> torch.Tensor:
        """Beyond the boundary, values in cells have their mirror image."""
        grid, shape = self.mesh.grid, values.shape[self.setting.dim :]
        ghosted = Ghosted(grid, reach, math.prod(shape), device)
        ghosted.owned.copy_(values.reshape(*values.shape[: grid.dim], -1))
        ghosted.exchange()
        for face in filter(self.conditions.is_own, self.conditions.kinds):
            axis, width = self.mesh.array_axis(face.axis), reach[face.axis]
            ghosts, images = (0, width) if face.side < 0 else (-width, -2 * width)
            whole = ghosted.whole
            whole.narrow(axis, ghosts, width).copy_(whole.narrow(axis, images, width).flip(axis))
        return ghosted.whole.view(*ghosted.whole.shape[:-1], *shape)

    def _line(self, name: str, reach: Offset, time: float) -> torch.Tensor:
        mesh = self.mesh
        for axis, width in enumerate(reach):
            indices = mesh.indices(axis, width)
            if name == along("index", axis):
                return indices
            if name == along("point", axis):
                return mesh.centres(axis, indices)
            if name == along("width", axis):
                return mesh.widths(axis, indices)
            for face in self.conditions.kinds:
                if face.axis == axis and name == face.input("cells"):
                    return indices == (0 if face.side < 0 else mesh.grid.sizes[axis] - 1)
        return torch.tensor([time], dtype=torch.float64)


def unexpanded(values: torch.Tensor, dim: int) -> torch.Tensor:
    """Return a view with length 1 along the axes of the grid on which `values` was expanded."""
    return values[tuple(slice(None if step else 1) for step in values.stride()[:dim])]


class Windows(dict[str, torch.Tensor]):
    """The windows of the inputs that are read, each as far as its own reach. Collective.

    Attributes:
        version: Changes with any of them but SHIFT, the time, and the conditions `moving` with it.
        is_algebraic: Whether INERTIA has a zero on any rank.
    """

    @torch.inference_mode(False)
    def __init__(self, inputs: Inputs, reaches: Mapping[str, Offset], device: torch.device) -> None:
        super().__init__({n: inputs.window(n, reaches[n], device) for n in reaches if n != STATE})
        cell, inertia = (1,) * inputs.setting.dim, inputs.inertia()
        self.is_algebraic = inertia is not None
        self[UNITS] = torch.ones(*cell, inputs.setting.species, dtype=torch.float64, device=device)
        self[INERTIA] = self[UNITS].clone() if inertia is None else inertia.to(device).contiguous()
        self[WEIGHTS] = torch.ones_like(self[INERTIA])
        self[SHIFT] = self[UNITS].new_zeros(cell)
        self.reaches, self._device, self._conditions = reaches, device, inputs.conditions
        self._given = [name for name in reaches if name in inputs._cells]
        self.moving = [name for name in reaches if name in self._conditions.moving]
        self._unread = self._resting = [
            name for name in reaches if name in self._conditions.specs and name not in self.moving
        ]
        self.version = 0

    @property
    def is_unread(self) -> bool:
        """Whether `move_to` has yet to read the conditions that do not move."""
        return bool(self._unread)

    def renew(self, inputs: Inputs | None) -> None:
        """Read the conditions again, and any new inputs of the same setting. Collective."""
        self._unread = self._resting
        if inputs is not None:
            for name in self._given:
                self.replace(name, inputs.window(name, self.reaches[name], self._device))

    def saved(self) -> dict[str, torch.Tensor]:
        """Return copies of the windows that `renew` would change, and that have been read."""
        names = [name for name in self._given + self._resting if name not in self._unread]
        return {name: self[name].clone() for name in names}

    def restore(self, saved: Mapping[str, torch.Tensor]) -> None:
        self._unread = [name for name in self._resting if name not in saved]
        for name, values in saved.items():
            self.replace(name, values)

    def move_to(self, time: float) -> None:
        """Call the user's functions on the boundary, which may raise. Not collective."""
        for name in self._unread:
            self._conditions.write(name, values := self[name].clone(), time)
            self.replace(name, values)
        self._unread = []
        for name in self.moving:
            self._conditions.write(name, self[name], time)
        if TIME in self:
            self[TIME].fill_(time)

    def replace(self, name: str, values: torch.Tensor) -> None:
        if not torch.equal(self[name], values.expand_as(self[name])):
            self[name].copy_(values)
            self.version += 1
