"""Decide how much of a solver's step on whole arrays the workers can take, and say what not."""

import math
from typing import Any

import numpy as np
from clawpack.pyclaw import BC
from petsc4py import PETSc

from petsctorch.claw import compiled
from petsctorch.claw.sharing import Kernel, NotShareableError, run_shared
from petsctorch.claw.state import interior
from petsctorch.runtime.solo import Solo
from petsctorch.runtime.threads import take_threads_of

# With fewer, the messages take longer than the work that they save.
_CELLS_OPTION, _CELLS_PER_RANK = "claw_cells_per_rank", 4096
_CALLBACKS = ("before_step", "step_source", "dq_src", "implicit_source")
# Small enough to keep a state physical, and large enough to start a wave at each interface.
_NOISE = 1e-7
_MOST_TRIALS = 8


class Division:
    """The ranks among which one solver's kernels are shared. Made by `setup`."""

    def __init__(self, alone: Solo, cells: list[int], num_ghost: int) -> None:
        self._alone = alone
        self._has_passed, self._trials = False, 0
        # Whether the ranks have seen that the last result is finite.
        self.found_finite = False
        least = max(PETSc.Options().getInt(_CELLS_OPTION, _CELLS_PER_RANK), 1)
        by_cells, by_layers = math.prod(cells) // least, cells[-1] // (num_ghost + 1)
        self._ranks = max(1, min(alone.ranks, by_cells, by_layers))
        self._why_no_more = (
            f"the grid has fewer than {least} cells a rank (see -{_CELLS_OPTION} in PETSC_OPTIONS)"
            if by_cells <= by_layers
            else "the grid has few cells along its last axis"
        )
        if self._ranks > 1:
            alone.preload(run_shared.__module__)  # PyClaw's import would empty rank 0's log.

    def admits(self, solver: Any) -> bool:
        """Say whether the solver's next kernel is to be shared, and tell the user what is not."""
        if self._alone.ranks == 1:
            return False
        obstacle = _obstacle(solver) or (self._why_no_more if self._ranks == 1 else None)
        parts = callbacks_of(solver)
        if obstacle:
            parts.append(f"the Riemann solver, since {obstacle}")
        elif self._ranks < self._alone.ranks:
            self._say(f"some ranks are idle, since {self._why_no_more}")
        if parts:
            self._say(f"rank 0 alone runs {' and '.join(parts)}")
        return not obstacle

    def lend_cores(self, solver: Any, *, is_on_gpu: bool) -> None:
        """Give torch kernels the sleeping workers' cores, which is faster than sending slabs."""
        parts = callbacks_of(solver)
        if is_on_gpu:
            parts.append("the kernels, on its GPU")
        elif self._alone.ranks > 1 and take_threads_of(self._alone.ranks) < self._alone.ranks:
            self._say("the torch kernels have only the cores of rank 0's node")
        if parts:
            self._say(f"rank 0 alone runs {' and '.join(parts)}")

    def _say(self, finding: str) -> None:
        self._alone.say_once(
            f"petsctorch claw: {finding}; --local uses all ranks, if the script works cell by cell"
        )

    def run(self, kernel: Kernel, q: np.ndarray, aux: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `kernel.run(q, aux)`, with the workers' help if that gives the same."""
        shared = None
        try:
            self._has_passed = self._has_passed or self._passes_trial(kernel, q, aux)
            if self._has_passed:
                shared = run_shared(self._alone, self._ranks, kernel, q, aux)
        except NotShareableError as obstacle:
            self._ranks, self._why_no_more = 1, str(obstacle)
        self.found_finite = shared is not None
        return shared or kernel.run(q, aux)

    def _passes_trial(self, kernel: Kernel, q: np.ndarray, aux: np.ndarray) -> bool:
        """Refuse a user's Riemann solver that goes by a cell's index, as for its position."""
        own = [solver.__name__ for solver in kernel.solvers if not compiled.is_clawpacks(solver)]
        if not own:
            return True
        rough = np.random.default_rng(0).random(q.shape[::-1]).T
        rough *= _NOISE * (abs(q).max() or 1)
        rough += q
        shared = run_shared(self._alone, self._ranks, kernel, rough.copy("F"), aux)
        self._trials += 1
        if shared is None and self._trials < _MOST_TRIALS:
            return False  # A first step is often far too long, and the next one is not.
        if shared is None:
            raise NotShareableError(f"trials of {own[0]} on perturbed data were not finite")
        whole = kernel.run(rough, aux)
        found, expected = (interior(result, kernel.num_ghost) for result, _ in (shared, whole))
        if shared[1] != whole[1] or not np.array_equal(found, expected):
            raise NotShareableError(f"{own[0]} gives other values on a part of the grid")
        return True


def callbacks_of(solver: Any) -> list[str]:
    """Name the script's functions that a step calls."""
    parts = [name for name in _CALLBACKS if getattr(solver, name, None) is not None]
    kinds = (*solver.bc_lower, *solver.bc_upper, *solver.aux_bc_lower, *solver.aux_bc_upper)
    return [*parts, "the custom boundaries"] if BC.custom in kinds else parts


def _obstacle(solver: Any) -> str | None:
    """Return why a worker might not compute what rank 0 would."""
    solvers = [solver.rp, *([solver.tfluct] if getattr(solver, "tfluct_solver", False) else [])]
    if solver.kernel_language != "Fortran" or not all(map(compiled.is_compiled, solvers)):
        return "it is in Python"
    if not (compiled.is_compiled(solver.fmod) and compiled.is_clawpacks(solver.fmod)):
        return "solver.fmod is the script's own"
    if not (solver.qbc.flags.f_contiguous and solver.auxbc.flags.f_contiguous):
        return "solver.qbc or auxbc is not in Fortran order"
    if getattr(solver, "_is_wave_limited", False):
        return "lim_type 1 with char_decomp 1 needs whole lines"
    for module in solvers:
        if not compiled.is_clawpacks(module) and (routines := compiled.other_routines(module)):
            return (
                f"{module.__name__}.{routines[0]} could set variables that Python cannot see "
                "(f2py's `only:` leaves a routine out)"
            )
    return None
