"""What `petsctorch memory` adds to a script's run time."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from petsctorch.bench._launch import mpiexec
from petsctorch.bench._table import Table

# Long calls that hold the GIL, short ones that allocate, and plain Python.
_SCRIPT = """
import sys, time
from petsc4py import PETSc

size, steps, leaks = map(int, sys.argv[1:4])
start = time.perf_counter()
da = PETSc.DMDA().create((size,) * 3, stencil_width=1, stencil_type="star")
matrix, rhs, kept = da.createMat(), da.createGlobalVec(), []
matrix.shift(1.0)
rhs.set(1.0)
for step in range(steps):
    ksp = PETSc.KSP().create()
    ksp.setOperators(matrix)
    kept.append(rhs.duplicate())
    ksp.solve(rhs, kept[-1])
    ksp.destroy()
    if not leaks:
        kept.pop().destroy()
    for _ in range(size):
        PETSc.Vec().createSeq(100).destroy()
    sum(n * n for n in range(size**3))
if PETSc.COMM_WORLD.rank == 0:
    open("seconds", "w").write(str(time.perf_counter() - start))
"""


def _seconds(command: list[str], folder: Path) -> tuple[float, float]:
    """Return the time of the script's work, and of the whole command."""
    start = time.perf_counter()
    subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True
    )
    return float((folder / "seconds").read_text()), time.perf_counter() - start


def run(quick: bool) -> list[Table]:
    return [_table(quick, leaks) for leaks in ((True,) if quick else (False, True))]


def _table(quick: bool, leaks: bool) -> Table:
    sizes, rounds = (["16", "2"], 1) if quick else (["64", "100"], 6)
    script = ["job.py", *sizes, str(int(leaks))]
    python = [*mpiexec(2), sys.executable]
    watched = [*python, "-m", "petsctorch", "memory", "--json", "report.json", *script]
    plain, sampled, shares = [], [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.py").write_text(_SCRIPT)
        for _ in range(rounds):
            plain.append(_seconds([*python, *script], folder))
            sampled.append(_seconds(watched, folder))
            ranks = json.loads((folder / "report.json").read_text())["ranks"]
            shares.append(max(rank["sampling_seconds"] / rank["seconds"] for rank in ranks))
    rows: list[dict[str, str | int | float | None]] = []
    for column, part in enumerate(("the script's work", "the whole command")):
        without, with_ = (min(t[column] for t in times) for times in (plain, sampled))
        added = 100 * (with_ / without - 1)
        rows.append({"part": part, "plain_s": without, "reported_s": with_, "added_percent": added})
    rows.append(
        {"part": "the samplers' CPU time", "added_percent": 100 * statistics.median(shares)}
    )
    method = (
        f"2 ranks; the best of {rounds} runs in turn. "
        "The whole command includes starting up and printing the report."
    )
    return Table(
        f"Cost of petsctorch memory, {'with a' if leaks else 'with no'} leak", method, rows
    )
