"""PDE against PETSc's own linear solvers, the memory's bandwidth, py-pde and FiPy."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from petsctorch.bench._launch import caller_for, in_new_process, in_this_process
from petsctorch.bench._table import Table

_RACE = "petsctorch.bench._pde_race"
# Points along an axis, in a real and a quick run, and how often PETSc's side is timed.
_PROBLEMS = {"bratu": (1025, 33, 3), "cavity": (385, 49, 1), "cahn-hilliard": (512, 32, 1)}
_TIMINGS = ("problem", "stock_solver", "stock_seconds", "seconds", "speedup")
_SCRIPTS = Path(__file__).with_name("pde_scripts")
_PACKAGES = {"petsctorch": "petsctorch", "py-pde": "pde", "FiPy": "fipy"}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Our script, with a tighter tolerance, gives the reference solution.
_TIGHTER = {
    "bratu": ("steady()", "steady(rtol=1e-13)"),
    "cahn_hilliard": ("rtol=0.1", "rtol=3e-3"),
}


def run(quick: bool) -> list[Table]:
    call = caller_for(quick)
    rate = call(_RACE, "explicit_rate", n=64 if quick else 4096)
    races = [_race(name, quick) for name in _PROBLEMS]
    timings = [{key: row[key] for key in _TIMINGS} for row in races]
    details = [{key: row[key] for key in row if key not in _TIMINGS[1:]} for row in races]
    problems = ["bratu"] if quick else ["bratu", "cahn_hilliard"]
    return [
        Table(
            "Implicit solves",
            "One rank and thread, the same discrete equations. Ours is the whole solve with the "
            "default solver. PETSc's is only its linear set-ups and solves, on AIJ matrices that "
            "SciPy makes for every level, with the solver that was fastest on one Newton step. "
            "Cahn-Hilliard takes 20 backward Euler steps.",
            timings,
        ),
        Table(
            "Their work",
            "On that Newton step, PETSc took so many times as long with Galerkin levels. Compiling "
            "is what a first run with an empty cache adds.",
            details,
        ),
        Table(
            "An explicit rate",
            "Gray-Scott, counting the state read once and the rate written once.",
            [rate],
        ),
        Table(
            "Whole commands",
            "The scripts in bench/pde_scripts, with their imports, on one thread; ours with a warm "
            "cache. Bratu is on 256² cells, and Cahn-Hilliard on 128² until t = 0.02. Lines are "
            "those of code, less the one that saves. The error is the largest, beside our solution "
            "at a tight tolerance.",
            [row for problem in problems for row in _commands(problem, quick)],
        ),
    ]


def _race(name: str, quick: bool) -> dict[str, Any]:
    n, quick_n, rounds = _PROBLEMS[name]
    if quick:
        return in_this_process(_RACE, "race", name=name, n=quick_n, steps=2, rounds=1)
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, PETSCTORCH_CACHE=empty),
    ):
        return in_new_process(_RACE, "race", name=name, n=n, steps=20, rounds=rounds)


def _commands(problem: str, quick: bool) -> list[dict[str, Any]]:
    rows, reference = [], None
    for name, module in _PACKAGES.items():
        code = (_SCRIPTS / f"{problem}_{name.lower().replace('-', '')}.py").read_text()
        lines = [line for line in code.splitlines() if line.strip()[:1] not in ("", "#")]
        row: dict[str, Any] = {"problem": problem, "package": name, "lines": len(lines) - 1}
        if importlib.util.find_spec(module) is None:
            rows.append(row | {"note": f"not timed: pip install {name.lower()}"})
            continue
        seconds = None
        if reference is None:  # This also fills our cache.
            seconds, reference = _timed(code.replace(*_TIGHTER[problem]))
        result = reference
        if not (quick and seconds):
            seconds, result = _timed(code)
        rows.append(row | {"seconds": seconds, "error": float(abs(result - reference).max())})
    return rows


def _timed(code: str) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(code)
        start, command = time.perf_counter(), [sys.executable, "script.py"]
        subprocess.run(
            command, cwd=folder, env=os.environ | _ONE_THREAD, stdout=sys.stderr, check=True
        )
        return time.perf_counter() - start, np.load(Path(folder, "result.npy")).ravel()
