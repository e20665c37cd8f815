"""Bring the rows of a system to one size, so that a Krylov method weighs them alike."""

import numpy as np
from petsc4py import PETSc

# Rows within this ratio, such as a Laplacian's at a corner and inside, count as one size.
_EVEN = 4
# The squares in a norm overflow, or vanish, not far beyond this.
LARGEST_SAFE = 1e100
# PETSc's factorisations take a pivot below 2e-14 for zero, whatever the units.
_SMALL = 1e-8

# Values of options, at any depth. Scaling a matrix's rows spoils its symmetry. The first kind would
# read one triangle, and the second may slow down or fail.
_NEED_SYMMETRY = {"cholesky", "icc", "sbaij", "seqsbaij", "mpisbaij"}
_PREFER_SYMMETRY = {
    *("cg", "groppcg", "pipecg", "pipecgrr", "pipelcg", "pipeprcg", "pipecg2", "fcg", "pipefcg"),
    *("cr", "pipecr", "minres", "symmlq", "nash", "stcg", "gltr", "qcg"),
    *("mg", "gamg", "hmg", "ml", "hypre", "hpddm", "exotic"),
    *("petsctorch.multigrid", "petsctorch.solvers.pc.automatic.automatic"),
}


class RowScaling:
    """The `factors` that bring a matrix's rows to size 1. All is collective.

    It takes over `sizes`, a Vec with a norm of each row.
    """

    def __init__(self, matrix: PETSc.Mat, sizes: PETSc.Vec) -> None:
        self._matrix, self.factors = matrix, sizes
        least, most = sizes.min()[1], sizes.max()[1]
        self.is_even = bool(most <= _EVEN * least)
        self._is_extreme = not 1 / LARGEST_SAFE < most < LARGEST_SAFE
        self._is_small = most < _SMALL
        invert(sizes)

    def destroy(self) -> None:
        self.factors.destroy()

    def attempts(self, prefix: str = "", *, is_symmetric: bool = False) -> tuple[bool, ...]:
        """Say whether to scale for the solver in the options database, and again if that fails."""
        chosen = {str(value).lower() for value in PETSc.Options(prefix).getAll().values()}
        if chosen & _NEED_SYMMETRY:
            return (False,)
        if self.is_even and (self._is_extreme or not self._is_small):
            return (self._is_extreme,)
        if chosen & _PREFER_SYMMETRY and (is_symmetric or not self._restores_symmetry()):
            return False, True
        return True, False

    def _restores_symmetry(self) -> bool:
        """Say whether most rows are more like their columns once they are scaled."""
        comm, factors = self._matrix.comm.tompi4py(), self.factors.array_r
        probe, image = self._matrix.createVecs()
        values = 1 + np.random.default_rng(comm.rank).random(len(factors))

        def asymmetry(scales: np.ndarray | int) -> np.ndarray:
            probe.array[:] = values
            self._matrix.mult(probe, image)
            rows = scales * image.array_r
            probe.array[:] = scales * values
            self._matrix.multTranspose(probe, image)
            with np.errstate(all="ignore"):
                return abs(rows - image.array_r) / (abs(rows) + abs(image.array_r))

        better = np.count_nonzero(asymmetry(factors) < asymmetry(1) / 2)
        probe.destroy()
        image.destroy()
        return bool(2 * comm.allreduce(better) > self.factors.size)


def invert(sizes: PETSc.Vec) -> None:
    """Turn sizes into factors. An empty row gets a huge one, so its residual is not overlooked."""
    sizes.shift(float(np.finfo(PETSc.RealType).tiny))
    sizes.reciprocal()
