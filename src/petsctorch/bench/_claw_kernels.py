"""PyClaw's step on the torch kernels, beside the Fortran: its speed, and its cost at the start."""

import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from petsctorch.bench._claw_problem import OURS, SERIAL, back_end
from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn

# A folder into which pip has installed a Clawpack that was compiled with other flags.
_REBUILT = "PETSCTORCH_REBUILT_CLAWPACK"
_ROUNDS = 5


class Case(NamedTuple):
    kind: str
    riemann: str
    cells: int
    is_split: bool = True

    @property
    def num_dim(self) -> int:
        return int(self.riemann[-2])


CASES = {
    "Euler, split": Case("ClawSolver", "euler_4wave_2D", 512),
    "Euler, unsplit": Case("ClawSolver", "euler_4wave_2D", 512, False),
    "shallow water, unsplit": Case("ClawSolver", "shallow_roe_with_efix_2D", 512, False),
    "acoustics, split": Case("ClawSolver", "vc_acoustics_3D", 96),
    "acoustics, unsplit": Case("ClawSolver", "vc_acoustics_3D", 96, False),
    "Euler, SharpClaw": Case("SharpClawSolver", "euler_4wave_2D", 256),
}


def _rebuilt(package: str, name: str) -> Any:
    # Under its bare name, it loads beside the installed module.
    sys.path.append(str(Path(os.environ[_REBUILT], "clawpack", package)))
    return importlib.import_module(name)


def blast(package: str, case: Case, kernels: str = "Fortran") -> tuple[Any, Any]:
    """Return the solver and the solution for a blast, in a flow that is nowhere flat."""
    pyclaw, dim = back_end(package), case.num_dim
    riemann = importlib.import_module(f"clawpack.riemann.{case.riemann}")
    solver = getattr(pyclaw, f"{case.kind}{dim}D")(riemann)
    if kernels == "rebuilt":
        method = "classic" if case.kind == "ClawSolver" else "sharpclaw"
        solver.rp = _rebuilt("riemann", case.riemann)
        solver.fmod = _rebuilt(f"pyclaw/{method}", f"{method}{dim}")
    else:
        solver.kernel_language = kernels
    if case.kind == "ClawSolver":
        solver.dimensional_split, solver.limiters = case.is_split, pyclaw.limiters.tvd.MC
        solver.transverse_waves = solver.trans_cor
    solver.all_bcs = pyclaw.BC.extrap
    solver.aux_bc_lower = solver.aux_bc_upper = [pyclaw.BC.extrap] * dim
    solver.dt = 0.1 / case.cells

    domain = pyclaw.Domain([-1.0] * dim, [1.0] * dim, [case.cells] * dim)
    state = pyclaw.State(domain, solver.num_eqn, 2 * (dim == 3))
    centers = state.grid.c_centers
    ripples = 0.05 * np.sin(7 * centers[0] + 5 * centers[-1]) * np.cos(6 * centers[1])
    hot = np.where(sum(x**2 for x in centers) < 0.2, 2.0, 1.0)
    state.q[...] = ripples
    state.q[0] += hot
    if case.riemann.startswith("euler"):
        state.q[-1] += 2.5 * hot
    if state.num_aux:
        state.aux[...] = np.where(centers[0] < 0, 1.0, 2.0)
    # PyClaw would add any other key to the Fortran module, and require it from then on.
    state.problem_data["grav" if case.riemann.startswith("shallow") else "gamma"] = 1.4
    return solver, pyclaw.Solution(state, domain)


def _stepper(package: str, case: Case, kernels: str = "Fortran") -> Callable[[], object]:
    solver, solution = blast(package, case, kernels)
    return partial(solver.evolve_to_time, solution)


def _sized(name: str, quick: bool) -> Case:
    return CASES[name]._replace(cells=12) if quick else CASES[name]


