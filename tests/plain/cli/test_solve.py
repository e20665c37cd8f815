"""`petsctorch solve` as a user runs it."""

import gzip
import json
import re
import shlex

import numpy as np
import pyamg
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
from support.build import IS_COMPLEX
from support.launch import petsctorch, python

CG = ("-ksp_type", "cg", "-ksp_rtol", "1e-10")


@pytest.fixture(scope="module")
def bar(tmp_path_factory):
    a = scipy.sparse.coo_array(pyamg.gallery.load_example("bar")["A"])
    path = tmp_path_factory.mktemp("solve") / "bar.mtx.gz"
    with gzip.open(path, "wb") as file:
        scipy.io.mmwrite(file, a, symmetry="symmetric")
    return path, a


def test_default_solve_saves_a_solution_with_the_reported_residual(bar, tmp_path):
    path, a = bar
    b = np.random.default_rng(0).normal(size=a.shape[0])
    np.save(tmp_path / "b.npy", b)
    files = ("--rhs", "b.npy", "--output", "x.npy")
    run = petsctorch(
        "solve",
        path,
        "--block-size",
        3,
        *files,
        *CG,
        "-ksp_monitor",
        "--json",
        ranks=3,
        cwd=tmp_path,
    )
    result = json.loads(run.stdout)
    assert result["converged"] and result["pc_type"] == "petsctorch.BlockJacobi"
    assert "KSP Residual norm" in run.stderr
    residual = np.linalg.norm(b - a @ np.load(tmp_path / "x.npy")) / np.linalg.norm(b)
    assert residual < 1e-8
    assert result["relative_residual"] == pytest.approx(residual, rel=1e-2)


def test_boundary_values_by_a_penalty_give_the_direct_solution(tmp_path):
    rim = np.pad(np.zeros((18, 18)), 1, constant_values=1e10).ravel()
    a = pyamg.gallery.poisson((20, 20), format="csc") + scipy.sparse.diags_array(rim, format="csc")
    scipy.sparse.save_npz(tmp_path / "a.npz", a)
    np.save(tmp_path / "b.npy", b := rim + 0.1)
    for flags in ([], ["--compare"]):
        files = ("a.npz", "--rhs", "b.npy", "--output", "x.npy")
        petsctorch("solve", *files, *flags, cwd=tmp_path, forked=True)
        x = np.load(tmp_path / "x.npy")
        np.testing.assert_allclose(x, scipy.sparse.linalg.spsolve(a, b), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "reason"),
    [(("-ksp_max_it", 2), "DIVERGED_"), (("-ksp_type", "preonly"), "DIVERGED_TRUE_RESIDUAL")],
)
def test_no_convergence_fails_and_keeps_an_earlier_solution(bar, tmp_path, options, reason):
    (output := tmp_path / "x.mtx").write_text("earlier")
    options = ("--output", output, "-pc_type", "jacobi", *options)
    run = petsctorch("solve", bar[0], *options, check=False)
    assert run.returncode == 1
    assert "did not converge" in run.stdout and reason in run.stdout
    assert "--compare tries" in run.stderr and re.search("[Tt]ry .*-(pc|ksp)_type", run.stderr)
    assert "x.mtx was not written" in run.stderr and output.read_text() == "earlier"


@pytest.mark.parametrize(
    ("options", "ranks", "cause"),
    [
        (("--block-size", 7), 2, "bar.mtx.gz: block size 7 does not divide its 600 rows"),
        (("-pc_type", "ilu"), 2, "PETSc: Could not locate a solver type"),
        (("--output", "bar.mtx.gz"), 0, "would overwrite this input"),
    ],
)
def test_an_error_is_one_line(bar, options, ranks, cause):
    run = petsctorch("solve", bar[0], *options, ranks=ranks, cwd=bar[0].parent, check=False)
    # Open MPI's own server says this now and then, of any job whose ranks finalise and exit with 1.
    ours = re.sub(r".*PMIX_ERR_UNREACH in file server/pmix_server\.c.*", "", run.stderr)
    errors = [line for line in ours.splitlines() if "error" in line.lower()]
    assert run.returncode and not run.stdout and "Traceback" not in run.stderr
    assert len(errors) == 1 and cause in errors[0]


def test_the_comparison_is_plain_text_where_a_rank_sees_a_terminal():
    code = """
import sys
from petsctorch.cli.solve import _print_comparison
from petsctorch.cli._comparison import Candidate
_print_comparison([Candidate("Line", {}, error="no grid")], [], sys.stdout)
"""
    printed = python(code, env={"FORCE_COLOR": 1, "TERM": "xterm"}).stdout
    assert printed.split()[:2] == ["preconditioner", "iterations"] and "\x1b" not in printed


def test_the_options_that_compare_prints_repeat_its_result(bar):
    common = ("solve", bar[0], "--block-size", 3, "--json")
    result = json.loads(petsctorch(*common, *CG, "--compare", ranks=2).stdout)
    tried = {candidate["name"]: candidate for candidate in result["comparison"]}
    for name in "BlockJacobi", "BlockJacobi, adaptive", "BlockILU", "pbjacobi", "gamg":
        assert tried[name]["converged"] and tried[name]["relative_residual"] < 1e-9
    assert "-pc_torch_grid" in tried["Line"]["error"]
    assert ("real scalars" if IS_COMPLEX else "-pc_torch_grid") in tried["Multigrid"]["error"]
    assert result["iterations"] == result["comparison"][0]["iterations"]
    # ILU(0) holds a factor with the matrix's pattern, less the couplings between the ranks.
    assert 0.5 < tried["ilu"]["memory"] / (12 * result["nonzeros"]) < 2

    again = petsctorch(*common, *shlex.split(tried["ilu on BAIJ"]["options"]), ranks=2)
    assert json.loads(again.stdout)["iterations"] == tried["ilu on BAIJ"]["iterations"]
