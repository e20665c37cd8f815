"""The memory of a plain DMDA, a pool hit and a light grid, in Vecs."""

import math
from typing import Any

from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table


def run(quick: bool) -> list[Table]:
    cube, square, line = (24, 100, 10**4) if quick else (128, 1024, 10**6)
    grids = [((cube,) * 3, 4), ((square,) * 2, 3), ((line,), 3)]
    cases = [(sizes, dof) for sizes, most in grids for dof in range(1, most + 1)]
    return [
        Table(
            "The cost of a grid, in global Vecs",
            "Live heap on one rank; periodic, box stencil of width 1. A light grid is a Grid and "
            "a Field that has exchanged ghosts, less the Field's array, whose ghosts stand apart.",
            in_new_process(__name__, "measure", cases=cases),
        )
    ]


def measure(cases: list[tuple[list[int], int]]) -> list[dict[str, Any]]:
    """Return a row for each pair of sizes and dof."""
    return [_row(sizes, dof) for sizes, dof in cases]


def _row(sizes: list[int], dof: int) -> dict[str, Any]:
    from mpi4py import MPI
    from petsc4py import PETSc

    import petsctorch as pt
    from petsctorch.bench._heap import heap_cost

    def light() -> pt.Field:
        field = pt.Grid(sizes, periodic=True).field(dof, 1)
        field.exchange()
        return field

    arguments: dict[str, Any] = {
        "sizes": sizes,
        "dof": dof,
        "stencil_width": 1,
        "boundary_type": "periodic",
    }
    comm, field = MPI.COMM_WORLD, light()
    vec = math.prod(sizes) * dof * field.dtype.itemsize
    row = {
        "grid": "×".join(map(str, sizes)),
        "dof": dof,
        "plain DMDA": heap_cost(lambda: PETSc.DMDA().create(**arguments), comm, unit=vec),
        "pool hit": heap_cost(lambda: pt.dmda(**arguments), comm, unit=vec),
        "light grid": heap_cost(light, comm, unit=vec, beyond=field.nbytes),
        "ghosts": field.nbytes / vec - 1,
    }
    pt.dmda_pool().clear()
    return row
