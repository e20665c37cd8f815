"""The solve behind `petsctorch solve`, on PyAMG's matrices."""

import pyamg
import pytest
import scipy.sparse
from petsc4py import PETSc

from petsctorch.cli import _trial as trial
from petsctorch.cli._comparison import compare
from petsctorch.io.linear_system import load_matrix


def solve(matrix, options):
    solution, rhs = matrix.createVecs()
    rhs.set(1.0)
    with (
        trial.setting(options),
        trial.setting(trial.default_options()),
        trial.solver_for(matrix) as ksp,
    ):
        return trial.timed_solve(ksp, rhs, solution)


def example(comm, folder, name, block_size):
    if comm.rank == 0:
        scipy.sparse.save_npz(folder / "a.npz", pyamg.gallery.load_example(name)["A"])
    comm.Barrier()
    return load_matrix(folder / "a.npz", comm, block_size=block_size)


@pytest.mark.parametrize(
    ("name", "block_size"), [("bar", 3), ("local_disc_galerkin_diffusion", 21)]
)
def test_cg_iterations_match_pbjacobi(comm, shared_path, name, block_size):
    matrix = example(comm, shared_path, name, block_size)
    ours = solve(matrix, {"ksp_type": "cg"})
    theirs = solve(matrix, {"ksp_type": "cg", "pc_type": "pbjacobi"})
    assert (ours.pc_type, theirs.pc_type) == ("petsctorch.BlockJacobi", "pbjacobi")
    assert ours.converged and ours.relative_residual < 1e-6
    assert abs(ours.iterations - theirs.iterations) <= 2


def test_the_default_method_stops_on_the_true_residual(comm, shared_path):
    outcome = solve(example(comm, shared_path, "bar", 3), {"pc_type": "gamg"})
    assert outcome.converged and outcome.relative_residual < 1.01e-8


def test_a_comparison_runs_line_on_the_grid_of_the_options(comm, shared_path):
    if comm.rank == 0:
        weights = [[0, -1e4, 0], [-1, 20003, -1], [0, -1e4, 0]]
        layers = pyamg.gallery.stencil_grid(weights, (11, 6), format="csr")
        scipy.sparse.save_npz(shared_path / "a.npz", layers)
    comm.Barrier()
    matrix = load_matrix(shared_path / "a.npz", comm, block_size=1)
    solution, rhs = matrix.createVecs()
    rhs.set(1.0)
    PETSc.Options()["pc_torch_grid"] = "6,11"
    line = {tried.name: tried for tried in compare(matrix, rhs, solution)}["Line"]
    assert line.outcome.converged and line.outcome.iterations <= 3


def test_a_refused_option_leaves_the_database_as_it_was(comm, shared_path):
    PETSc.Options()["pc_type"] = "sor"
    with pytest.raises(ValueError, match="Unable to find requested PC type absent"):
        solve(example(comm, shared_path, "bar", 3), {"pc_type": "absent"})
    assert PETSc.Options()["pc_type"] == "sor" and "ksp_rtol" not in PETSc.Options()
