"""Decide how much of a solver's step on whole arrays the workers can take, and say what not."""

import math
from typing import Any

import numpy as np
from petsc4py import PETSc

from petsctorch.claw import compiled
from petsctorch.claw.sharing import Kernel, NotShareableError, run_shared
from petsctorch.runtime import solo

# With fewer, the messages take longer than the work that they save.
_CELLS_OPTION, _CELLS_PER_RANK = "claw_cells_per_rank", 4096
_CALLBACKS = ("before_step", "step_source", "dq_src", "implicit_source")
_CURE = "--local shares it too, if the script computes cell by cell"
# Small enough to keep a state physical, and large enough to start a wave at each interface.
_NOISE = 1e-7


class Division:
    """The ranks among which one solver's kernels are shared. Made by `setup`."""

    def __init__(self, alone: solo.Solo, cells: list[int], num_ghost: int) -> None:
        self._alone = alone
        self._is_tried = False
        least = max(PETSc.Options().getInt(_CELLS_OPTION, _CELLS_PER_RANK), 1)
        by_cells, by_layers = math.prod(cells) // least, cells[-1] // (num_ghost + 1)
        self._ranks = max(1, min(alone.ranks, by_cells, by_layers))
        self._limit = None
        if self._ranks > 1:
            alone.preload(run_shared.__module__)  # PyClaw's import would empty rank 0's log.
        if self._ranks < alone.ranks and by_cells <= by_layers:
            self._limit = f"fewer than {least} cells a rank", f"-{_CELLS_OPTION} in PETSC_OPTIONS"
        elif self._ranks < alone.ranks:
            self._limit = "few cells along its last axis", "--local, which splits any axis,"

    def admits(self, solver: Any) -> bool:
        """Say whether the solver's next kernel is to be shared."""
        if self._alone.ranks == 1:
            return False
        if self._limit:
            self._alone.say_once(
                f"petsctorch claw: a grid with {self._limit[0]} is stepped by only some of the "
                f"ranks; {self._limit[1]} lifts that"
            )
        if self._ranks == 1:
            return False
        if obstacle := _obstacle(solver):
            self.decline(obstacle)
            return False
        for name in _CALLBACKS:
            if getattr(solver, name, None) is not None:
                self._alone.say_once(f"petsctorch claw: rank 0 alone runs {name}; {_CURE}")
        return True

    def decline(self, reason: str) -> None:
        """Say why a kernel runs on rank 0."""
        self._alone.say_once(f"petsctorch claw: rank 0 steps alone, since {reason}; {_CURE}")

    def run(self, kernel: Kernel, q: np.ndarray, aux: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `kernel.run(q, aux)`, with the workers' help if that gives the same."""
        try:
            if not self._is_tried:
                self._try_out(kernel, q, aux)
                self._is_tried = True
            if shared := run_shared(self._alone, self._ranks, kernel, q, aux):
                return shared
        except NotShareableError as obstacle:
            self._ranks, self._limit = 1, None
            self.decline(str(obstacle))
        return kernel.run(q, aux)

    def _try_out(self, kernel: Kernel, q: np.ndarray, aux: np.ndarray) -> None:
        """Refuse a user's Riemann solver that goes by a cell's index, as for its position."""
        own = [solver for solver in kernel.solvers if not compiled.is_clawpacks(solver)]
        if not own:
            return
        rough = np.asfortranarray(np.random.default_rng(0).random(q.shape[::-1]).T)
        rough *= _NOISE * (abs(q).max() or 1)
        rough += q
        shared = run_shared(self._alone, self._ranks, kernel, rough.copy("F"), aux)
        if shared is None:
            raise NotShareableError(f"a trial of {own[0].__name__} was not finite")
        whole = kernel.run(rough, aux)
        inside = (slice(None), *[slice(kernel.num_ghost, -kernel.num_ghost)] * (q.ndim - 1))
        if shared[1] != whole[1] or not np.array_equal(shared[0][inside], whole[0][inside]):
            raise NotShareableError(f"{own[0].__name__} gives other values on a part of the grid")


def _obstacle(solver: Any) -> str | None:
    """Return why a worker might not compute what rank 0 would."""
    solvers = [solver.rp, *([solver.tfluct] if getattr(solver, "tfluct_solver", False) else [])]
    if solver.kernel_language != "Fortran" or not all(map(compiled.is_compiled, solvers)):
        return "the Riemann solver is Python"
    if not (compiled.is_compiled(solver.fmod) and compiled.is_clawpacks(solver.fmod)):
        return "solver.fmod is the script's own"
    if not (solver.qbc.flags.f_contiguous and solver.auxbc.flags.f_contiguous):
        return "solver.qbc or auxbc is not in Fortran order"
    for module in solvers:
        if not compiled.is_clawpacks(module) and (routines := compiled.other_routines(module)):
            return (
                f"{module.__name__}.{routines[0]} could set variables that Python cannot see "
                "(f2py's `only:` leaves a routine out)"
            )
    return None
