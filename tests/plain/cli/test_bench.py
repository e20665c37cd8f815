import json
import math
import re
import sys

import pytest
from support.build import IS_COMPLEX, needs_real_petsc
from support.launch import ROOT, launch, petsctorch, python

NAMES = [
    path.stem.replace("_", "-") for path in sorted(ROOT.glob("src/petsctorch/bench/[a-z]*.py"))
]
NEED_REALS = "gradients", "low-rank", "multigrid", "pde", "scale", "simulation", "views"
# The tables and columns that say how right a result is, and their bounds at the quick sizes.
ACCURACY = {
    "gradients": (1, "error", 1e-4),
    "kernel-memory": (-1, "error", 1e-12),
    "pde": (1, "relative_difference", 1e-5),
    "simulation": (-1, "largest_difference", 1e-8),
    "stiff-cells": (0, "error", 2e-2),
}
# The command would import torch anew for each of the others, so a fork does its part.
BY_THE_COMMAND = "claw-memory", "claw-step", "dmda-cost", "grid", "memory-sampling", "simulation"


def quick_tables(name, folder):
    if name in BY_THE_COMMAND:
        finished = petsctorch("bench", name, "--quick", "--json", cwd=folder)
        return json.loads(finished.stdout)["benchmarks"][name]
    task = [f"petsctorch.bench.{name.replace('-', '_')}", "run", {"quick": True}, "result.json"]
    serve = sys.executable, "-m", "petsctorch.bench._launch", json.dumps(task)
    launch(*serve, cwd=folder, forked=True)
    refusal, tables = json.loads((folder / "result.json").read_text())
    assert refusal is None
    return tables


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_runs_and_gives_figures(name, tmp_path):
    if IS_COMPLEX and name in NEED_REALS:
        finished = petsctorch("bench", name, "--quick", cwd=tmp_path, check=False)
        assert finished.returncode == 1
        assert re.search("cannot run here: .* real doubles", finished.stderr)
        return
    tables = quick_tables(name, tmp_path)
    assert tables
    assert all(table["rows"] and table["method"] for table in tables)
    rows = [row for table in tables for row in table["rows"]]
    figures = [value for row in rows for value in row.values() if isinstance(value, float)]
    assert figures or name == "gpu-kernels"
    assert all(map(math.isfinite, figures))
    if name in ACCURACY:
        place, column, bound = ACCURACY[name]
        assert all(row[column] < bound for row in tables[place]["rows"])


def test_an_operation_that_torch_lacks_is_an_error_and_no_refusal(tmp_path):
    (tmp_path / "broken.py").write_text("def run():\n    raise NotImplementedError('no kernel')")
    code = "from petsctorch.bench._launch import in_new_process; in_new_process('broken', 'run')"
    errors = python(code, cwd=tmp_path, check=False).stderr
    assert "NotImplementedError: no kernel" in errors and "ChildProcessError" in errors


@needs_real_petsc
def test_under_mpiexec_one_rank_prints():
    assert petsctorch("bench", "views", "--quick", ranks=2).stdout.count("Zero-copy views") == 1


def test_a_benchmark_that_lacks_mpi_is_refused_in_one_line(tmp_path):
    finished = petsctorch("bench", "grid", env={"PATH": tmp_path}, check=False)
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 1
    assert "grid cannot run here" in line and "mpiexec" in line
