"""Frames: what serial PyClaw and PETSc read and write, restarts, and damaged files."""

import os
import pickle

import h5py
import numpy as np
import pytest
from clawpack import pyclaw as serial
from mpi4py import MPI
from petsc4py import PETSc
from support.build import needs_real_petsc
from support.claw import outcome, problem, whole

import petsctorch.claw as parallel
from petsctorch.claw import slabs

FORMATS = ["ascii", "hdf5", "petsc"]
MAIN_FILE = {"ascii": "fort.q0000", "hdf5": "claw0000.hdf", "petsc": "claw.ptc0000"}


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_VALUES", 50)


def on_first(comm, work):
    comm.Barrier()
    if comm.rank == 0:
        work()
    comm.Barrier()


def stretched(x, y):
    return x, 2 * y


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_text_is_serial_pyclaws_byte_for_byte(shared_path, comm, dim):
    problem(parallel, dim).solution.write(7, shared_path / "ours", write_aux=True)
    theirs = str(shared_path / "theirs")
    on_first(comm, lambda: problem(serial, dim).solution.write(7, theirs, write_aux=True))
    assert sorted(os.listdir(shared_path / "ours")) == sorted(os.listdir(theirs))
    for name in ("fort.t0007", "fort.q0007", "fort.a0007"):
        assert (shared_path / "ours" / name).read_text() == (
            shared_path / theirs / name
        ).read_text()


@pytest.mark.parametrize("file_format", ["ascii", "hdf5"])
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_serial_pyclaw_reads_our_frames_and_we_read_its(shared_path, comm, dim, file_format):
    expected, tolerance = problem(serial, dim).solution, 1e-8 * (file_format == "ascii")
    ours, theirs = str(shared_path / "ours"), str(shared_path / "theirs")
    problem(parallel, dim).solution.write(0, ours, file_format, "fort", write_aux=True)
    on_first(comm, lambda: expected.write(0, theirs, file_format, None, True, {}))
    by_serial = serial.Solution(0, path=ours, file_format=file_format, options={})
    by_us = parallel.Solution(0, path=theirs).state
    for name in ("q", "aux"):
        np.testing.assert_allclose(getattr(by_serial, name), getattr(expected, name), tolerance)
        np.testing.assert_array_equal(whole(by_us, name), getattr(by_serial, name))
    assert by_us.patch.delta == by_serial.patch.delta


@needs_real_petsc
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_petsc_frames_are_what_a_dmda_vec_writes(shared_path, dim):
    solution = problem(parallel, dim).solution
    solution.write(0, shared_path, "petsc", write_aux=True)
    for vec, name in [(solution.state.gqVec, "claw"), (solution.state.gauxVec, "claw_aux")]:
        viewer = PETSc.Viewer().createBinary(str(shared_path / "by_petsc"), "w")
        vec.view(viewer)
        viewer.destroy()
        vec.comm.barrier()
        ours = (shared_path / f"{name}.ptc0000").read_bytes()
        assert ours == (shared_path / "by_petsc").read_bytes()
        vec.comm.barrier()


