import json
import re

import pytest
from support.build import IS_COMPLEX, needs_real_petsc
from support.launch import ROOT, petsctorch

NAMES = [
    path.stem.replace("_", "-") for path in sorted(ROOT.glob("src/petsctorch/bench/[a-z]*.py"))
]


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_runs_and_gives_figures(name, tmp_path):
    is_refused = IS_COMPLEX and name in ("low-rank", "scale", "simulation", "views")
    finished = petsctorch("bench", name, "--quick", "--json", cwd=tmp_path, check=not is_refused)
    if is_refused:
        assert finished.returncode == 1
        assert re.search("cannot run here: .* real doubles", finished.stderr)
        return
    tables = json.loads(finished.stdout)["benchmarks"][name]
    assert tables
    assert all(table["rows"] and table["method"] for table in tables)
    differences = [row.get("largest_difference", 0) for table in tables for row in table["rows"]]
    assert max(differences) < 1e-8


@needs_real_petsc
def test_under_mpiexec_one_rank_prints():
    assert petsctorch("bench", "views", "--quick", ranks=2).stdout.count("Zero-copy views") == 1


def test_a_benchmark_that_lacks_mpi_is_refused_in_one_line(tmp_path):
    finished = petsctorch("bench", "grid", env={"PATH": tmp_path}, check=False)
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 1
    assert "grid cannot run here" in line and "mpiexec" in line
