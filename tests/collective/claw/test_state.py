"""Geometry, gauges, copies, and the PETSc and torch views of a state."""

import copy
import pickle
import time

import numpy as np
import pytest
from clawpack import pyclaw as serial
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from support.build import needs_real_petsc
from support.claw import RK4, outcome, problem, whole

import petsctorch as pt
import petsctorch.claw as parallel
from petsctorch.claw.state import stored


@given(lower=st.floats(-9, 9), length=st.floats(0.1, 9), cells=st.integers(3, 40))
def test_coordinates_are_those_of_the_whole_grid_to_the_bit(lower, length, cells):
    domain = parallel.Domain([lower], [lower + length], [cells])
    own, full = domain.grid.x, serial.Dimension(lower, lower + length, cells)
    ((start, stop),) = domain.patch.partition.ranges
    assert own.delta == full.delta
    np.testing.assert_array_equal(own.centers, full.centers[start:stop])
    np.testing.assert_array_equal(own.nodes, full.nodes[start : stop + 1])
    ghosted = full.centers_with_ghost(2)[start : stop + 4]
    np.testing.assert_array_equal(own.centers_with_ghost(2), ghosted)
    np.testing.assert_array_equal(
        own.nodes_with_ghost(2), full.nodes_with_ghost(2)[start : stop + 5]
    )


def test_every_way_to_make_a_domain_or_solution(comm):
    x, y = parallel.Dimension(0, 1, 12, name="x"), parallel.Dimension(0, 1, 5, name="y")
    domains = [
        parallel.Domain((0, 0), (1, 1), (12, 5)),
        parallel.Domain((x, y)),
        parallel.Domain(parallel.Patch([x, y])),
        parallel.Solution(2, [x, y]).domain,
    ]
    for domain in domains:
        assert comm.allreduce(np.prod(domain.grid.num_cells)) == 60
    assert parallel.Domain([x, y], comm=MPI.COMM_SELF).grid.num_cells == [12, 5]
    with pytest.raises(TypeError, match="dimensions or patches, not of 3"):
        parallel.Domain(3)


def test_an_array_over_the_whole_patch_is_cut_to_the_rank():
    state = problem(parallel, 2).solution.state
    full = np.arange(3.0 * 14 * 11).reshape(3, 14, 11)
    state.q = full
    assert list(state.q.shape[1:]) == state.grid.num_cells
    np.testing.assert_array_equal(whole(state), full)


def test_whole_arrays_larger_than_a_slab_arrive_on_rank_0_only(comm):
    state = problem(parallel, 2, cells=(301, 299)).solution.state
    expected = problem(serial, 2, cells=(301, 299)).solution.state
    np.testing.assert_equal(state.get_q_global(), None if comm.rank else expected.q)
    np.testing.assert_equal(state.get_aux_global(), None if comm.rank else expected.aux)


def test_copies_share_aux_only_until_someone_could_notice(comm):
    state = problem(parallel, 2).solution.state
    state.index_capa, original = 1, state.aux.copy()
    # On one rank alone, since a copy must not be collective.
    first, second = (copy.deepcopy(state) for _ in "12") if comm.rank == 0 else (None, None)
    if first is None:
        return
    assert stored(first, "aux") is stored(second, "aux")
    assert first.index_capa == 1
    first.aux[0] = -1
    state.aux[1] = -2
    third = copy.deepcopy(state)
    np.testing.assert_array_equal(second.aux, original)
    np.testing.assert_array_equal(first.aux[1], original[1])
    np.testing.assert_array_equal(third.aux, state.aux)


def test_a_run_asks_for_no_dmda(comm):
    before = pt.dmda_pool(comm).statistics()
    problem(parallel, 2, "SharpClawSolver", **RK4).run()
    after = pt.dmda_pool(comm).statistics()
    assert (after.hits, after.misses) == (before.hits, before.misses)


@needs_real_petsc
@pytest.mark.parametrize("kind", ["ClawSolver", "SharpClawSolver"])
def test_a_kept_vec_follows_the_run(kind):
    expected = outcome(problem(serial, 2, kind))["frames"]
    claw = problem(parallel, 2, kind)
    state = claw.solution.state
    vec = state.gqVec
    assert vec.norm() == pytest.approx(np.linalg.norm(expected[0]))
    np.testing.assert_equal(outcome(claw)["frames"], expected)
    assert vec.norm() == pytest.approx(np.linalg.norm(expected[-1]))
    vec.scale(2)
    vec.destroy()
    np.testing.assert_array_equal(whole(state), 2 * expected[-1])
    state.q[...] = 0
    assert state.gqVec.norm() == 0


