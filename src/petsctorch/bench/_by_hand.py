"""The built-in cases as a careful petsc4py user would write them.

A DMDA, diffusion as one constant AIJ product, the reaction and its hand-derived Jacobian in NumPy,
and assembly by COO with no stored zeros.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.grid.grid import Grid
from petsctorch.models.cases import gray_scott as gs
from petsctorch.models.cases import thin_layer as tl


class ByHand:
    """u' + A u = source + reaction(u). A subclass gives the physics."""

    species: int
    pattern: list[tuple[int, int]]

    def __init__(self, grid: Grid, x: np.ndarray, kind: str) -> None:
        self.grid, self.x = grid, x
        self.dmda = PETSc.DMDA().create(
            sizes=grid.sizes,
            dof=self.species,
            boundary_type=["periodic" if wraps else "ghosted" for wraps in grid.periodic],
            stencil_type="star",
            stencil_width=1,
            ownership_ranges=grid.ownership_ranges,
        )
        ghosted = self.dmda.getLGMap().getIndices().reshape(*np.add(grid.shape, 2), self.species)
        inside = (slice(1, -1),) * grid.dim
        own = ghosted[inside]
        self.diagonal, self.source = self.ground()
        couplings, columns = [], []
        for axis, step, conductance in self.conductances():
            self.diagonal = self.diagonal + conductance
            couplings.append(-np.broadcast_to(conductance, own.shape).ravel())
            columns.append(np.roll(ghosted, -step, grid.dim - 1 - axis)[inside].ravel())
        self.diagonal = np.broadcast_to(self.diagonal, own.shape).reshape(-1, self.species)
        rows, own = [own.ravel()] * len(columns), own.reshape(-1, self.species)

        self.operator = self._matrix([own.ravel(), *rows], [own.ravel(), *columns])
        self.operator.setValuesCOO(np.concatenate([self.diagonal.ravel(), *couplings]))
        self.jacobian = self._matrix(
            [*(own[:, i] for i, _ in self.pattern), *rows],
            [*(own[:, j] for _, j in self.pattern), *columns],
        )
        self.values = np.concatenate([np.zeros(len(self.pattern) * len(own)), *couplings])
        self.jacobian.setValuesCOO(self.values)
        # BAIJ has no fast COO assembly, so its users convert.
        self.blocked = self.jacobian.convert("baij", PETSc.Mat()) if kind == "baij" else None

    def conductances(self) -> Iterator[tuple[int, int, Any]]:
        """Yield an axis, a direction and D / h² on that face of each cell."""
        raise NotImplementedError

    def ground(self) -> tuple[Any, Any]:
        """Return the boundary's part of the diagonal, and its source or None."""
        return 0.0, None

    def rates(self, t: float, *y: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError

    def derivatives(self, t: float, *y: np.ndarray) -> list[Any]:
        """Return the reaction's Jacobian in the order of `pattern`."""
        raise NotImplementedError

    def _matrix(self, rows: list[np.ndarray], columns: list[np.ndarray]) -> PETSc.Mat:
        matrix = PETSc.Mat().create()
        matrix.setSizes(((self.diagonal.size, None),) * 2, self.species)
        matrix.setType("aij")
        matrix.setPreallocationCOO(np.concatenate(rows), np.concatenate(columns))
        return matrix

    def _residual(self, ts: Any, t: float, u: PETSc.Vec, u_dot: PETSc.Vec, f: PETSc.Vec) -> None:
        self.operator.multAdd(u, u_dot, f)
        out = f.array_w.reshape(-1, self.species)
        for i, rate in enumerate(self.rates(t, *u.array_r.reshape(out.shape).T)):
            out[:, i] -= rate
        if self.source is not None:
            out[: len(self.source)] -= self.source

    def _update(self, ts: Any, t: float, u: PETSc.Vec, _: Any, shift: float, *mats: Any) -> None:
        y = u.array_r.reshape(-1, self.species)
        entries = self.values[: len(self.pattern) * len(y)].reshape(-1, len(y))
        for (i, j), entry, value in zip(
            self.pattern, entries, self.derivatives(t, *y.T), strict=True
        ):
            np.subtract(self.diagonal[:, i] + shift if i == j else 0.0, value, out=entry)
        self.jacobian.setValuesCOO(self.values)
        if self.blocked is not None:
            self.jacobian.copy(self.blocked, PETSc.Mat.Structure.SUBSET_NONZERO_PATTERN)

    def solve(
        self, start: np.ndarray, time: float, steps: int, dt: float
    ) -> tuple[np.ndarray, int]:
        """Return the state and the Krylov iterations, or raise ArithmeticError. Collective."""
        ts, u = PETSc.TS().create(), self.dmda.createGlobalVec()
        u.array[:] = start.ravel()
        ts.setDM(self.dmda)
        ts.setIFunction(self._residual)
        ts.setIJacobian(self._update, self.jacobian, self.blocked or self.jacobian)
        ts.setTime(time)
        ts.setMaxTime(time + steps * dt)
        ts.setTimeStep(dt)
        ts.setExactFinalTime(PETSc.TS.ExactFinalTime.MATCHSTEP)
        ts.setErrorIfStepFails(False)
        ts.setFromOptions()
        ts.solve(u)
        failed, result = ts.diverged, (u.array_r.reshape(start.shape).copy(), ts.getKSPIterations())
        ts.destroy()
        u.destroy()
        if failed:
            raise ArithmeticError("the solver did not converge")
        return result


class GrayScott(ByHand):
    species = 2
    pattern = [(0, 0), (0, 1), (1, 0), (1, 1)]  # noqa: RUF012

    def conductances(self) -> Iterator[tuple[int, int, Any]]:
        conductance = np.array(gs.DIFFUSION) * (self.grid.sizes[0] / gs.LENGTH) ** 2
        return ((axis, step, conductance) for axis in (0, 1) for step in (-1, 1))

    def rates(self, t: float, *y: np.ndarray) -> list[np.ndarray]:
        u, v = y
        growth = u * v * v
        return [gs.FEED * (1 - u) - growth, growth - gs.DECAY * v]

    def derivatives(self, t: float, *y: np.ndarray) -> list[Any]:
        u, v = y
        by_u, by_v = v * v, 2 * u * v
        return [-gs.FEED - by_u, -by_v, by_u, by_v - gs.DECAY]


class ThinLayer(ByHand):
    species = 5
    pattern = [  # noqa: RUF012
        (row, column)
        for row, columns in enumerate([(0, 1, 2, 4), (0, 1, 2, 4), (0, 1, 2), (3,), (0, 1, 3, 4)])
        for column in columns
    ]

    def _mixing(self, half_cells: int) -> np.ndarray:
        faces = self.x + np.array([0, 0, half_cells / 2 / self.grid.sizes[2]])
        return tl.vertical_mixing(torch.from_numpy(faces)).numpy()[..., None]

    def conductances(self) -> Iterator[tuple[int, int, Any]]:
        nx, _, nz = self.grid.sizes
        for step in (-1, 1):
            for axis in (0, 1):
                yield axis, step, tl.HORIZONTAL_MIXING * (nx / tl.LENGTHS[0]) ** 2
            vertical = self._mixing(step) * nz**2
            vertical[0 if step < 0 else -1] = 0
            yield 2, step, vertical

    def ground(self) -> tuple[Any, Any]:
        nz = self.grid.sizes[2]
        loss = np.zeros((*self.grid.shape, self.species))
        loss[0, ..., 2:3] = nz / (1 / tl.OZONE_DEPOSITION + 0.5 / nz / self._mixing(-1)[0])
        return loss, nz * tl.city(torch.from_numpy(self.x[0])).numpy().reshape(-1, 1) * tl.EMISSION

    def rates(self, t: float, *y: np.ndarray) -> list[np.ndarray]:
        return tl.chemistry(_sunlight(t), *y)

    def derivatives(self, t: float, *y: np.ndarray) -> list[Any]:
        no, no2, o3, _, ro2 = y
        light, oxidation = tl.PHOTOLYSIS * _sunlight(t), tl.OXIDATION * _sunlight(t)
        by_no, by_o3 = tl.TITRATION * o3, tl.TITRATION * no
        convert_by_no, convert_by_ro2 = tl.CONVERSION * ro2, tl.CONVERSION * no
        end_by_no2, end_by_ro2 = tl.TERMINATION * ro2, tl.TERMINATION * no2
        return [
            *(-by_no - convert_by_no, light, -by_o3, -convert_by_ro2),
            *(by_no + convert_by_no, -light - end_by_no2, by_o3, convert_by_ro2 - end_by_ro2),
            *(-by_no, light, -by_o3),
            -oxidation,
            *(-convert_by_no, -end_by_no2, oxidation, -convert_by_ro2 - end_by_ro2 - 1),
        ]


def _sunlight(t: float) -> float:
    return float(tl.sunlight(torch.tensor(t, dtype=torch.float64)))
