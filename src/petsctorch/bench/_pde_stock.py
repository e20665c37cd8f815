"""Newton's method with PETSc's own linear solvers, whose set-ups and solves alone are timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc

from petsctorch.bench._pde_by_hand import Linearised
from petsctorch.solvers.database import as_options, with_defaults


@dataclass(frozen=True)
class Step:
    """A Newton step's right-hand side, and its Jacobian on grids from the finest down."""

    residual: np.ndarray
    jacobians: list[sp.csr_array]


def linearised(
    equations: Callable[[np.ndarray], Linearised], state: np.ndarray, levels: int
) -> Step:
    found = [equations(state[:: 2**level, :: 2**level]) for level in range(levels)]
    return Step(found[0][0], [jacobian for _, jacobian in found])


class StockSolver:
    """A KSP on a DMDA of one rank. Under -pc_type mg with no Galerkin levels it takes a step's own.

    Attributes:
        seconds, iterations: Those of all its solves.
    """

    def __init__(self, shape: tuple[int, ...], periodic: bool, options: str, rtol: float) -> None:
        self.seconds, self.iterations, self._options = 0.0, 0, as_options(options)
        self._matrices: dict[int, tuple[PETSc.Mat, np.ndarray]] = {}
        self._dof, edges = shape[2], ["periodic" if periodic else "none"] * 2
        dmda = PETSc.DMDA().create(
            sizes=shape[:2], dof=self._dof, boundary_type=edges, stencil_width=1
        )
        self._ksp = ksp = PETSc.KSP().create()
        ksp.setTolerances(rtol=rtol)
        ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
        with with_defaults("", self._options):
            ksp.setFromOptions()
        levels = ksp.pc.getMGLevels() if ksp.pc.getType() == "mg" else 1
        for level in range(levels - 1, 0, -1):
            fine, dmda = dmda, dmda.coarsen()
            ksp.pc.setMGInterpolation(level, dmda.createInterpolation(fine)[0])
        self._levels = 1 if "pc_mg_galerkin" in self._options else levels

    def solve(self, step: Step) -> np.ndarray:
        """Return the update to subtract, or raise ArithmeticError."""
        ksp = self._ksp
        for level, jacobian in enumerate(step.jacobians[: self._levels]):
            matrix = self._matrix(level, jacobian)
            if self._levels > 1:
                ksp.pc.getMGSmoother(self._levels - 1 - level).setOperators(matrix)
        ksp.setOperators(self._matrices[0][0])
        update, residual = self._matrices[0][0].createVecs()
        residual.array[:] = step.residual
        with with_defaults("", self._options):
            start = time.perf_counter()
            ksp.solve(residual, update)
            self.seconds += time.perf_counter() - start
        self.iterations += ksp.its
        if ksp.reason < 0:
            raise ArithmeticError(f"the linear solve ended with reason {ksp.reason}")
        return update.array.copy()

    def _matrix(self, level: int, jacobian: sp.csr_array) -> PETSc.Mat:
        """While the pattern stays, so does the Mat, and PETSc's symbolic work with it."""
        jacobian.sort_indices()
        rows = jacobian.indptr.astype(PETSc.IntType), jacobian.indices.astype(PETSc.IntType)
        matrix, columns = self._matrices.get(level, (None, rows[1]))
        if matrix is not None and np.array_equal(columns, rows[1]):
            matrix.setValuesCSR(*rows, jacobian.data)
            matrix.assemble()
        else:
            matrix = PETSc.Mat().createAIJ(jacobian.shape, self._dof, csr=(*rows, jacobian.data))
            self._matrices[level] = matrix, rows[1]
        return matrix

    def close(self) -> None:
        for made in (self._ksp, *(matrix for matrix, _ in self._matrices.values())):
            made.destroy()
