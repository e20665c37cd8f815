import weakref

import numpy as np
import pytest
from mpi4py import MPI
from petsc4py import PETSc

import petsctorch as pt
from petsctorch.memory import ledger
from petsctorch.memory.probes import live_heap

LINE = {"sizes": (33,), "stencil_width": 1}
needs_ranks = pytest.mark.skipif(MPI.COMM_WORLD.size == 1, reason="needs two ranks")
needs_heap = pytest.mark.skipif(live_heap() is None, reason="needs glibc's heap statistics")


@pytest.fixture(autouse=True)
def pool():
    pool = pt.dmda_pool()
    budget = pool.statistics().budget
    pool.clear()
    yield pool
    pool.set_budget(budget)
    pool.clear()


def test_spellings_of_one_dmda_share_an_entry(pool, comm):
    before = pool.statistics()
    first = pt.dmda(sizes=(9, 8), boundary_type="periodic")
    periodic = PETSc.DM.BoundaryType.PERIODIC
    for other in (
        pt.dmda([9, 8], 1, boundary_type=True, stencil_width=0, comm=comm),
        pt.dmda(2, None, np.array([9, 8]), (-1, -1), (periodic,) * 3, "box", comm=first.comm),
        pt.dmda([9, 8], boundary_type=periodic, ownership_ranges=first.getOwnershipRanges()),
        pt.Grid((9, 8), periodic=True).field().dmda(),
    ):
        assert other.id == first.id
    after = pool.statistics()
    assert (after.hits - before.hits, after.misses - before.misses, after.dmdas) == (4, 1, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"dof": 2},
        {"stencil_type": "star"},
        {"stencil_width": 2},
        {"boundary_type": ("ghosted",)},
        {"boundary_type": ("none", "periodic")},
        {"comm": PETSc.COMM_SELF},
    ],
)
def test_each_argument_reaches_the_dmda(change):
    def facts(da):
        return da.dof, da.stencil, da.boundary_type, da.ghost_ranges, da.comm.size

    arguments = {"sizes": (9, 8), "stencil_width": 1}
    pt.dmda(**arguments)
    assert facts(pt.dmda(**arguments | change)) == facts(PETSc.DMDA().create(**arguments | change))


def test_a_fields_dmda_has_its_layout():
    field = pt.Grid((9, 8), periodic=(True, False)).field(2, 2, stencil="star")
    field.array = np.random.default_rng(0).random(field.array.shape)
    field.exchange()
    with field.lease_dmda() as leased:
        for da in (field.dmda(), leased):
            local = da.createLocalVec()
            da.globalToLocal(field.to_vec(), local)
            np.testing.assert_array_equal(local.array_r, field.ghosted.ravel())


def test_holders_survive_destroy_and_clear(pool):
    first, second = pt.dmda(**LINE), pt.dmda(**LINE)
    first.destroy()
    assert pt.dmda(**LINE).id == second.id
    with pt.lease_dmda(**LINE) as leased:
        pool.clear()
        assert leased.createGlobalVec().size == second.createGlobalVec().size == 33
    assert pool.statistics().dmdas == 0


def test_leases_are_exclusive_and_come_back(pool):
    shared = pt.dmda(**LINE)
    with pt.lease_dmda(**LINE) as first, pt.lease_dmda(**LINE) as second:
        ids = {first.id, second.id}
        assert len(ids | {shared.id}) == 3 and pool.statistics().leased == 2
        first.destroy()
    with pt.lease_dmda(**LINE) as first, pt.lease_dmda(**LINE) as second:
        assert {first.id, second.id} == ids


def solve_with_snes(da, target, *, jacobian=True, dm_last=False):
    def residual(snes, x, f):
        f.array[:] = x.array_r**3 - target**3

    def derivative(snes, x, matrix, _):
        matrix.setDiagonal(3 * x * x)
        matrix.assemble()

    snes = PETSc.SNES().create()
    if not dm_last:
        snes.setDM(da)
    snes.setFunction(residual, da.createGlobalVec())
    if jacobian:
        snes.setJacobian(derivative, da.createMat())
    if dm_last:
        snes.setDM(da)
    snes.setFromOptions()
    x = da.createGlobalVec()
    x.set(1)
    snes.solve(None, x)
    np.testing.assert_allclose(x.array_r, target, rtol=1e-6)
    return snes