@pytest.mark.parametrize("index", [">i4", ">i8"])
def test_a_frame_of_petclaws_is_read(shared_path, comm, index):
    q = np.arange(2.0 * 9 * 4).reshape(2, 9, 4)
    frame = {"t": 0.5, "num_eqn": 2, "nstates": 1, "num_aux": 0, "num_dim": 2}
    frame |= {"problem_data": {"c": np.float64(2)}, "mapc2p": stretched}
    patch = {"level": 1, "names": ["r", "z"], "lower": [0, 1], "num_cells": [9, 4], "delta": [1, 2]}

    def write():
        (shared_path / "claw.pkl0003").write_bytes(pickle.dumps(frame, 2) + pickle.dumps(patch, 2))
        header = np.array([1211214, q.size], index).tobytes()
        (shared_path / "claw.ptc0003").write_bytes(header + q.astype(">f8").tobytes("F"))

    on_first(comm, write)
    solution = parallel.Solution(3, path=shared_path, file_format="petsc")
    np.testing.assert_array_equal(whole(solution.state), q)
    assert (solution.t, solution.problem_data, solution.patch.z.upper) == (0.5, {"c": 2}, 9)
    assert solution.grid.mapc2p is stretched


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_restart_on_other_ranks_goes_on_where_the_run_stopped(shared_path, comm, file_format):
    def build(pyclaw):
        claw = problem(pyclaw, 2, dt_variable=False, dt_initial=2.0**-7)
        claw.solution.state.index_capa, claw.tfinal = 1, 2.0**-3
        return claw

    def write_alone():
        claw, full = build(parallel_on_one_rank), build(serial).solution.state
        claw.output_format, claw.outdir, claw.write_aux_init = file_format, shared_path, True
        np.testing.assert_array_equal(claw.solution.q, full.q)
        claw.tfinal /= 2
        claw.run()

    class parallel_on_one_rank:
        State, Solution, Controller = parallel.State, parallel.Solution, parallel.Controller
        ClawSolver2D = parallel.ClawSolver2D

        def Domain(*geometry):
            return parallel.Domain(*geometry, comm=MPI.COMM_SELF)

    on_first(comm, write_alone)
    claw = build(parallel)
    claw.solution = parallel.Solution(2, path=shared_path)
    claw.output_format, claw.outdir, claw.num_output_times = file_format, shared_path, 1
    expected = outcome(build(serial))["frames"][-1]
    tolerance = 1e-7 * (file_format == "ascii")
    np.testing.assert_allclose(outcome(claw)["frames"][-1], expected, rtol=0, atol=tolerance)
    times = [parallel.Solution(frame, path=shared_path).t for frame in range(4)]
    assert times == [0, 2.0**-5, 2.0**-4, 2.0**-3]
    assert parallel.Solution(2, path=shared_path, count_from_zero=True).start_frame == 0


@pytest.mark.parametrize("file_format", FORMATS)
def test_derived_quantities_and_problem_data_come_back(shared_path, file_format):
    data = {"n": 3, "z": 1j, "list": [np.float32(2), "é"], "table": np.eye(2, 3, order="F")}
    claw = problem(parallel, 2)
    state = claw.solution.state
    state.mp, state.problem_data, state.grid.mapc2p = 1, data, stretched
    state.p[0] = state.q[0] ** 2
    claw.solution.write(1, shared_path, file_format, "claw_p", write_p=True)
    found = parallel.Solution(1, path=shared_path, file_prefix="claw_p").state
    np.testing.assert_allclose(found.q, state.p, rtol=1e-8)
    np.testing.assert_equal(found.problem_data, data)
    assert found.grid.mapc2p is stretched
    assert np.isnan(found.aux).all()


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_lambda_as_mapping_does_not_stop_the_output(shared_path, file_format):
    solution = problem(parallel, 2).solution
    solution.grid.mapc2p = lambda x, y: (x, y + x)
    solution.write(0, shared_path, file_format)
    np.testing.assert_allclose(parallel.Solution(0, path=shared_path).q, solution.q, rtol=1e-8)


def test_a_large_table_in_problem_data_comes_back_from_hdf5(shared_path):
    solution = problem(parallel, 1).solution
    solution.state.problem_data["table"] = table = np.arange(20_000.0)
    solution.write(0, shared_path, "hdf5")
    found = parallel.Solution(0, path=shared_path).problem_data
    np.testing.assert_array_equal(found["table"], table)


def test_hdf5_options_reach_h5py(shared_path):
    problem(parallel, 2).solution.write(0, shared_path, "hdf5", options={"compression": "gzip"})
    with h5py.File(shared_path / "claw0000.hdf") as file:
        assert file["patch1/q"].compression == "gzip"
        np.testing.assert_array_equal(file["patch1/q"], problem(serial, 2).solution.q)


@pytest.mark.parametrize(("name", "options"), [("vtk", {}), ("petsc", {"format": "vtk"})])
def test_vtk_holds_the_grid_and_q_in_vtks_order(shared_path, name, options):
    problem(parallel, 2).solution.write(0, shared_path, name, options=options)
    header, _, body = (shared_path / "claw0000.vtk").read_bytes().partition(b"q 3 154 double\n")
    assert b"\nDIMENSIONS 15 12 1\nORIGIN -0.3 0.1 0\n" in header
    values = np.frombuffer(body[:-1], ">f8").reshape(11, 14, 3)
    np.testing.assert_array_equal(values.T, problem(serial, 2).solution.q)


