import json

import pytest
from support.launch import ROOT, petsctorch

NAMES = [
    path.stem.replace("_", "-") for path in sorted(ROOT.glob("src/petsctorch/bench/[a-z]*.py"))
]


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_runs_and_gives_figures(name, tmp_path):
    result = json.loads(petsctorch("bench", name, "--quick", "--json", cwd=tmp_path).stdout)
    tables = result["benchmarks"][name]
    assert tables
    assert all(table["rows"] and table["method"] for table in tables)
    differences = [row.get("largest_difference", 0) for table in tables for row in table["rows"]]
    assert max(differences) < 1e-8


def test_under_mpiexec_one_rank_prints():
    assert petsctorch("bench", "views", "--quick", ranks=2).stdout.count("Zero-copy views") == 1
