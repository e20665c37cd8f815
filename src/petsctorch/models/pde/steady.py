"""Find the state at which a model's rate is 0, by one attempt after another."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.bridge.streams import one_stream
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.grid.grid import Grid
from petsctorch.models.pde.equations import Equations
from petsctorch.models.pde.steady_attempt import Attempt, Hasty
from petsctorch.models.pde.steady_balance import Balance
from petsctorch.models.stepping.interrupts import interrupts_as_faults
from petsctorch.runtime.together import failing_together
from petsctorch.solvers import choice
from petsctorch.solvers.database import needs_entries, with_defaults
from petsctorch.solvers.leased_dm import dm_if_needed
from petsctorch.solvers.pc.base import breakdowns_kept
from petsctorch.solvers.pc.block_ilu import BlockILU
from petsctorch.solvers.stencil_system import NotConvergedError

Options = Mapping[str, Any]

_CHOOSES_A_SOLVER = re.compile("pc_|ksp_type|snes_mf")
_SETS_THE_EFFORT = re.compile("ksp_(rtol|type)|pc_type|snes_(ksp_ew|lag|mf)")
_SHAPES_NEWTON = re.compile(
    "npc_|(snes|ksp)_(?!rtol|linesearch_atol|monitor$|monitor_true|view$|converged_reason)"
)
# Up to these sizes of the grid and of a cut across it, in unknowns, LU takes a few seconds.
_SMALL, _NARROW = 200_000, 1000
_LU = {"ksp_type": "gmres", "pc_type": "redundant", "ksp_max_it": 20}
# A singular matrix takes all the iterations that it is given.
_MOST_ITERATIONS, _MOST_BESIDE_LU = 1000, 100
# Each gains six decades or more on a guess that was far too large.
_MOST_FRESH_STARTS = 3


def steady_state(
    equations: Equations,
    grid: Grid,
    guess: torch.Tensor,
    time: float,
    prefix: str,
    *defaults: Options,
) -> tuple[torch.Tensor, tuple[int, int, int, int]]:
    """Return a new (cells, species), and the counts of `SolveStatistics`. Collective.

    The database overrides the `defaults`, and each of those the later ones. It destroys
    `equations`, and raises any error on all ranks.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(free_dropped_objects, grid.comm)
        stack.enter_context(one_stream(equations.device))
        stack.enter_context(interrupts_as_faults(equations))
        stack.callback(equations.destroy)
        # Some of PETSc's line searches would take a small residual for a solution.
        for options in (*defaults, {"snes_linesearch_atol": 0}):
            stack.enter_context(with_defaults(prefix, options))
        breakdowns = stack.enter_context(breakdowns_kept())  # Another attempt may succeed.
        solvers, search = (
            linear_solvers(prefix, grid, guess),
            _Search(equations, grid, guess, time, prefix),
        )
        for solver in solvers:
            if search.by_newton(solver):
                search.resolve_small_species(solver)
                return search.result()
        failure = search.failure
        for solver in solvers:
            if search.in_pseudo_time(solver):
                return search.result()
            if not search.is_held_back:
                break
        error = NotConvergedError(
            f"no steady state was found: {failure}, and in pseudo-time {search.failure}. If there "
            "is one, start nearer to it, by solve() or from other parameters"
        )
        if breakdowns:
            error.add_note(f"({breakdowns[-1]})")
        return _fail(equations, grid, error)


def linear_solvers(prefix: str, grid: Grid, guess: torch.Tensor) -> list[Options]:
    """Return the default solver's options; and LU's, if the choice is ours and the grid small."""
    database = PETSc.Options(prefix)
    if database.hasName("snes_mf"):
        return [{"pc_type": "none"}]  # There is no matrix to factor.
    # BiCGStab breaks down on a right-hand side that lies in boundary rows alone.
    chosen: dict[str, Any] = choice.defaults(prefix, "gmres", BlockILU) | {"ksp_type": "gmres"}
    if database.getString("ksp_type", "gmres") == "gmres":
        chosen["ksp_gmres_restart"] = 100  # It takes the memory only as it needs it.
    if any(map(_CHOOSES_A_SOLVER.match, database.getAll())):
        return [chosen]
    unknowns = math.prod(grid.sizes) * guess.shape[1]
    if guess.is_cpu and unknowns <= min(_SMALL, _NARROW * max(grid.sizes)):
        return [chosen | {"ksp_max_it": _MOST_BESIDE_LU}, _LU]
    return [chosen | {"ksp_max_it": _MOST_ITERATIONS}]


