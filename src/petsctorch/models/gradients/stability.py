"""Keep the explicit steps of a trajectory stable.

An error control lets steps grow past the limit of stability while the stiff modes of the state are
still tiny. Those of the adjoint need not be, and would then grow.
"""

import math

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.models.pde.equations import Equations
from petsctorch.runtime import libpetsc

# The share of the limit that a step takes, and the steps for which a Jacobian serves.
_SHARE, _EVERY = 0.9, 8
# The explicit tableaus of arkimex are not to be had. All are stable this far.
_FOR_SPLIT = 2.0
# On the imaginary axis some methods grow a little at any step.
_GROWTH = 1.01


class Stability:
    """For `ts` of type rk, or else for the explicit part of a split. All is collective."""

    def __init__(self, ts: PETSc.TS, equations: Equations) -> None:
        self._ts, self._equations, self._comm = ts, equations, ts.comm.tompi4py()
        self._is_split, self._calls, self._longest = ts.getType() != "rk", 0, math.inf
        self._reaches = (_FOR_SPLIT, _FOR_SPLIT)
        if not self._is_split:
            self._reaches = _reaches(*libpetsc.rk_tableau(ts))
            equations.new_jacobian(assembled=False)

    def longest_step(self, time: float) -> float:
        """Return it for the TS's state. Call it before each step."""
        if not self._calls % _EVERY:
            found = self._magnitudes(time).nan_to_num(0, 0).cpu().numpy()
            self._comm.Allreduce(MPI.IN_PLACE, found, MPI.MAX)
            # This bounds the Jacobian's eigenvalues, in any units of the species.
            radius = abs(np.linalg.eigvals(found[:-1])).max()
            is_damping = 2 * found[-1].max() >= 0.8 * radius
            self._longest = _SHARE * self._reaches[not is_damping] / radius if radius else math.inf
        self._calls += 1
        return self._longest

    def _magnitudes(self, time: float) -> torch.Tensor:
        """Return (n + 1, n): the most that one species adds to another's rate, and the diagonal."""
        equations, v = self._equations, self._ts.getSolution()
        if self._is_split:
            found = equations.explicit_blocks(time, v).abs_().amax(dim=0)
            return torch.cat([found, found.diagonal()[None]])
        assert equations.jacobian is not None
        equations.jacobian.hold(None)
        equations.fill_jacobian(time, v, 0.0)
        found = equations.units.new_zeros((len(equations.units) + 1, len(equations.units)))
        for (offset, row, column), entry in equations.jacobian.entries.items():
            found[row, column] += (largest := entry.abs().max())
            if row == column and not any(offset):
                found[-1, row] = largest
        return found


def _reaches(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Return how far a tableau is stable along the negative axis, and in the whole left half."""
    powers = [b @ np.linalg.matrix_power(a, k).sum(axis=1) for k in range(len(b))]
    radii, angles = np.arange(1, 1000) / 100, np.linspace(math.pi, math.pi / 2, 10)
    z = radii[:, None] * np.exp(1j * angles)
    grows = abs(np.polynomial.polynomial.polyval(z, [1, *powers])) > _GROWTH
    return radii[grows[:, 0].argmax()], radii[grows.any(axis=1).argmax()]