def on_one_rank(names: list[str], quick: bool) -> dict[str, dict[str, float]]:
    """Return the seconds for a step, by case and rival."""
    import torch

    def on_threads(count: int, step: Any) -> None:
        torch.set_num_threads(count)
        step()

    seconds = {}
    for name in names:
        case = _sized(name, quick)
        ours = _stepper(OURS, case, "Torch")
        rivals = {"Fortran": _stepper(SERIAL, case)}
        rivals |= {f"torch {count}": partial(on_threads, count, ours) for count in (1, 2)}
        if _REBUILT in os.environ:
            rivals["rebuilt"] = _stepper(SERIAL, case, "rebuilt")
        seconds[name] = time_in_turn(rivals, rounds=_ROUNDS)
    return seconds


def on_two_ranks(names: list[str], quick: bool, cache: str) -> dict[str, dict[str, float]]:
    """Return the same on rank-local arrays, whose steps end together."""
    import torch

    os.environ["PETSCTORCH_CACHE"] = cache
    torch.set_num_threads(1)
    return {
        name: time_in_turn(
            {kind: _stepper(OURS, _sized(name, quick), kind) for kind in ("Fortran", "Torch")},
            rounds=_ROUNDS,
        )
        for name in names
    }


def starts(names: list[str], cache: str) -> dict[str, float]:
    """Return the seconds that a new process would spend up to the end of a tiny first step."""
    os.environ["PETSCTORCH_CACHE"] = cache
    back_end(OURS)
    start = time.perf_counter()
    # A first trace and a first kernel load more.
    _stepper(OURS, Case("ClawSolver", "burgers_2D", 12), "Torch")()
    imports, seconds = time.perf_counter() - start, {}
    for name in names:
        start = time.perf_counter()
        _stepper(OURS, _sized(name, True), "Torch")()
        seconds[name] = imports + time.perf_counter() - start
    return seconds


def in_a_later_run(names: list[str], quick: bool, cache: str) -> list[dict[str, Any]]:
    return [starts(names, cache), on_one_rank(names, quick)]


def tables(quick: bool) -> list[Table]:
    names = list(CASES)[: 1 if quick else None]
    with tempfile.TemporaryDirectory() as cache:
        run_apart = partial(in_new_process, __name__, names=names, cache=cache)
        cold = run_apart("starts")
        warm, alone = run_apart("in_a_later_run", quick=quick)
        shared = run_apart("on_two_ranks", ranks=2, quick=quick)
    speeds = Table(
        "Million cells a second in a whole PyClaw step, on Fortran and on torch kernels",
        f"Medians of {_ROUNDS} steps, taken in turn. The Fortran on one rank is serial PyClaw. "
        f"Two threads are what --whole has on two ranks. {_REBUILT} names a rebuilt Clawpack.",
        [],
    )
    costs = Table(
        "What the torch kernels cost before their first step",
        "Seconds for imports, tracing and compiling, and the length of a run on the Fortran "
        "below which that is faster, with an empty cache of kernels and with a full one.",
        [],
    )
    for name in names:
        case, seconds = _sized(name, quick), alone[name]
        label = f"{name}, {case.cells}{'²' if case.num_dim == 2 else '³'}"
        millions, gain = case.cells**case.num_dim / 1e6, seconds["Fortran"] / seconds["torch 1"]
        row = {"case": label, "Fortran": millions / seconds["Fortran"]}
        row |= {"torch": millions / seconds["torch 1"], "speed-up": gain}
        if "rebuilt" in seconds:
            row["rebuilt_Fortran"] = millions / seconds["rebuilt"]
            row["speed-up_on_rebuilt"] = seconds["rebuilt"] / seconds["torch 1"]
        row["torch_2_threads"] = millions / seconds["torch 2"]
        row |= {f"{kind}_2_ranks": millions / each for kind, each in shared[name].items()}
        speeds.rows.append(row)
        row = {"case": label, "first_run": cold[name], "later_runs": warm[name]}
        for run in ("first_run", "later_runs"):
            row[f"break-even_of_{run}"] = row[run] * gain / (gain - 1) if gain > 1 else None
        costs.rows.append(row)
    return [speeds, costs]