class _Search:
    """Each attempt starts from the guess, and returns whether it found a steady state.

    Attributes:
        failure: Why the last one did not.
        is_held_back: Whether a linear solve failed in its pseudo-time.
    """

    def __init__(
        self, equations: Equations, grid: Grid, guess: torch.Tensor, time: float, prefix: str
    ) -> None:
        self._equations, self._grid, self._guess = equations, grid, guess
        self._time, self._prefix, self._given = time, prefix, list(PETSc.Options(prefix).getAll())
        self._counts, self._state = np.zeros(4, int), guess
        self.failure, self.is_held_back, self._has_vanished = "", False, False

    def result(self) -> tuple[torch.Tensor, tuple[int, int, int, int]]:
        return self._state, tuple(self._counts.tolist())

    def by_newton(self, solver: Options) -> bool:
        if self._may_economise(solver) and not any(map(_SHAPES_NEWTON.match, self._given)):
            with self._begun(solver) as (snes, balance, is_at_rest):
                hasty = Hasty(snes, balance)
                if self._ends(balance, "" if is_at_rest else hasty.run(), hasty.counts()):
                    return True
                if not hasty.has_strayed:
                    return False
        with self._begun(solver) as (snes, balance, is_at_rest):
            attempt = Attempt(snes, balance, may_economise=self._may_economise(solver))
            return self._ends(balance, "" if is_at_rest else attempt.by_newton(), attempt.counts())

    def resolve_small_species(self, solver: Options) -> None:
        """Start again from the result, while a species looks like 0 beside its guess.

        One that is 0 never stops shrinking, or ends in rounding, where the last result stands.
        """
        for _ in range(_MOST_FRESH_STARTS):
            self._guess = self._state
            if not (self._has_vanished and self.by_newton(solver)):
                return

    def in_pseudo_time(self, solver: Options) -> bool:
        with self._begun(solver) as (snes, balance, _):
            attempt = Attempt(snes, balance, may_economise=self._may_economise(solver))
            failure, self.is_held_back = attempt.in_pseudo_time(), attempt.is_held_back
            return self._ends(balance, failure, attempt.counts())

    def _may_economise(self, solver: Options) -> bool:
        return solver is not _LU and not any(map(_SETS_THE_EFFORT.match, self._given))

    def _ends(self, balance: Balance, failure: str, counts: tuple[int, ...]) -> bool:
        self.failure, self._counts = failure, self._counts + counts
        if not failure:
            self._state, self._has_vanished = balance.state(), balance.has_vanished()
        return not failure

    @contextlib.contextmanager
    def _begun(self, solver: Options) -> Iterator[tuple[PETSc.SNES, Balance, bool]]:
        """Yield a new SNES, the measured balance, and whether its residual is exactly 0."""
        equations, grid, prefix = self._equations, self._grid, self._prefix
        species = self._guess.shape[1]
        with contextlib.ExitStack() as stack:
            stack.enter_context(with_defaults(prefix, solver))
            dmda = stack.enter_context(dm_if_needed(grid, species, prefix, equations.device))
            matrix = equations.new_jacobian(assembled=needs_entries(prefix))
            equations.forget_fault()
            balance = Balance(equations, self._guess, self._time, matrix)
            stack.callback(balance.destroy)
            snes = PETSc.SNES().create(grid.comm)
            stack.callback(snes.destroy)
            snes.setOptionsPrefix(prefix or None)
            if dmda is not None:
                snes.setDM(dmda)
            if math.isnan(residual := balance.measure()):
                error = FloatingPointError("the Jacobian is not finite at the guess")
                _fail(equations, grid, error)
            yield snes, balance, not residual


def _fail(equations: Equations, grid: Grid, error: ArithmeticError) -> NoReturn:
    """A fault in the user's function is the cause, unless it only overflowed on the way."""
    equations.fetch_fault()
    fault, equations.fault = equations.fault, None
    if isinstance(error, NotConvergedError) and isinstance(fault, FloatingPointError):
        error.add_note(f"(at the last try, {fault})")
        fault = None
    with failing_together(grid.comm):
        if fault is not None:
            raise fault
    with failing_together(grid.comm):  # So that it is reported once.
        raise error
