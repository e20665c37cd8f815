"""In one process: find PETSc's best solver for a problem, then time it and PDE in turn."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.bench import _pde_by_hand as by_hand
from petsctorch.bench import _pde_models as rates
from petsctorch.bench._pde_stock import Step, StockSolver, linearised
from petsctorch.bench._refusal import require_real_petsc
from petsctorch.bench._timing import time_in_turn
from petsctorch.grid.grid import Grid
from petsctorch.models.pde.model import PDE, SolveStatistics

_KSP_RTOL, _DT = 1e-5, 1e-3
_SWEEP = "-pc_type mg -mg_levels_ksp_type richardson -mg_levels_ksp_max_it 1"
# Slower on all three were Chebyshev, Jacobi and ILU as smoothers, two sweeps, W-cycles, BiCGStab,
# and matrices with the zeros of a DMDA's whole blocks.
_STOCK = {
    "full multigrid": f"-ksp_type richardson {_SWEEP} -pc_mg_type full -ksp_max_it 6",
    "GMRES, V-cycle": f"-ksp_type gmres {_SWEEP}",
    "Galerkin": f"-ksp_type gmres {_SWEEP} -pc_mg_galerkin both",
    "hypre": "-ksp_type gmres -pc_type hypre -pc_hypre_boomeramg_coarsen_type HMIS "
    "-pc_hypre_boomeramg_interp_type ext+i -pc_hypre_boomeramg_P_max 4",
}


@dataclass
class _Problem:
    """With no `steps` it is steady. Multigrid stops at about `coarsest` points along an axis."""

    model: PDE
    equations: Callable[[np.ndarray], by_hand.Linearised]
    coarsest: int
    newton_rtol: float = 1e-8
    steps: int = 0

    def __post_init__(self) -> None:
        self._start = np.array(self.model.state)
        self._levels = max(2, 1 + round(np.log2(len(self._start) / self.coarsest)))

    def ours(self, steps: int = 0) -> SolveStatistics:
        self.model.state.array, self.model.time = self._start, 0.0
        if self.steps:
            return self.model.solve((steps or self.steps) * _DT, dt=_DT, progress=False)
        return self.model.solve_steady(rtol=self.newton_rtol)

    def solver(self, name: str) -> contextlib.closing[StockSolver]:
        options = f"-ksp_max_it 100 {_STOCK[name]} -pc_mg_levels {self._levels}"
        return contextlib.closing(
            StockSolver(self._start.shape, bool(self.steps), options, _KSP_RTOL)
        )

    def step_at(self, state: np.ndarray, last: np.ndarray) -> Step:
        step = linearised(self.equations, state, self._levels)
        if self.steps:
            step.residual[:] -= last.ravel() / (_DT * len(last) ** 2)
        return step

    def stock(self, solver: StockSolver) -> tuple[np.ndarray, int]:
        """Return the solution, and the number of Newton steps."""
        state, count = self._start.copy(), 0
        for _ in range(self.steps or 1):
            last = state.copy()
            step = self.step_at(state, last)
            goal = self.newton_rtol * np.linalg.norm(step.residual)
            while np.linalg.norm(step.residual) > goal:
                state -= solver.solve(step).reshape(state.shape)
                step, count = self.step_at(state, last), count + 1
        return state, count

    def trials(self) -> dict[str, float]:
        """Return each solver's seconds for a Newton step from halfway to our solution."""
        halfway = (self._start + self.model.state.array) / 2
        step, seconds = self.step_at(halfway, halfway), {}
        for name in _STOCK:
            if name == "hypre" and not PETSc.Sys.hasExternalPackage(name):
                continue
            with self.solver(name) as solver, contextlib.suppress(ArithmeticError):
                solver.solve(step)
                seconds[name] = solver.seconds
        return seconds


def _on_vertices(rate: Any, n: int, species: int, **parameters: float) -> PDE:
    box = {"origin": -0.5 / (n - 1), "lengths": n / (n - 1)}
    return PDE(Grid((n, n)), rate, species=species, parameters=parameters, **box)  # type: ignore[arg-type]


def _problem(name: str, n: int, steps: int) -> _Problem:
    if name == "bratu":
        model = _on_vertices(rates.bratu, n, 1, strength=6.0)
        return _Problem(model, functools.partial(by_hand.bratu, strength=6.0), 9)
    if name == "cavity":
        numbers: dict[str, Any] = {"lid": 100.0, "grashof": 1e3}
        model = _on_vertices(rates.cavity, n, 4, **numbers)
        model.state.array[..., 3] = np.linspace(0, 1, n)
        return _Problem(model, functools.partial(by_hand.cavity, **numbers), 25)
    model = PDE(
        Grid((n, n), periodic=True),
        rates.cahn_hilliard,
        species=1,
        initial=np.random.default_rng(0).uniform(-0.1, 0.1, (n, n, 1)),
        options="-ts_type beuler -ts_adapt_type none -snes_rtol 1e-6",
    )
    equations = functools.partial(by_hand.cahn_hilliard, kappa=1e-3, dt=_DT)
    return _Problem(model, equations, 16, 1e-6, steps)


def race(name: str, n: int, steps: int, rounds: int) -> dict[str, Any]:
    require_real_petsc("PDE")
    torch.set_num_threads(1)
    started = time.perf_counter()
    problem = _problem(name, n, steps)
    problem.ours(1)
    first_run, trials = time.perf_counter() - started, problem.trials()
    best = min(trials, key=trials.__getitem__)
    ours, stock_seconds = [], []
    for _ in range(rounds):
        with problem.solver(best) as solver:
            solution, count = problem.stock(solver)
        stock_seconds.append(solver.seconds)
        ours.append(problem.ours())
    seconds, baseline = (
        statistics.median(run.seconds for run in ours),
        statistics.median(stock_seconds),
    )
    difference = abs(problem.model.state.array - solution).max((0, 1)) / abs(solution).max((0, 1))
    return {
        "problem": f"{name}, {n}²",
        "stock_solver": best,
        "stock_newton_and_krylov": f"{count}, {solver.iterations}",
        "stock_seconds": baseline,
        "newton_and_krylov": f"{ours[0].nonlinear_iterations}, {ours[0].linear_iterations}",
        "seconds": seconds,
        "speedup": baseline / seconds,
        "galerkin_over_best": trials["Galerkin"] / trials[best] if "Galerkin" in trials else None,
        "compiling_seconds": first_run - (problem.ours(1).seconds if problem.steps else seconds),
        "relative_difference": float(difference.max()),
    }


def explicit_rate(n: int) -> dict[str, Any]:
    require_real_petsc("PDE")
    torch.set_num_threads(1)
    equations = PDE(Grid((n, n), periodic=True), rates.gray_scott, species=2)._equations()
    state, out = equations.new_vec(), equations.new_vec()
    state.setRandom()
    source, target = (torch.from_numpy(np.ones(state.size)) for _ in range(2))
    jobs = {"rate": lambda: equations.rates(0.0, state, out), "copy": lambda: target.copy_(source)}
    own, copy = (2 * source.nbytes / each for each in time_in_turn(jobs, calls=3).values())
    return {"points": f"{n}²", "GB/s": own / 1e9, "copy_GB/s": copy / 1e9, "share": own / copy}