@needs_real_petsc
def test_the_dmda_is_pooled_and_gives_petclaws_ghosts():
    claw = problem(parallel, 2, bc=parallel.BC.periodic)
    claw.solver.setup(claw.solution)
    state = claw.solution.state
    assert state.q_da == copy.deepcopy(state).q_da
    assert (state.aux_da.dof, state.gpVec) == (2, None)
    local = state.q_da.createLocalVec()
    state.q_da.globalToLocal(state.gqVec, local)
    np.testing.assert_array_equal(local.array, claw.solver.qbc.ravel("F"))


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_gauges_on_every_edge_between_cells_are_recorded_once(shared_path, dim):
    def points(patch):
        """Nodes along the diagonal, which include those between ranks, and a point outside."""
        return [*zip(*(d.nodes[:-1] for d in patch.dimensions), strict=False), [2.0] * dim]

    def run(pyclaw, folder):
        claw = problem(pyclaw, dim)
        state, claw.outdir = claw.solution.state, folder
        state.keep_gauges = True
        state.grid.add_gauges(points(state.patch))
        claw.solver.compute_gauge_values = lambda q, aux: q[0] * aux
        claw.run()
        return claw

    claw = run(parallel, shared_path)
    state, reference = claw.solution.state, problem(serial, dim)
    reference.run()
    reference.solution.grid.add_gauges(points(reference.solution.patch))
    cells, names = reference.solution.grid.gauges, reference.solution.grid.gauge_file_names
    assert sorted(path.name for path in (shared_path / "_gauges").iterdir()) == sorted(names)
    for cell, file, kept in zip(cells, state.grid.gauge_files, state.gauge_data, strict=True):
        np.testing.assert_array_equal(np.loadtxt(file.name), kept)
        assert len(kept) == 1 + reference.solver.status["numsteps"]
        at = (slice(None), *np.minimum(cell, np.subtract(reference.num_cells, 1)))
        final = [reference.t, *(reference.q[at][0] * reference.aux[at])]
        np.testing.assert_array_equal(kept[-1], final)


def test_a_gauge_on_the_upper_boundary_keeps_its_history_over_restarts(shared_path, comm):
    def run(tfinal, frames, solution=None, claw=None):
        if claw is None:
            claw = problem(parallel, 2, dt_variable=False)
            claw.solution = solution or claw.solution
            claw.solution.grid.add_gauges([claw.solution.patch.upper_global])
        claw.outdir, claw.output_format, claw.write_aux_init = shared_path, "hdf5", True
        claw.tfinal, claw.num_output_times = tfinal, frames
        claw.run()
        if not comm.rank:
            time.sleep(0.05)  # Meanwhile the gauge's owner starts the next run.
        return claw, np.loadtxt(shared_path / "_gauges" / "gauge0.8_1.0.txt")

    claw, unbroken = run(0.08, 4)
    np.testing.assert_array_equal(unbroken[-1, 1:], whole(claw.solution.state)[:, -1, -1])
    claw, rows = run(0.06, 2, parallel.Solution(1, path=shared_path))
    np.testing.assert_allclose(rows, unbroken[:7], rtol=1e-14)
    np.testing.assert_allclose(run(0.08, 1, claw=claw)[1], unbroken, rtol=1e-14)
    claw.solution.t = 0.0
    assert len(run(0.03, 1, claw=claw)[1]) == 4
    assert len(run(0.02, 1)[1]) == 3


def test_the_patch_lends_petclaws_dmda():
    patch = problem(parallel, 2).solution.patch
    assert (patch._da.getRanges(), patch._da.dof) == (patch.partition.ranges, 1)
    assert patch._da == copy.deepcopy(patch)._da


def test_only_a_whole_solution_pickles_and_it_loads_as_serial_pyclaws(comm):
    solution = problem(parallel, 2).solution
    if comm.size > 1:
        with pytest.raises(TypeError, match="several ranks share cannot be pickled"):
            pickle.dumps(solution)
        return
    loaded = pickle.loads(pickle.dumps(solution))
    kinds = [type(part) for part in (loaded, loaded.state, loaded.patch, loaded.grid)]
    assert b"petsctorch" not in pickle.dumps(solution)
    assert kinds == [serial.Solution, serial.State, serial.Patch, serial.geometry.Grid]
    np.testing.assert_equal((loaded.q, loaded.aux), (solution.q, solution.aux))


def test_functionals_sum_over_all_ranks(shared_path):
    def energy(state):
        state.F = state.q[:2] ** 2  # PetClaw has no setter for F.

    claw, reference = problem(parallel, 2), problem(serial, 2)
    claw.compute_F, claw.outdir = energy, shared_path
    reference.run()
    claw.run()
    expected = [[frame.t, *(frame.q[:2] ** 2).sum(axis=(1, 2))] for frame in reference.frames]
    np.testing.assert_allclose(np.loadtxt(shared_path / "F.txt"), expected, rtol=1e-13)


def test_kept_frames_are_browsed_whole_on_rank_0(comm, monkeypatch):
    shown = []
    # The browser itself waits for keys.
    monkeypatch.setattr(serial.Controller, "plot", lambda claw: shown.extend(claw.frames))
    claw = problem(parallel, 2)
    expected = outcome(claw)["frames"]
    claw.plot()
    np.testing.assert_equal([frame.q for frame in shown], [] if comm.rank else expected)
    assert isinstance(claw.frames[0], parallel.Solution)


def test_a_memory_report_names_the_holder_of_kept_frames(comm):
    claw = problem(parallel, 2, cells=(120, 120), dt_initial=1e-4)
    claw.tfinal, claw.num_output_times = 0.002, 4
    claw.run()
    objects = pt.memory_snapshot().data["ranks"][comm.rank]["last"]["objects"]
    kept = [one for one in objects if one["variable"].startswith("claw.frames in ")]
    assert (kept[0]["description"], kept[0]["count"]) == ("PyClaw state", 5)
