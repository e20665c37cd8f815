"""BlockILU against PETSc's ILU(0) on the same BAIJ matrix, in time to solution."""

from typing import Any

from petsctorch.bench._launch import caller_for
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn


def run(quick: bool) -> list[Table]:
    side = 8 if quick else 64
    call = caller_for(quick)
    rows = [
        row
        for ranks in ((1,) if quick else (1, 2))
        for row in call(__name__, "measure", ranks=ranks, side=side)
    ]
    return [
        Table(
            f"BlockILU against ILU(0): one implicit step of 5 species on {side}³, c = 1",
            "Set-up plus solve to a true relative residual of 1e-8, each under the faster of GMRES "
            "and BiCGStab; the best of three runs in turn, one thread a rank.",
            rows,
        )
    ]


def measure(side: int) -> list[dict[str, Any]]:
    """Return the rows of the table for the ranks that this runs on."""
    import torch
    from mpi4py import MPI

    from petsctorch.bench import _reacting_step as step

    torch.set_num_threads(1)
    comm = MPI.COMM_WORLD
    matrices = step.in_all_formats(step.reacting_step(side, 1))
    stock = next(e for e in step.stock_entrants() if (e.name, e.matrix) == ("ILU(0)", "BAIJ"))
    entrants = [stock, *(step.ours("BlockILU", "BAIJ", name) for name in ("full", "adaptive"))]
    entrants.append(step.ours("BlockILU", "stencil", "adaptive"))
    results = step.race({str(e): step.under_both_methods([e]) for e in entrants}, matrices)
    baseline = results[str(stock)][1].seconds

    def row(entrant: step.Entrant, outcome: step.Outcome) -> dict[str, Any]:
        mat = matrices[entrant.matrix]
        ksp, x, y = step.set_up(entrant, mat), mat.createVecRight(), mat.createVecLeft()
        x.set(1)
        apply = time_in_turn({"apply": lambda: ksp.pc.apply(x, y)})["apply"]
        ksp.destroy()
        return {
            "ranks": comm.size,
            "solver": str(entrant),
            "iterations": outcome.iterations,
            "set-up, ms": 1e3 * outcome.set_up_seconds,
            "apply, ms": 1e3 * comm.allreduce(apply, MPI.MAX),
            "total, ms": 1e3 * outcome.seconds,
            "speed-up": baseline / outcome.seconds,
        }

    return [row(*result) for result in results.values()]
