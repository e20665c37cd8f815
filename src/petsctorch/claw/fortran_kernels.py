"""Clawpack's Fortran, as kernels that any rank can run on any ghosted box of cells."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from petsctorch.claw.workspace import Workspace


def _cells(q: np.ndarray, ghost: int) -> list[int]:
    return [size - 2 * ghost for size in q.shape[1:]]


def _address(module: Any, routine: str) -> Any:
    return getattr(module, routine)._cpointer


@dataclass
class ClassicStep:
    """One step of a classic solver's homogeneous system, in place."""

    fmod: ModuleType
    riemann: ModuleType
    num_ghost: int
    delta: list[float]
    dt: float
    method: np.ndarray
    limiters: list[int]
    fwave: bool
    is_split: bool = False
    has_transverse_waves: bool = False
    # Those of the solver's aux1, aux2, aux3 and work.
    work_shapes: tuple[tuple[int, ...], ...] = ()

    is_in_place = True

    @property
    def overlap(self) -> int:
        # A sweep in 3D reaches only one layer of ghosts, and the last sweep reads two.
        return int(self.is_split and len(self.delta) == 3)

    @property
    def solvers(self) -> list[ModuleType]:
        return [self.riemann]

    def run(self, q: np.ndarray, aux: np.ndarray) -> tuple[np.ndarray, float]:
        dim, rp = len(self.delta), self.riemann
        if dim == 1:
            sizes = (self.num_ghost, *_cells(q, self.num_ghost))
            settings = (*self.delta, self.dt, self.method, self.limiters, self.fwave)
            return self.fmod.step1(*sizes, q, aux, *settings, _address(rp, "rp1"))
        if self.is_split:
            return q, max([self.sweep(q, aux, axis)[1] for axis in range(dim)])
        names = ["rpn", "rpt", "rptt"][:dim] if self.has_transverse_waves else ["rpn"] * dim
        solvers = [_address(rp, f"{name}{dim}") for name in names]
        step = getattr(self.fmod, f"step{dim}")
        return step(*self._arguments(q.copy("F"), q, aux), self.fwave, *solvers)

    def sweep(self, q: np.ndarray, aux: np.ndarray, axis: int) -> tuple[np.ndarray, float]:
        """Update q along one axis, and return it with the Courant number."""
        dim = len(self.delta)
        # The transverse solvers are never called, but Fortran wants an address for each.
        solvers = [_address(self.riemann, f"rpn{dim}")] * dim
        sweep = getattr(self.fmod, f"step{dim}ds")
        # Old and new values can be one array: each line is read before it is written.
        return sweep(*self._arguments(q, q, aux), axis + 1, self.fwave, *solvers)

    def _arguments(self, old: np.ndarray, new: np.ndarray, aux: np.ndarray) -> tuple[Any, ...]:
        ghost, work = self.num_ghost, [np.empty(shape, order="F") for shape in self.work_shapes]
        sizes = (work[0].shape[1] - 2 * ghost, ghost, *_cells(new, ghost))
        return (*sizes, old, new, aux, *self.delta, self.dt, self.method, self.limiters, *work)


@dataclass
class SharpClawChange:
    """dt times the rate of change of a SharpClaw solver's homogeneous system, with ghosts."""

    fmod: ModuleType
    riemann: ModuleType
    total_fluctuation: ModuleType | None
    workspace: Workspace
    t: float
    dt: float

    is_in_place = False
    overlap = 0

    @property
    def num_ghost(self) -> int:
        return self.workspace.num_ghost

    @property
    def solvers(self) -> list[ModuleType]:
        return [self.riemann, *filter(None, [self.total_fluctuation])]

    def run(self, q: np.ndarray, aux: np.ndarray) -> tuple[np.ndarray, float]:
        self.workspace.allocate_in(self.fmod)
        ghost, dim = self.num_ghost, q.ndim - 1
        cells = _cells(q, ghost)
        sizes = (1, cells[0], ghost, cells[0]) if dim == 1 else (ghost, max(cells), *cells)
        total = normal = _address(self.riemann, "rp1" if dim == 1 else f"rpn{dim}")
        if self.total_fluctuation is not None:
            total = _address(self.total_fluctuation, f"tfluct{dim}")
        flux = getattr(self.fmod, f"flux{dim}")
        return flux(q, aux, self.dt, self.t, *sizes, normal, total)
