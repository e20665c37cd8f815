"""Time of a PyClaw step on Fortran and torch kernels, beside serial PyClaw and PetClaw."""

import importlib
import statistics
import time
from typing import Any

from petsctorch.bench import _claw_kernels
from petsctorch.bench._claw_problem import (
    OURS,
    PETCLAW,
    SERIAL,
    acoustics,
    back_end,
    on_whole_arrays,
)
from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table

# The cells along an axis, and the steps that go untimed, then timed.
_RUNS = {"classic": (96, 1, 2), "SharpClaw SSP104": (96, 0, 1)}
_ROUNDS = 3


def _seconds_per_step(claw: Any, untimed: int, timed: int, comm: Any) -> float:
    claw.solver.setup(claw.solution)
    for _ in range(untimed):
        claw.solver.evolve_to_time(claw.solution)
    comm.Barrier()
    start = time.perf_counter()
    for _ in range(timed):
        claw.solver.evolve_to_time(claw.solution)
    comm.Barrier()
    return (time.perf_counter() - start) / timed


def _free_sharpclaw() -> None:
    """A worker keeps the Fortran's arrays, and PyClaw's own solvers need them free."""
    from petsctorch.claw import workspace

    fortran = importlib.import_module("clawpack.pyclaw.sharpclaw.sharpclaw3")
    workspace.free(fortran)
    fortran.clawparams.dealloc_clawparams()


def step_times(case: str, cells: int, untimed: int, timed: int, rounds: int) -> dict[str, float]:
    """Return each rival's median, on two ranks, of which the second sleeps while one runs."""
    from mpi4py import MPI
    from petsc4py import PETSc

    world, alone = MPI.COMM_WORLD, MPI.COMM_SELF
    rivals = {
        "serial_PyClaw": (back_end(SERIAL), alone, {}),
        "ours_1_rank": (back_end(OURS), alone, {"comm": alone}),
        "PetClaw_2_ranks": (back_end(PETCLAW), world, {}),
        "local_2_ranks": (back_end(OURS), world, {}),
    }
    seconds: dict[str, list[float]] = {}

    def serial_script() -> float:
        return _seconds_per_step(acoustics(back_end(OURS), case, cells), untimed, timed, alone)

    for _ in range(rounds):
        for name, (pyclaw, comm, options) in rivals.items():
            if comm is world or world.rank == 0:
                # Made afresh, since only one SharpClaw solver can hold the Fortran workspace.
                claw = acoustics(pyclaw, case, cells, **options)
                seconds.setdefault(name, []).append(_seconds_per_step(claw, untimed, timed, comm))
                del claw
            finished = world.Ibarrier()
            while not finished.Test():
                time.sleep(0.01)
            PETSc.garbage_cleanup()
        seconds.setdefault("whole_2_ranks", []).append(on_whole_arrays(serial_script) or 0.0)
        _free_sharpclaw()
    return {name: statistics.median(times) for name, times in seconds.items()}


def run(quick: bool) -> list[Table]:
    table = Table(
        "Seconds for a PyClaw step of 3D acoustics",
        f"Medians of {_ROUNDS} rounds, taken in turn. PetClaw is patched to start. "
        "Local and whole are the arrays that a script sees.",
        [],
    )
    for case, (cells, untimed, timed) in _RUNS.items():
        problem = {
            "case": case,
            "cells": 24 if quick else cells,
            "untimed": untimed,
            "timed": timed,
        }
        rounds = 2 if quick else _ROUNDS
        seconds = in_new_process(__name__, step_times.__name__, ranks=2, rounds=rounds, **problem)
        ratios = {
            "1_rank_/_serial": seconds["ours_1_rank"] / seconds["serial_PyClaw"],
            "serial_/_local": seconds["serial_PyClaw"] / seconds["local_2_ranks"],
            "whole_/_local": seconds["whole_2_ranks"] / seconds["local_2_ranks"],
        }
        table.rows.append({"case": f"{case}, {problem['cells']}³", **seconds, **ratios})
    return [table, *_claw_kernels.tables(quick)]
