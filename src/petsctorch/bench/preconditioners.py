"""Time to solution and memory beside the best stock solver, on 1 and 2 ranks."""

from dataclasses import replace
from typing import Any

from petsctorch.bench._launch import caller_for
from petsctorch.bench._table import Table

Row = dict[str, Any]


def run(quick: bool) -> list[Table]:
    side = 8 if quick else 64
    call = caller_for(quick)
    parts = [
        call(__name__, "measure", ranks=ranks, side=side, quick=quick)
        for ranks in ([1] if quick else [1, 2])
    ]
    times, memory, poisson = ([row for part in parts for row in part[at]] for at in range(3))
    system = (
        f"{side}³ cells of 5 species: identity, a dense rate matrix for each cell, and diffusion "
        "of weight 1, 1 and c. Varying couplings have a factor from 1/3 to 3 for each face and "
        "species."
    )
    return [
        Table(
            "Time to solution",
            f"{system} Set-up and solve to a true relative residual of 1e-8, one thread a rank; "
            "the best of three runs in turn. The stock solver is the fastest of pbjacobi, ILU with "
            "0 to 2 levels of fill, SOR, GAMG and hypre under GMRES and BiCGStab; those twice as "
            "slow as the best on half the side are dropped there.",
            times,
        ),
        Table(
            "Memory",
            f"{system} Live heap of the matrix and its preconditioner, in full precision. The "
            "ratio is to the smaller of the two stock formats.",
            memory,
        ),
        Table(
            "Scalar Poisson problem",
            f"{side + 1}³ points, CG to 1e-8, with set-up; the best of three runs in turn.",
            poisson,
        ),
    ]


def measure(side: int, quick: bool) -> tuple[list[Row], list[Row], list[Row]]:
    import torch
    from mpi4py import MPI

    torch.set_num_threads(1)
    if MPI.COMM_WORLD.size > 1:
        return [row for c in (1000, 1) for row in time_to_solution(side, c, False, quick)], [], []
    cases = [(c, varying) for c in (1000, 1) for varying in (False, True)]
    times = [row for case in cases for row in time_to_solution(side, *case, quick)]
    return times, [memory(side, varying) for varying in (False, True)], poisson(side + 1)


def _couplings(varying: bool) -> str:
    return "varying" if varying else "constant"


def time_to_solution(side: int, c: float, varying: bool, quick: bool) -> list[Row]:
    from petsctorch.bench import _reacting_step as step

    name = "Line" if c > 1 or quick else "BlockILU"
    entrants = [step.ours(name, "stencil"), step.ours(name, "AIJ")]
    entrants += [] if quick else [step.ours(name, "stencil", "single")]
    teams = {str(entrant): step.under_both_methods([entrant]) for entrant in entrants}
    teams["stock"] = step.stock_contenders(side, c, varying)
    matrices = step.in_all_formats(step.reacting_step(side, c, varying=varying))
    results = step.race(teams, matrices)
    stock, baseline = results.pop("stock")
    return [
        {
            "ranks": matrices["AIJ"].comm.size,
            "c": c,
            "couplings": _couplings(varying),
            "ours": str(entrant),
            "iterations": outcome.iterations,
            "set-up_s": outcome.set_up_seconds,
            "total_s": outcome.seconds,
            "best stock": str(stock),
            "stock iterations": baseline.iterations,
            "stock_s": baseline.seconds,
            "speed-up": baseline.seconds / outcome.seconds,
        }
        for entrant, outcome in results.values()
    ]


def memory(side: int, varying: bool) -> Row:
    from mpi4py import MPI
    from petsc4py import PETSc

    from petsctorch.bench import _reacting_step as step
    from petsctorch.bench._heap import heap_cost

    def mebibytes(entrant: step.Entrant) -> float | None:
        def build() -> PETSc.KSP:
            mat: Any = step.reacting_step(side, 1000, varying=varying)
            if entrant.matrix != "stencil":
                mat = step.in_all_formats(mat)[entrant.matrix]
            return step.set_up(replace(entrant, method="preonly"), mat)

        return heap_cost(build, MPI.COMM_WORLD, unit=2**20)

    ours = mebibytes(step.ours("Line", "stencil"))
    stock = {e.matrix: mebibytes(e) for e in step.stock_entrants() if e.name == "ILU(0)"}
    return {
        "couplings": _couplings(varying),
        "stencil, Line_MiB": ours,
        **{f"{matrix}, ILU(0)_MiB": cost for matrix, cost in stock.items()},
        "times_less": min(filter(None, stock.values())) / ours if ours else None,
    }


def poisson(side: int) -> list[Row]:
    from petsc4py import PETSc

    from petsctorch.bench import _reacting_step as step
    from petsctorch.bridge.scalars import SCALAR
    from petsctorch.grid.grid import Grid
    from petsctorch.solvers.mat.stencil.matrix import StencilMatrix

    stencil = StencilMatrix(Grid((side,) * 3), step.diffusion_terms((1, 1, 1)))
    matrices = {"stencil": stencil, "AIJ": stencil.to_aij()}
    matrices["DMDA"] = PETSc.DMDA().create(sizes=(side,) * 3, stencil_width=1).createMat()
    matrices["DMDA"].setValuesCSR(*matrices["AIJ"].getValuesCSR())
    matrices["DMDA"].assemble()
    geometric = f"-pc_type mg -pc_mg_galerkin -pc_mg_levels {side.bit_length() - 2}"
    ours = ["Line"] if SCALAR.is_complex else ["Multigrid", "Line"]
    entrants = [step.ours(name, "stencil") for name in ours]
    entrants.append(step.Entrant("Jacobi", "-pc_type jacobi", "stencil"))
    left_out = ("pbjacobi", "ILU(2)")
    entrants += [e for e in step.stock_entrants() if e.matrix == "AIJ" and e.name not in left_out]
    entrants.append(step.Entrant("geometric multigrid", geometric, "DMDA"))
    teams = {str(e): [replace(e, method="cg")] for e in entrants}
    return [
        {
            "ranks": stencil.comm.size,
            "solver": str(entrant),
            "iterations": outcome.iterations,
            "set-up_s": outcome.set_up_seconds,
            "total_s": outcome.seconds,
        }
        for entrant, outcome in step.race(teams, matrices).values()
    ]
