"""Loading and saving on all ranks, against stock PETSc's own files and SciPy's."""

import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from petsc4py import PETSc

from petsctorch.io.linear_system import load_matrix, load_vector, save_vector


def on_first_rank(comm, save, *arguments):
    if comm.rank == 0:
        save(*arguments)
    comm.Barrier()


def view(path, *objects):
    viewer = PETSc.Viewer().createBinary(str(path), "w")
    for stored in objects:
        stored.view(viewer)
    viewer.destroy()
    PETSc.COMM_WORLD.Barrier()


def own_rows(matrix):
    starts, columns, values = matrix.getValuesCSR()
    shape = (len(starts) - 1, matrix.size[1])
    return scipy.sparse.csr_array((values, columns, starts), shape=shape).toarray()


@pytest.mark.parametrize("blocks", [1, 7], ids=["ranks with no rows", "uneven"])
def test_every_format_gives_each_rank_its_whole_blocks(comm, shared_path, blocks):
    size = 3 * blocks
    a = scipy.sparse.random_array((size, size), density=0.4, random_state=1) + np.eye(size)
    on_first_rank(comm, scipy.io.mmwrite, shared_path / "a.mtx", scipy.sparse.coo_array(a))
    on_first_rank(comm, scipy.sparse.save_npz, shared_path / "a.npz", scipy.sparse.csc_array(a))
    first = load_matrix(shared_path / "a.mtx", comm, block_size=3)
    view(shared_path / "a.bin", first)
    view(shared_path / "dense.bin", first.convert("dense", PETSc.Mat()))

    for name, block_size in ("a.mtx", 3), ("a.npz", 3), ("a.bin", None), ("dense.bin", 3):
        matrix = load_matrix(shared_path / name, comm, block_size=block_size)
        assert matrix.getBlockSize() == 3
        np.testing.assert_array_equal(own_rows(matrix), a[slice(*matrix.getOwnershipRange())])


@pytest.fixture
def identity(comm, shared_path):
    on_first_rank(comm, scipy.sparse.save_npz, shared_path / "i.npz", scipy.sparse.eye_array(7))
    return load_matrix(shared_path / "i.npz", comm)


def test_vectors_pass_to_and_from_other_programs(comm, shared_path, identity):
    values = np.random.default_rng(0).normal(size=7)
    own = values[slice(*identity.getOwnershipRange())]
    vector = identity.createVecLeft()
    vector.array[:] = own
    view(shared_path / "both.bin", identity, vector)
    for name in "x.npy", "x.mtx", "x.bin":
        save_vector(shared_path / name, vector)

    np.testing.assert_array_equal(np.load(shared_path / "x.npy"), values)
    np.testing.assert_array_equal(scipy.io.mmread(shared_path / "x.mtx")[:, 0], values)
    viewer = PETSc.Viewer().createBinary(str(shared_path / "x.bin"), "r")
    assert vector.duplicate().load(viewer).equal(vector)
    viewer.destroy()
    for name in "x.npy", "x.mtx", "both.bin":
        loaded = load_vector(shared_path / name, identity)
        np.testing.assert_array_equal(loaded.array, own)
        assert loaded.norm() == pytest.approx(np.linalg.norm(values))


def test_a_rank_reads_only_its_share_of_a_binary_file(comm, shared_path):
    a = scipy.sparse.diags_array([1.0] * 41, offsets=range(-20, 21), shape=(6000, 6000)).tocsr()
    on_first_rank(comm, scipy.sparse.save_npz, shared_path / "a.npz", a, False)
    view(shared_path / "a.bin", load_matrix(shared_path / "a.npz", comm))
    tracemalloc.start()
    load_matrix(shared_path / "a.bin", comm)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # Values are held twice for a moment, while their bytes are put in this machine's order.
    assert peak < 2 * (shared_path / "a.bin").stat().st_size / comm.size


BANNER = "%%MatrixMarket matrix coordinate real general\n"
REFUSED = {
    "not square: it is 2 × 3": BANNER + "2 3 2\n1 1 1\n2 2 1\n",
    "it has no rows": BANNER + "0 0 0\n",
    "block size 2 does not divide its 3 rows": BANNER + "3 3 3\n1 1 1\n2 2 1\n3 3 1\n",
    "2,000,000,000 rows are too many for 1 entries": BANNER + "2000000000 2000000000 1\n1 1 1\n",
    "too large for this PETSc's indices": BANNER + f"{10**30} {10**30} 1\n1 1 1\n",
    r"row 1, column 1 .* not finite: \(?inf": BANNER + "2 2 3\n1 1 1\n2 2 1e308\n2 2 1e308\n",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_every_rank_refuses_a_bad_matrix(comm, shared_path, cause):
    path = shared_path / "bad.mtx"
    on_first_rank(comm, path.write_text, REFUSED[cause])
    with pytest.raises(ValueError, match=f"bad.mtx: .*{cause}"):
        load_matrix(path, comm, block_size=2)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.r_[np.ones(6), np.nan], r"row 6 .* not finite: \(?nan"),
        (np.ones(6), "6 values, but the matrix has 7 rows"),
        (np.ones((7, 2)), "7 × 2 matrix, not a vector"),
        (np.array(list("abcdefg")), "not numbers"),
    ],
)
def test_every_rank_refuses_a_bad_vector(comm, shared_path, identity, values, cause):
    on_first_rank(comm, np.save, shared_path / "b.npy", values)
    with pytest.raises(ValueError, match=f"b.npy: .*{cause}"):
        load_vector(shared_path / "b.npy", identity)


def test_complex_values_are_kept_or_refused(comm, shared_path, identity):
    on_first_rank(comm, np.save, shared_path / "b.npy", np.r_[np.ones(6), 1j])
    if np.iscomplexobj(PETSc.ScalarType()):
        assert load_vector(shared_path / "b.npy", identity).sum() == 6 + 1j
    else:
        with pytest.raises(ValueError, match="built for real numbers"):
            load_vector(shared_path / "b.npy", identity)


def test_a_missing_file_or_folder_fails_on_every_rank(comm, shared_path, identity):
    with pytest.raises(FileNotFoundError, match=r"absent\.mtx: No such file"):
        load_matrix(shared_path / "absent.mtx", comm)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        save_vector(shared_path / "absent" / "x.npy", identity.createVecLeft())


@pytest.mark.parametrize("name", ["x.npy", "x.bin"])
def test_no_rank_holds_the_whole_solution_to_save_it(comm, shared_path, name):
    share = 100_000
    vector = PETSc.Vec().createMPI((share, None), comm=comm)
    vector.set(1.0)
    tracemalloc.start()
    save_vector(shared_path / name, vector)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2.5 * vector.array_r.nbytes
    assert (shared_path / name).stat().st_size > comm.size * vector.array_r.nbytes
