"""Peak memory of a PyClaw run, beside serial PyClaw and PetClaw."""

import functools
from typing import Any

from petsctorch.bench._claw_problem import (
    CASES,
    OURS,
    PETCLAW,
    SERIAL,
    acoustics,
    back_end,
    on_whole_arrays,
)
from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table
from petsctorch.memory.probes import peak_rss, rss

_RIVALS = {
    "PetClaw_2_ranks": (PETCLAW, 2, "Fortran"),
    "serial_PyClaw": (SERIAL, 0, "Fortran"),
    "local_2_ranks": (OURS, 2, "Fortran"),
    "local_2_ranks_in_torch": (OURS, 2, "Torch"),
}
_KEPT_FRAMES = 11


def _run(pyclaw: Any, case: str, cells: int, frames: int, kernels: str = "Fortran") -> int:
    """Run two steps, or one for each kept frame, and return the bytes of this rank's q."""
    claw = acoustics(pyclaw, case, cells)
    claw.solver.kernel_language = kernels
    claw.keep_copy, claw.output_style = frames > 0, 3
    claw.num_output_times, claw.nstepout = (frames - 1, 1) if frames else (1, 2)
    claw.run()
    return claw.solution.q.nbytes


def peak_in_units_of_q(
    package: str, case: str, cells: int, frames: int, kernels: str = "Fortran"
) -> float:
    """Return the largest rank's peak, in units of its own q."""
    pyclaw = back_end(package)
    from mpi4py import MPI

    if kernels == "Torch":
        _run(pyclaw, case, 8, 0, kernels)  # Loads torch, the compiler and the kernels.
    imports = rss()
    size = _run(pyclaw, case, cells, frames, kernels)
    return MPI.COMM_WORLD.allreduce((peak_rss() - imports) / size, op=MPI.MAX)


def peaks_on_whole_arrays(case: str, cells: int, frames: int) -> list[float]:
    """Return each rank's peak under a serial script, in units of the whole q."""
    pyclaw = back_end(OURS)
    from mpi4py import MPI

    imports = rss()
    size = on_whole_arrays(lambda: _run(pyclaw, case, cells, frames))
    return MPI.COMM_WORLD.allgather((peak_rss() - imports) / MPI.COMM_WORLD.bcast(size))


def run(quick: bool) -> list[Table]:
    cells = 24 if quick else 96
    runs = {case: (case, 0) for case in ([] if quick else CASES)}
    runs[f"classic, keep_copy, {_KEPT_FRAMES} frames"] = ("classic", _KEPT_FRAMES)
    table = Table(
        f"PyClaw's peak memory, {cells}³ acoustics",
        "Peak RSS above the imports, in units of a rank's own q; 4 equations and 2 aux fields. "
        "PetClaw is patched to start.",
        [],
    )
    whole = Table(
        "The same under a serial script, on whole arrays",
        "In units of the whole q, on 2 ranks, beside a rank with local arrays.",
        [],
    )
    measure = functools.partial(in_new_process, __name__, peak_in_units_of_q.__name__)
    for label, (case, frames) in runs.items():
        problem = {"case": case, "cells": cells, "frames": frames}
        peaks = {
            rival: measure(ranks=ranks, package=package, kernels=kernels, **problem)
            for rival, (package, ranks, kernels) in _RIVALS.items()
        }
        table.rows.append({"case": label, **peaks})
        first, worker = in_new_process(__name__, peaks_on_whole_arrays.__name__, ranks=2, **problem)
        local = peaks["local_2_ranks"] / 2
        whole.rows.append({"case": label, "rank_0": first, "worker": worker, "local_rank": local})
    return [table, whole]
