"""On the ranks: time Multigrid, the default solver and the stock ones in turn."""

from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bench import _elliptic as elliptic
from petsctorch.bench._reacting_step import Entrant, Outcome, set_up, timed
from petsctorch.bench._refusal import require_real_petsc
from petsctorch.memory.probes import live_heap
from petsctorch.solvers.choice import AUTOMATIC

Row = dict[str, Any]

_MULTIGRID = "-pc_type python -pc_python_type petsctorch.Multigrid"
_W_CYCLE = "-mg_levels_ksp_type richardson -mg_levels_ksp_max_it 1 -pc_mg_cycle_type w"
_PFMG = (
    "-pc_type pfmg -pc_pfmg_rap_type non-Galerkin -pc_pfmg_skip_relax 1 "
    "-pc_pfmg_relax_type symmetric-Red/Black-Gauss-Seidel"
)


def _boomeramg(*more: str) -> str:
    settings = (
        *("coarsen_type HMIS", "interp_type ext+i", "P_max 4", *more),
        *("relax_type_down l1-Gauss-Seidel", "relax_type_up backward-l1-Gauss-Seidel"),
    )
    return " -pc_hypre_boomeramg_".join(["-pc_type hypre", *settings])


def _method(case: str) -> str:
    return "fbcgs" if case == "reacting" else "cg"


def _stock(case: str, side: int) -> list[Entrant]:
    """Return the two that were fastest, of some twenty settings tried on half the side."""
    levels = (side // 2 if case == "reacting" else side).bit_length() - 2
    pcmg = f"-pc_type mg -pc_mg_levels {levels} {_W_CYCLE} -pc_mg_galerkin"

    def entrant(name: str, options: str, **more: Any) -> Entrant:
        return Entrant(name, options, "AIJ", _method(case), **more)

    with_ilu = entrant("PCMG, Galerkin, ILU", f"{pcmg} both -mg_levels_pc_type bjacobi")
    if case == "reacting":
        smoother = "-mg_levels_pc_type pbjacobi -mg_levels_ksp_richardson_scale 0.85"
        return [entrant("PCMG, Galerkin, pbjacobi", f"{pcmg} both {smoother}"), with_ilu]
    if case == "channels":
        found = [entrant("BoomerAMG", _boomeramg())]
        found += [entrant("BoomerAMG, aggressive", _boomeramg("agg_nl 1", "strong_threshold 0.5"))]
        return found if _has_hypre() else [entrant("GAMG", "-pc_type gamg")]
    found = [with_ilu]
    if case == "constant":
        prepare = elliptic.rediscretised(side, levels)
        found = [entrant("PCMG, rediscretised", f"{pcmg} external", prepare=prepare)]
    return found + [entrant("PFMG", _PFMG, second_matrix="struct")] * _has_hypre()


def _has_hypre() -> bool:
    return PETSc.Sys.hasExternalPackage("hypre")


def _ours(case: str) -> list[Entrant]:
    chosen = f"-pc_type python -pc_python_type {AUTOMATIC} -ksp_rtol 1e-8"
    return [
        Entrant("Multigrid", _MULTIGRID, "AIJ", _method(case)),
        Entrant("Multigrid", _MULTIGRID, "stencil", _method(case)),
        Entrant("the default", chosen, "stencil", _method(case)),
    ]


def measure(cases: list[str], side: int) -> tuple[list[Row], list[Row]]:
    require_real_petsc("The multigrid benchmark")
    torch.set_num_threads(1)
    times, memory = [], []
    for case in cases:
        stencil, ours, stock = elliptic.problem(case, side), _ours(case), _stock(case, side)
        matrices = {"stencil": stencil, "AIJ": elliptic.as_aij(stencil)}
        if any(entrant.second_matrix for entrant in stock):
            matrices["struct"] = elliptic.as_hypre_struct(stencil)
        for entrant in ours[:2]:
            timed(entrant, matrices)  # Compiles.
        results = {entrant: timed(entrant, matrices) for entrant in (*stock, *ours)}
        rival = min(stock, key=lambda entrant: results[entrant].seconds)
        for entrant in (rival, *ours):
            again = timed(entrant, matrices)
            results[entrant] = min(results[entrant], again, key=lambda outcome: outcome.seconds)
        times += [_row(case, each, results[each], rival, results[rival]) for each in ours]
        if MPI.COMM_WORLD.size == 1:
            memory.append(_memory(case, matrices["AIJ"]))
        for matrix in matrices.values():
            matrix.destroy()
    return times, memory


def _row(case: str, ours: Entrant, outcome: Outcome, rival: Entrant, baseline: Outcome) -> Row:
    return {
        "case": case,
        "ranks": MPI.COMM_WORLD.size,
        "ours": f"{ours.name}, {ours.matrix}",
        "iterations": outcome.iterations,
        "set-up_s": outcome.set_up_seconds,
        "total_s": outcome.seconds,
        "best stock": rival.name,
        "stock iterations": baseline.iterations,
        "stock_s": baseline.seconds,
        "speed-up": baseline.seconds / outcome.seconds,
    }


def _memory(case: str, aij: PETSc.Mat) -> Row:
    def mebibytes(entrant: Entrant) -> float | None:
        (x, b), before = aij.createVecs(), live_heap()
        ksp = set_up(entrant, aij)
        ksp.max_it, pc = 1, ksp.pc
        b.set(1)
        ksp.solve(b, x)  # Some work space comes with the first apply.
        ksp.destroy()
        after = live_heap()
        for each in (pc, x, b):
            each.destroy()
        return None if before is None or after is None else (after - before) / 2**20

    ours = mebibytes(_ours(case)[0])
    leanest = Entrant("", _boomeramg("agg_nl 1"), "AIJ", _method(case))
    theirs = mebibytes(leanest) if _has_hypre() else None
    share = ours / theirs if ours and theirs else None
    return {"case": case, "Multigrid_MiB": ours, "BoomerAMG_MiB": theirs, "share": share}


def growth(sides: list[int]) -> list[Row]:
    require_real_petsc("The multigrid benchmark")
    torch.set_num_threads(1)
    rows = []
    for side in (sides[0], *sides):  # The first compiles.
        outcome = timed(_ours("constant")[1], {"stencil": elliptic.constant(side)})
        per_point = outcome.seconds / side**3 * 1e9
        figures = {"total_s": outcome.seconds, "ns_per_point": per_point}
        rows.append({"side": side, "iterations": outcome.iterations, **figures})
    return rows[1:]
