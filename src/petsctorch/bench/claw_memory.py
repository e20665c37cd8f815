"""Peak memory of a PyClaw run, beside serial PyClaw and PetClaw."""

from petsctorch.bench._claw_problem import CASES, OURS, PETCLAW, SERIAL, acoustics, back_end
from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table
from petsctorch.memory.probes import peak_rss, rss

_RIVALS = {"PetClaw_2_ranks": (PETCLAW, 2), "serial_PyClaw": (SERIAL, 0), "ours_2_ranks": (OURS, 2)}
_KEPT_FRAMES = 11


def peak_in_units_of_q(package: str, case: str, cells: int, frames: int) -> float:
    """Run two steps, or one for each kept frame, and return the largest rank's peak."""
    pyclaw = back_end(package)
    from mpi4py import MPI

    imports = rss()
    claw = acoustics(pyclaw, case, cells)
    claw.keep_copy, claw.output_style = frames > 0, 3
    claw.num_output_times, claw.nstepout = (frames - 1, 1) if frames else (1, 2)
    claw.run()
    return MPI.COMM_WORLD.allreduce((peak_rss() - imports) / claw.solution.q.nbytes, op=MPI.MAX)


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
    for label, (case, frames) in runs.items():
        problem = {"case": case, "cells": cells, "frames": frames}
        peaks = {
            rival: in_new_process(
                __name__, peak_in_units_of_q.__name__, ranks=ranks, package=package, **problem
            )
            for rival, (package, ranks) in _RIVALS.items()
        }
        table.rows.append({"case": label, **peaks})
    return [table]
