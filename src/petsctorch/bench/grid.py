"""Light grids and pool hits against a plain DMDA: memory, creation and ghost exchange."""

from collections.abc import Callable
from typing import Any

from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn

_DOF, _GHOST = 4, 2


def run(quick: bool) -> list[Table]:
    cells = 32 if quick else 128
    rows = [
        row
        for ranks in ((2,) if quick else (1, 2))
        for row in in_new_process(__name__, "measure", ranks=ranks, cells=cells)
    ]
    return [
        Table(
            f"A light grid against a DMDA: periodic {cells}³, dof {_DOF}, ghost {_GHOST}, box",
            "Memory is live heap beyond the ghosted array, in global Vecs. Creation includes "
            "writing a ghosted array once, in the rows that say so. Times are medians, in turn.",
            rows,
        )
    ]


def measure(cells: int) -> list[dict[str, Any]]:
    """Return the rows of the table for the ranks that this runs on."""
    from mpi4py import MPI
    from petsc4py import PETSc

    import petsctorch as pt
    from petsctorch.bench._heap import heap_cost

    comm = MPI.COMM_WORLD
    sizes = (cells,) * 3
    arguments: dict[str, Any] = {
        "sizes": sizes,
        "dof": _DOF,
        "stencil_width": _GHOST,
        "boundary_type": "periodic",
    }

    def light() -> pt.Field:
        return pt.Grid(sizes, periodic=True).field(_DOF, _GHOST)

    def plain() -> PETSc.DMDA:
        return PETSc.DMDA().create(**arguments)

    def plain_with_values() -> None:
        dmda = plain()
        local = dmda.createLocalVec()
        local.set(1)
        local.destroy()
        dmda.destroy()

    def exchanged() -> pt.Field:
        field = light()
        field.exchange()
        return field

    def row(what: str, theirs: float | None, ours: float | None) -> dict[str, Any]:
        ratio = theirs / ours if theirs and ours and ours > 0 else None
        return {"ranks": comm.size, "figure": what, "DMDA": theirs, "ours": ours, "ratio": ratio}

    def timed(what: str, theirs: Callable[[], Any], ours: Callable[[], Any], calls: int = 1) -> Any:
        times = time_in_turn({"theirs": theirs, "ours": ours}, rounds=5, calls=calls)
        return row(f"{what}, ms", *(1e3 * comm.allreduce(t, MPI.MAX) for t in times.values()))

    field, dmda = exchanged(), plain()
    field.ghosted = 1
    whole, local = field.to_vec(), dmda.createLocalVec()
    vec_bytes = field.array.nbytes
    memory = row(
        "memory, Vecs",
        heap_cost(plain, comm, unit=vec_bytes),
        heap_cost(exchanged, comm, unit=vec_bytes, beyond=field.nbytes),
    )
    creation = timed("creation", lambda: plain().destroy(), light)
    hit = time_in_turn({"hit": lambda: pt.dmda(**arguments)}, calls=200)["hit"]
    return [
        memory,
        creation,
        timed("creation and first write", plain_with_values, lambda: light().ghosted.fill(1)),
        timed(
            "exchange or globalToLocal", lambda: dmda.globalToLocal(whole, local), field.exchange, 5
        ),
        timed(
            "exchange or localToLocal", lambda: dmda.localToLocal(local, local), field.exchange, 5
        ),
        row("creation or pool hit, ms", creation["DMDA"], 1e3 * hit),
    ]
