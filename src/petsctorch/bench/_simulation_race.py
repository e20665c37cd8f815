"""On the ranks: find each side's best solver for a case, then time the two in turn."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bench import _by_hand
from petsctorch.bench._refusal import require_real_petsc
from petsctorch.bench._timing import time_in_turn
from petsctorch.models.cases import gray_scott, thin_layer
from petsctorch.solvers.database import as_options, with_defaults

_CASES = {
    "gray-scott": (gray_scott, _by_hand.GrayScott, "-ts_type cn", 0.0, 2.0),
    "thin-layer": (thin_layer, _by_hand.ThinLayer, "-ts_type bdf", 1.0, 0.2),
}
_SHARED = "-ts_adapt_type none -ts_max_snes_failures 1 -snes_rtol 1e-8 -ksp_rtol 1e-5"
_STOCK = [
    ("aij", "-pc_type bjacobi -sub_pc_type ilu"),
    ("baij", "-pc_type bjacobi -sub_pc_type ilu"),
    ("aij", "-pc_type asm -pc_asm_overlap 4 -sub_pc_type ilu"),
    ("aij", "-pc_type sor"),
    ("aij", "-pc_type pbjacobi"),
    ("aij", "-pc_type mg -pc_mg_levels 3 -pc_mg_galerkin both"),
    ("aij", "-pc_type hypre"),
]
_OURS = [
    f"-pc_python_type petsctorch.{choice}"
    for choice in (
        "BlockILU -pc_torch_modified 1 -pc_torch_overlap 4",
        "Line -pc_torch_precision single",
        "BlockJacobi",
        "BlockILU",
    )
]
_KRYLOV = ("bcgs", "gmres")
# A candidate that needs more than this is not the best, and would take minutes to show it.
_MOST_ITERATIONS = "-ksp_max_it 60"


def _fastest(candidates: Mapping[Any, Callable[[], object]]) -> Any:
    seconds = {}
    for key, candidate in candidates.items():
        with contextlib.suppress(ArithmeticError, PETSc.Error):
            start = time.perf_counter()
            candidate()
            seconds[key] = MPI.COMM_WORLD.allreduce(time.perf_counter() - start, MPI.MAX)
    return min(seconds, key=seconds.__getitem__)


def race(case: str, cells: int, steps: int, quick: bool) -> dict[str, Any]:
    require_real_petsc("ReactionDiffusion")
    torch.set_num_threads(1)
    module, by_hand, method, start_time, dt = _CASES[case]
    # Fixed steps of a useful length cannot pass the chemistry's first transient.
    lead_in = module.build(cells)
    lead_in.solve(start_time, rtol=1e-2, atol=1e-2)
    start, model = lead_in.state.array, module.build(cells, options={})
    baselines = functools.cache(lambda kind: by_hand(model.grid, model.coordinates().numpy(), kind))
    results = {}

    def solve(kind: str, solver: str, steps: int, limit: str = "") -> None:
        with with_defaults("", as_options(f"{method} {_SHARED} {solver} {limit}")):
            if kind != "stencil":
                results["stock"] = baselines(kind).solve(start, start_time, steps, dt)
                return
            model.state.array, model.time = start, start_time
            iterations = model.solve(start_time + steps * dt, dt=dt).linear_iterations
            results["ours"] = model.state.array, iterations

    def best(candidates: list[tuple[str, str]]) -> tuple[str, str]:
        choices = [(kind, f"-ksp_type {ksp} {pc}") for kind, pc in candidates for ksp in _KRYLOV]
        trials = {key: functools.partial(solve, *key, 1, _MOST_ITERATIONS) for key in choices}
        if quick:
            return choices[0]
        # Untimed first, or these would pay for compiling the kernels and building the matrices.
        _fastest({key: trials[key] for key in choices[: 2 * len(_OURS) : 2]})
        return _fastest(trials)

    ours, stock = best([("stencil", pc) for pc in _OURS]), best(_STOCK)
    seconds = time_in_turn(
        {"stock": lambda: solve(*stock, steps), "ours": lambda: solve(*ours, steps)},
        rounds=1 if quick else 3,
    )
    difference = float(np.abs(results["ours"][0] - results["stock"][0]).max())
    return {
        "case": case,
        "ranks": MPI.COMM_WORLD.size,
        "by_hand_solver": " ".join([stock[0], *stock[1].split()[1::2]]),
        "by_hand_iterations": results["stock"][1],
        "by_hand_seconds": seconds["stock"],
        "solver": re.sub(r"-\w+_type |petsctorch\.|-pc_torch_", "", ours[1]),
        "iterations": results["ours"][1],
        "seconds": seconds["ours"],
        "speedup": seconds["stock"] / seconds["ours"],
        "largest_difference": float(np.max(MPI.COMM_WORLD.allgather(difference))),
    }
