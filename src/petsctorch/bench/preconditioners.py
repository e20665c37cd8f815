"""Time to solution and memory beside the best stock solver, on 1 and 2 ranks."""

from dataclasses import replace
from typing import Any

from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table

Row = dict[str, Any]


def run(quick: bool) -> list[Table]:
    side = 8 if quick else 64
    parts = [
        in_new_process(__name__, "measure", ranks=ranks, side=side, quick=quick)
        for ranks in ([1] if quick else [1, 2])
    ]
    times, memory, poisson = ([row for part in parts for row in part[at]] for at in range(3))
    system = (
        f"{side}³ cells of 5 species: identity, a dense rate matrix for each cell, and diffusion "
        "of weight 1, 1 and c."
    )
    return [
        Table(
            "Time to solution",
            f"{system} Set-up and solve to a true relative residual of 1e-8, one thread a rank. "
            "The stock solver is the fastest of pbjacobi, ILU, SOR, GAMG and hypre under GMRES "
            "and BiCGStab; those twice as slow as the best on half the side are dropped there.",
            times,
        ),
        Table("Memory", f"{system} Live heap of the matrix and its preconditioner.", memory),
        Table("Scalar Poisson problem", f"{side + 1}³ points, CG to 1e-8, with set-up.", poisson),
    ]


def measure(side: int, quick: bool) -> tuple[list[Row], list[Row], list[Row]]:
    import torch

    torch.set_num_threads(1)
    times = [row for c in (1000, 1) for row in time_to_solution(side, c, quick)]
    return times, memory(side), poisson(side + 1)


def time_to_solution(side: int, c: float, quick: bool = False) -> list[Row]:
    from petsctorch.bench import _reacting_step as step

    if c > 1:
        precisions = ["full"] if quick else ["full", "single"]
        teams = {
            form: [step.ours("Line", form, precision) for precision in precisions]
            for form in ("stencil", "AIJ")
        }
    elif quick:
        teams = {"best, stencil": [step.ours("Line", "stencil")]}
    else:
        names = ("BlockJacobi", "BlockILU", "Line")
        teams = {"best, stencil": [step.ours(name, "stencil", "single") for name in names]}
    teams = {name: step.under_both_methods(team) for name, team in teams.items()}
    teams["stock"] = step.stock_contenders(side, c)
    matrices = step.in_all_formats(step.reacting_step(side, c))
    results = step.race(teams, matrices, rounds=2)
    stock, baseline = results.pop("stock")
    return [
        {
            "ranks": matrices["AIJ"].comm.size,
            "c": c,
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


def memory(side: int) -> list[Row]:
    from mpi4py import MPI
    from petsc4py import PETSc

    from petsctorch.bench import _reacting_step as step
    from petsctorch.bench._heap import heap_cost

    def mebibytes(entrant: step.Entrant) -> float | None:
        def build() -> PETSc.KSP:
            mat: Any = step.reacting_step(side, 1000)
            if entrant.matrix == "BAIJ":
                mat = step.in_all_formats(mat)["BAIJ"]
            ksp = step.set_up(replace(entrant, method="preonly"), mat)
            PETSc.garbage_cleanup()
            return ksp

        return heap_cost(build, world, unit=2**20 // world.size)

    world = MPI.COMM_WORLD
    ilu = next(e for e in step.stock_entrants() if (e.name, e.matrix) == ("ILU", "BAIJ"))
    ours, stock = mebibytes(step.ours("Line", "stencil")), mebibytes(ilu)
    share = ours / stock if ours and stock else None
    return [
        {"ranks": world.size, "stencil, Line_MiB": ours, "BAIJ, ILU_MiB": stock, "share": share}
    ]


def poisson(side: int) -> list[Row]:
    from petsc4py import PETSc

    from petsctorch.bench import _reacting_step as step
    from petsctorch.grid.grid import Grid
    from petsctorch.solvers.stencil_matrix import StencilMatrix

    stencil = StencilMatrix(Grid((side,) * 3), step.diffusion_terms((1, 1, 1)))
    matrices = {"stencil": stencil, "AIJ": stencil.to_aij()}
    matrices["DMDA"] = PETSc.DMDA().create(sizes=(side,) * 3, stencil_width=1).createMat()
    matrices["DMDA"].setValuesCSR(*matrices["AIJ"].getValuesCSR())
    matrices["DMDA"].assemble()
    geometric = f"-pc_type mg -pc_mg_galerkin -pc_mg_levels {side.bit_length() - 2}"
    entrants = [step.ours("Line", "stencil"), step.Entrant("Jacobi", "-pc_type jacobi", "stencil")]
    entrants += [e for e in step.stock_entrants() if e.matrix == "AIJ" and e.name != "pbjacobi"]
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
        for entrant, outcome in step.race(teams, matrices, rounds=1).values()
    ]