@pytest.mark.filterwarnings("ignore:problem_data")
def test_reading_metadata_runs_none_of_it(shared_path, comm):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(shared_path / "ran"),)

    problem(parallel, 1).solution.write(0, shared_path)
    stored = pickle.dumps({"problem_data": {"odd": MakesFolder(), "gamma": 1.4}})
    on_first(comm, lambda: (shared_path / "fort.pkl0000").write_bytes(stored))
    assert parallel.Solution(0, path=shared_path).problem_data == {"gamma": 1.4}
    assert not (shared_path / "ran").exists()


def test_text_saved_on_windows_reads_the_same(shared_path, comm):
    problem(parallel, 2).solution.write(0, shared_path)
    expected = parallel.Solution(0, path=shared_path).q

    def resave():
        for path in (shared_path / "fort.t0000", shared_path / "fort.q0000"):
            path.write_text(path.read_text().rstrip(), encoding="utf-8-sig", newline="\r\n")

    on_first(comm, resave)
    np.testing.assert_array_equal(parallel.Solution(0, path=shared_path).q, expected)


@pytest.mark.parametrize("kept", [slice(0), slice(40), slice(-600), slice(-8), slice(9, None)])
@pytest.mark.parametrize(
    ("file_format", "name"),
    [*MAIN_FILE.items(), ("ascii", "fort.pkl0000"), ("petsc", "claw.pkl0000")],
)
def test_a_damaged_file_is_named_on_all_ranks(shared_path, comm, file_format, name, kept):
    problem(parallel, 2).solution.write(0, shared_path, file_format)
    path = shared_path / name
    on_first(comm, lambda: path.write_bytes(path.read_bytes()[kept]))
    with pytest.raises((ValueError, OSError), match=f"cannot read .*{name}"):
        parallel.Solution(0, path=shared_path)


def test_a_missing_frame_or_unknown_format_is_named_on_all_ranks(shared_path):
    with pytest.raises(FileNotFoundError, match=r"no frame 4 .* fort\.t0004, claw0004\.hdf"):
        parallel.Solution(4, path=shared_path)
    with pytest.raises(ValueError, match="jpeg"):
        problem(parallel, 1).solution.write(0, shared_path, "jpeg")


def test_a_frame_too_small_for_the_ranks_is_refused_on_all(shared_path, comm):
    on_first(comm, lambda: problem(serial, 1, cells=[1]).solution.write(0, str(shared_path)))
    if comm.size == 1:
        assert parallel.Solution(0, path=shared_path).q.shape == (2, 1)
        return
    with pytest.raises(ValueError, match=f"too small for {comm.size} ranks"):
        parallel.Solution(0, path=shared_path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("file_format", FORMATS)
def test_a_full_disk_is_an_error_on_all_ranks(shared_path, comm, file_format):
    on_first(comm, lambda: (shared_path / MAIN_FILE[file_format]).symlink_to("/dev/full"))
    with pytest.raises(OSError, match="No space left"):
        problem(parallel, 3).solution.write(0, shared_path, file_format)


def test_a_failed_write_leaves_the_old_frame(shared_path):
    solution = problem(parallel, 2).solution
    solution.write(0, shared_path, "hdf5")
    with pytest.raises(ValueError, match="nonesuch"):
        solution.write(0, shared_path, "hdf5", options={"compression": "nonesuch"})
    assert os.listdir(shared_path) == ["claw0000.hdf"]
    np.testing.assert_array_equal(parallel.Solution(0, path=shared_path).q, solution.q)


def test_plotting_hdf5_frames_says_what_to_do(shared_path):
    claw = problem(parallel, 1)
    claw.outdir, claw.output_format = str(shared_path), "hdf5"
    claw.run()
    with pytest.raises(ValueError, match="only HDF5 frames"):
        parallel.plot.html_plot(claw.outdir)