def solve_with_ts(da, rate):
    ts = PETSc.TS().create()
    ts.setDM(da)
    ts.setType("beuler")
    ts.setIFunction(lambda ts, t, x, dx, f: f.waxpy(rate, x, dx), da.createGlobalVec())
    ts.setTimeStep(1.0)
    ts.setMaxSteps(1)
    ts.setFromOptions()
    x = da.createGlobalVec()
    x.set(1)
    ts.solve(x)
    np.testing.assert_allclose(x.array_r, 1 / (1 + rate), rtol=1e-6)
    return ts


def solve_with_ksp(da, diagonal):
    def operator(ksp, _, matrix):
        matrix.zeroEntries()
        matrix.shift(diagonal)

    ksp = PETSc.KSP().create()
    ksp.setDM(da)
    ksp.setComputeOperators(operator)
    ksp.setFromOptions()
    b, x = da.createGlobalVec(), da.createGlobalVec()
    b.set(1)
    ksp.solve(b, x)
    np.testing.assert_allclose(x.array_r, 1 / diagonal, rtol=1e-4)
    return ksp


@pytest.mark.parametrize("fate", ["destroyed", "dropped", "kept"])
@pytest.mark.parametrize("multigrid", [False, True])
def test_no_solver_meets_the_callbacks_of_an_earlier_one(fate, multigrid):
    if multigrid:
        PETSc.Options().insertString("-pc_type mg -pc_mg_levels 2 -pc_mg_galerkin")
    ids, earlier = set(), []
    for solve in (
        lambda da: solve_with_snes(da, 2.0),
        lambda da: solve_with_snes(da, 3.0, jacobian=False),
        lambda da: solve_with_ts(da, 1.0),
        lambda da: solve_with_ksp(da, 4.0),
        lambda da: solve_with_ts(da, 3.0),
        lambda da: solve_with_snes(da, 4.0, dm_last=True),
        lambda da: solve_with_ksp(da, 5.0),
    ):
        with pt.lease_dmda(**LINE) as da:
            ids.add(da.id)
            solver = solve(da)
            if fate == "destroyed":
                solver.destroy()
            elif fate == "kept":
                earlier.append(solver)
            del solver
    assert len(ids) == 1


def test_on_an_untested_petsc_a_leased_dmda_is_destroyed(untested_petsc, pool):
    ids = set()
    for solve in (solve_with_snes, solve_with_ts, solve_with_ksp, solve_with_snes):
        with pt.lease_dmda(**LINE) as da:
            ids.add(da.id)
            solve(da, 2.0).destroy()
        assert da.getRefCount() == 1 and pool.statistics().dmdas == 0
    assert len(ids) == 4
    assert pt.dmda(**LINE).id == pt.dmda(**LINE).id


def test_a_returned_dmda_is_like_a_new_one():
    def facts(da):
        return (
            da.getOptionsPrefix(),
            da.getFieldName(1),
            da.getCoordinateName(0),
            bool(da.getCoordinates()),
            da.createMat().getType(),
            da.getRefinementFactor(),
            da.getInterpolationType(),
            da.getAppCtx(),
            da.query("mine"),
        )

    context = {1}
    context_alive = weakref.ref(context)
    with pt.lease_dmda(sizes=(9, 9), dof=2) as da:
        identity, new = da.id, facts(da)
        da.setOptionsPrefix("old_")
        da.setFieldName(1, "v")
        da.setUniformCoordinates()
        da.getCoordinatesLocal()
        da.setCoordinateName(0, "r")
        da.setMatType("baij")
        da.setRefinementFactor(3, 3)
        da.setInterpolationType("Q0")
        da.setAppCtx(context)
        da.compose("mine", PETSc.Vec().createSeq(1, comm=PETSc.COMM_SELF))
        work = da.getGlobalVec()
        work.set(7)
        da.restoreGlobalVec(work)
    del context
    assert context_alive() is None
    with pt.lease_dmda(sizes=(9, 9), dof=2) as da:
        assert (da.id, facts(da)) == (identity, new)
        work = da.getGlobalVec()
        assert work.norm() == 0
        da.restoreGlobalVec(work)
        da.setUniformCoordinates(0, 2, 0, 2)
        assert da.getCoordinates().max()[1] == 2


