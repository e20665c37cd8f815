"""Start a stage from the parabola through the last three stages.

PETSc starts from the last stage itself, whose error under tight tolerances is a thousand times as
large. Its own extrapolation needs a copy of all stages, and goes wrong in stiff components.
"""

import math
from collections import deque

from petsc4py import PETSc

from petsctorch.models.stepping.system import System

_STAGES = 3
# A prediction is kept if it leaves less than this share of the residual.
_BETTER = 0.5
# After so many poor ones in a row, only every so many stages get one.
_PATIENCE = 7


class Predictor:
    """Holds copies of the last stages. All is collective."""

    def __init__(self, system: System) -> None:
        self._system, self._poor = system, 0
        self._times: deque[float] = deque(maxlen=_STAGES)
        self._vecs: deque[PETSc.Vec] = deque()

    def destroy(self) -> None:
        while self._vecs:
            self._vecs.pop().destroy()

    def forget(self) -> None:
        self._times.clear()

    def remember(self, solution: PETSc.Vec) -> None:
        vecs = self._vecs
        vecs.append(vecs.popleft() if len(vecs) == _STAGES else self._system.new_vec())
        solution.copy(vecs[-1])
        self._times.append(self._system.stage_time)

    def improve(self, snes: PETSc.SNES, norm: float) -> float:
        """Replace the guess and its residual, of this `norm`, if that helps; return the norm."""
        now, times = self._system.stage_time, self._times
        if len(set(times)) < _STAGES:
            return norm
        self._poor += 1
        if self._poor > _PATIENCE and self._poor % _PATIENCE:
            return norm
        weights = [math.prod((now - s) / (t - s) for s in times if s != t) for t in times]
        # Differences leave a cell at rest exactly as it is.
        guess, (oldest, older, last) = snes.getSolutionUpdate(), self._vecs
        guess.waxpy(-1.0, last, older)
        oldest.axpy(-1.0, last)
        oldest.axpby(weights[1], weights[0], guess)
        guess.waxpy(1.0, oldest, last)
        times.popleft()
        fault, residual = self._system.fault, oldest
        snes.computeFunction(guess, residual)
        self._system.forget_fault()  # The rate need have no value there.
        self._system.fault = self._system.fault or fault
        if not (lower := residual.norm()) < _BETTER * norm:
            return norm
        guess.copy(snes.getSolution())
        residual.copy(snes.getFunction()[0])
        self._poor = 0
        return float(lower)
