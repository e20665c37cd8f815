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
from petsctorch.models.pde.steady_attempt import Attempt
from petsctorch.models.pde.steady_balance import Balance
from petsctorch.models.stepping.interrupts import interrupts_as_faults
from petsctorch.runtime.together import failing_together
from petsctorch.solvers import choice
from petsctorch.solvers.database import needs_entries, with_defaults
from petsctorch.solvers.leased_dm import dm_if_needed
from petsctorch.solvers.pc.block_ilu import BlockILU
from petsctorch.solvers.stencil_system import NotConvergedError

Options = Mapping[str, Any]

_CHOOSES_A_SOLVER = re.compile("pc_|ksp_type|snes_mf")
_SETS_THE_EFFORT = re.compile("ksp_(rtol|type)|pc_type|snes_(ksp_ew|lag|mf)")
# Up to these sizes of the grid and of a cut across it, in unknowns, LU takes a few seconds.
_SMALL, _NARROW = 200_000, 1000
_LU = {"ksp_type": "gmres", "pc_type": "redundant", "ksp_max_it": 20}
# A singular matrix takes all the iterations that it is given.
_MOST_ITERATIONS, _MOST_BESIDE_LU = 1000, 100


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
        solvers, counts, failures = _solvers(prefix, grid, guess), np.zeros(4, int), []
        for way in (Attempt.by_newton, Attempt.in_pseudo_time):
            for solver in solvers:
                with _attempt(equations, grid, guess, time, prefix, solver) as (attempt, balance):
                    if math.isnan(residual := balance.measure()):
                        _fail(
                            equations,
                            grid,
                            FloatingPointError("the Jacobian is not finite at the guess"),
                        )
                    failure = way(attempt) if residual else ""
                    counts += attempt.counts()
                    if not failure:
                        return balance.state(), tuple(counts.tolist())
                if way is Attempt.in_pseudo_time and not attempt.is_held_back:
                    break
            failures.append(failure)
        message = (
            f"no steady state was found: {failures[0]}, and in pseudo-time {failures[1]}. If there "
            "is one, start nearer to it, by solve() or from other parameters"
        )
        return _fail(equations, grid, NotConvergedError(message))


def _solvers(prefix: str, grid: Grid, guess: torch.Tensor) -> list[Options]:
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


@contextlib.contextmanager
def _attempt(
    equations: Equations, grid: Grid, guess: torch.Tensor, time: float, prefix: str, solver: Options
) -> Iterator[tuple[Attempt, Balance]]:
    is_set = solver is _LU or any(map(_SETS_THE_EFFORT.match, PETSc.Options(prefix).getAll()))
    with contextlib.ExitStack() as stack:
        stack.enter_context(with_defaults(prefix, solver))
        dmda = stack.enter_context(dm_if_needed(grid, guess.shape[1], prefix, equations.device))
        matrix = equations.new_jacobian(assembled=needs_entries(prefix))
        balance = Balance(equations, guess, time, matrix)
        stack.callback(balance.destroy)
        snes = PETSc.SNES().create(grid.comm)
        stack.callback(snes.destroy)
        snes.setOptionsPrefix(prefix or None)
        if dmda is not None:
            snes.setDM(dmda)
        attempt = Attempt(snes, balance, may_economise=not is_set)
        stack.callback(attempt.newton.destroy)
        yield attempt, balance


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