def test_a_dmda_that_cannot_be_cleaned_is_not_reused(pool):
    with pytest.raises(KeyError), pt.lease_dmda(**LINE):
        raise KeyError
    assert pool.statistics().dmdas == 0
    with pt.lease_dmda(**LINE) as da:
        work = da.getGlobalVec()
    assert pool.statistics().dmdas == 0
    da.restoreGlobalVec(work)


def test_a_lease_collected_on_one_rank_keeps_the_ranks_in_step(pool, comm):
    lease = pt.lease_dmda(**LINE)
    lease.__enter__()
    pool.set_budget(pool.statistics().nbytes)
    if comm.rank == 0:
        del lease
    pt.dmda(**LINE)
    assert (pool.statistics().dmdas, pool.statistics().leased) == (1, 0)


def test_the_budget_evicts_the_oldest_that_no_rank_holds(pool, comm):
    def request(n):
        misses = pool.statistics().misses
        da = pt.dmda(sizes=(60, 60), dof=n)
        return da, pool.statistics().misses > misses

    held, _ = request(1)
    if comm.rank != comm.size - 1:
        del held
    request(2)[0].createGlobalVec()  # Dropped, but not yet collected.
    request(3)
    before = pool.statistics()
    pool.set_budget(before.nbytes)
    request(4)
    assert pool.statistics().evictions == before.evictions + 1
    assert [request(n)[1] for n in (1, 3, 4, 2)] == [False, False, False, True]
    pool.set_budget(0)
    assert pool.statistics().dmdas == 1


@needs_heap
def test_the_estimate_is_the_memory_that_clear_returns(pool):
    pt.dmda(sizes=(9, 9, 9))
    pool.clear()
    before = live_heap()
    pt.dmda(sizes=(48, 48, 48), dof=2, stencil_width=1, boundary_type="periodic")
    cost = live_heap() - before
    declared = sum(entry.nbytes for entry in ledger.entries() if "pooled DMDA" in entry.label)
    assert declared == pytest.approx(cost, rel=0.15)
    pt.dmda(sizes=(48, 48, 48), dof=2, stencil_width=1, boundary_type="periodic")
    assert live_heap() - before < 1.01 * cost
    pool.clear()
    assert live_heap() - before < 0.05 * cost


@needs_heap
def test_a_pool_ends_with_its_communicator(comm):
    def cycles(count):
        for _ in range(count):
            own = comm.Dup()  # Its handle is likely that of the one just freed.
            pool = pt.dmda_pool(own)
            assert pool.statistics().dmdas == 0
            pt.dmda(sizes=(40, 40), comm=own).createGlobalVec()
            with pt.lease_dmda(sizes=(40, 40), comm=own):
                pass
            own.Free()
            assert pool.statistics().dmdas == 0
        return live_heap()

    before = cycles(10)
    assert cycles(50) - before < 50_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": 2}, "needs sizes"),
        ({"sizes": (9,), "setup": False}, "needs sizes and setup=True"),
        ({"sizes": (9,), "dim": 2}, "dim is 2"),
        ({"sizes": (9,), "boundary_type": "open"}, "not 'open'"),
        ({"sizes": (9,), "stencil_width": 10, "boundary_type": True}, "too small for ghost"),
        ({"sizes": (9,), "stencil_width": 10}, "too small for ghost"),
        ({"sizes": (9,), "size": 3}, "unexpected keyword argument 'size'"),
        ({"sizes": (2**22,) * 3}, "too large"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pt.dmda(**arguments)


@needs_ranks
def test_ranks_that_disagree_get_an_error_not_a_hang(comm):
    pt.dmda(sizes=(9,))
    with pytest.raises(ValueError, match="dof is 1 on rank 0 and 2 on rank 1"):
        pt.dmda(sizes=(9,), dof=1 + comm.rank)
    with pytest.raises(ValueError, match="dof must be at least 1"):
        pt.dmda(sizes=(9,), dof=comm.rank)
