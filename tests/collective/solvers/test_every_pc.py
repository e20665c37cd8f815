"""What all preconditioners promise, checked on each."""

import gc
import weakref

import numpy as np
import pytest
from mpi4py import MPI
from petsc4py import PETSc
from support.build import PRECONDITIONERS
from support.matrices import gathered, scattered

import petsctorch as pt

DOF = 3
PC_FAILED = PETSc.KSP.ConvergedReason.DIVERGED_PCSETUP_FAILED
every_pc = pytest.mark.parametrize("name", PRECONDITIONERS)


def fill(mat, dmda, centre=0.0):
    """Diffusion, stronger along x, plus a reaction block that differs from point to point."""
    index = dmda.getLGMap().getBlockIndices().reshape(dmda.getGhostCorners()[1][::-1])
    (x0, y0), (xs, ys) = dmda.getGhostCorners()[0], dmda.getRanges()
    for j in range(*ys):
        for i in range(*xs):
            row = index[j - y0, i - x0]
            block = np.random.default_rng([i, j]).random((DOF, DOF)) + (12 + centre) * np.eye(DOF)
            mat.setValuesBlocked(row, row, block)
            for di, dj, weight in [(1, 0, 4.5), (-1, 0, 3.5), (0, 1, 1.0), (0, -1, 0.5)]:
                if 0 <= i + di < 13 and 0 <= j + dj < 9:
                    mat.setValuesBlocked(
                        row, index[j + dj - y0, i + di - x0], -weight * np.eye(DOF)
                    )
    mat.assemble()
    return mat


def new_matrix(kind="aij", **split):
    dmda = PETSc.DMDA().create(
        sizes=(13, 9), dof=DOF, stencil_width=1, stencil_type="star", **split
    )
    dmda.setMatType(kind)
    return fill(dmda.createMat(), dmda), dmda


def ours(name, prefix=""):
    return f"-{prefix}pc_type python -{prefix}pc_python_type petsctorch.{name} "


def new_ksp(mat, options, prefix=None):
    PETSc.Options().insertString(options)
    ksp = PETSc.KSP().create()
    ksp.setOptionsPrefix(prefix)
    ksp.setOperators(mat)
    ksp.setTolerances(rtol=1e-11, max_it=200)
    ksp.setFromOptions()
    return ksp


def assert_solves(ksp):
    mat = ksp.getOperators()[0]
    expected = np.random.default_rng(1).random(mat.size[0])
    x = mat.createVecRight()
    ksp.solve(mat @ scattered(expected, mat), x)
    assert ksp.is_converged
    np.testing.assert_allclose(gathered(x), expected, atol=1e-8)
    return ksp.its


def applied(pc, seed=0, transpose=False):
    mat = pc.getOperators()[1]
    x, y = scattered(np.random.default_rng(seed).random(mat.size[0]), mat), mat.createVecLeft()
    (pc.applyTranspose if transpose else pc.apply)(x, y)
    return gathered(x), gathered(y)


@pytest.mark.two_or_three
@every_pc
@pytest.mark.parametrize("precision", ["full", "single", "adaptive"])
def test_it_solves_from_prefixed_options_alone(name, precision):
    options = ours(name, "my_") + f"-my_pc_torch_precision {precision} -pc_torch_precision wrong"
    assert_solves(new_ksp(new_matrix("baij")[0], options, "my_"))


@every_pc
def test_aij_and_baij_give_one_preconditioner(name):
    results = [applied(new_ksp(new_matrix(kind)[0], ours(name)).pc)[1] for kind in ("aij", "baij")]
    np.testing.assert_allclose(*results, rtol=1e-12)


@every_pc
def test_the_transpose_is_the_adjoint(name):
    pc = new_ksp(new_matrix()[0], ours(name)).pc
    (x, of_x), (y, of_y) = applied(pc, 0), applied(pc, 1, transpose=True)
    assert y @ of_x == pytest.approx(x @ of_y, rel=1e-12)


@every_pc
def test_several_right_hand_sides_equal_one_at_a_time(name):
    mat = new_matrix()[0]
    pc = new_ksp(mat, ours(name)).pc
    columns = [applied(pc, seed) for seed in range(3)]
    x, y = (PETSc.Mat().createDense((mat.sizes[0], (None, 3))).setUp() for _ in range(2))
    rows = slice(*mat.getOwnershipRange())
    x.getDenseArray()[...] = np.stack([given for given, _ in columns], axis=1)[rows]
    pc.matApply(x, y)
    expected = np.stack([result for _, result in columns], axis=1)[rows]
    np.testing.assert_allclose(y.getDenseArray(), expected, rtol=1e-12)


@every_pc
def test_it_follows_a_changed_matrix_and_a_second_set_from_options(name):
    mat, dmda = new_matrix()
    ksp = new_ksp(mat, ours(name))
    assert_solves(ksp)
    fill(mat, dmda, centre=1.0)
    expected = applied(new_ksp(mat, "").pc)[1]
    np.testing.assert_allclose(applied(ksp.pc)[1], expected, rtol=1e-12)
    ksp.setFromOptions()
    np.testing.assert_allclose(applied(ksp.pc)[1], expected, rtol=1e-12)


@pytest.mark.two_or_three
@every_pc
@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_bad_block_on_one_rank_fails_all_until_it_is_mended(comm, capfd, name, value):
    mat, dmda = new_matrix()
    ksp = new_ksp(mat, ours(name))
    assert_solves(ksp)
    mat.setOption(PETSc.Mat.Option.KEEP_NONZERO_PATTERN, True)
    mat.zeroRows([mat.size[0] - 2] if comm.rank == comm.size - 1 else [], diag=value)
    x, b = mat.createVecs()
    b.set(1.0)
    ksp.solve(b, x)
    assert ksp.getConvergedReason() == PC_FAILED
    message = comm.bcast(capfd.readouterr().err)
    assert f"petsctorch.{name}" in message
    assert str(mat.size[0] - DOF) in message or "(12, 8)" in message  # Its first row, or its point.
    fill(mat, dmda)
    assert_solves(ksp)


@every_pc
def test_an_error_in_an_apply_leaves_the_solver_usable(comm, name, monkeypatch):
    ksp = new_ksp(new_matrix()[0], ours(name))
    assert_solves(ksp)
    context = ksp.pc.getPythonContext()
    solve = context._solve

    def failing(*arguments, **keywords):
        solve(*arguments, **keywords)
        if comm.rank == 0:
            raise MemoryError

    x, b = ksp.getOperators()[0].createVecs()
    b.set(1.0)
    with monkeypatch.context() as patch:
        patch.setattr(context, "_solve", failing)
        ksp.solve(b, x)
    assert ksp.getConvergedReason() == PC_FAILED
    b.set(2.0)  # Not left locked.
    assert_solves(ksp)


@pytest.mark.two_or_three
@every_pc
@pytest.mark.parametrize(
    ("outer", "prefixes"),
    [
        ("-pc_type mg -pc_mg_levels 2 -pc_mg_galerkin both", ["mg_levels_"]),
        ("-pc_type fieldsplit", [f"fieldsplit_{field}_" for field in range(DOF)]),
        ("-pc_type bjacobi", ["sub_"]),
        ("-pc_type asm", ["sub_"]),
    ],
)
def test_it_works_inside_other_preconditioners(name, outer, prefixes):
    # Slabs, so that a subdomain, which has no DM, is whole rows of the grid even with overlap.
    mat, dmda = new_matrix(proc_sizes=(1, PETSc.DECIDE))
    inner = "".join(ours(name, prefix) for prefix in prefixes)
    ksp = new_ksp(mat, f"{outer} {inner} -sub_pc_torch_grid 13,-1")
    ksp.pc.setDM(dmda)
    assert_solves(ksp)


@every_pc
def test_a_subdomain_may_have_no_rows(comm, name):
    rows = 12 * (comm.rank == comm.size - 1)
    mat = PETSc.Mat().createAIJ(((rows, 12),) * 2, bsize=DOF).setUp()
    mat.assemble()
    mat.setOption(PETSc.Mat.Option.NEW_NONZERO_ALLOCATION_ERR, False)
    mat.shift(2)
    assert_solves(new_ksp(mat, "-pc_type bjacobi -sub_pc_torch_grid 2,-1 " + ours(name, "sub_")))


@every_pc
@pytest.mark.parametrize("outer", ["bjacobi", "asm"])
def test_a_bad_block_in_one_subdomain_fails_all(comm, name, outer):
    mat, _ = new_matrix(proc_sizes=(1, PETSc.DECIDE))
    ksp = new_ksp(mat, f"-pc_type {outer} -sub_pc_torch_grid 13,-1 " + ours(name, "sub_"))
    mat.setOption(PETSc.Mat.Option.KEEP_NONZERO_PATTERN, True)
    mat.zeroRows([mat.size[0] - 2] if comm.rank == comm.size - 1 else [], diag=0.0)
    x, b = mat.createVecs()
    b.set(1.0)
    ksp.solve(b, x)
    assert ksp.getConvergedReason() == PC_FAILED


def test_line_names_the_option_that_a_subdomain_lacks():
    ksp = new_ksp(new_matrix()[0], "-pc_type asm -pc_asm_overlap 0 " + ours("Line", "sub_"))
    with pytest.raises(PETSc.Error) as caught:
        ksp.setUp()
        ksp.setUpOnBlocks()
    assert "-sub_pc_torch_grid" in str(caught.value.__cause__)


@pytest.mark.two_or_three
@every_pc
def test_it_works_inside_newton_and_time_stepping(name):
    mat, dmda = new_matrix()
    jacobian, u, steady = dmda.createMat(), dmda.createGlobalVec(), dmda.createGlobalVec()
    steady.set(0.5)
    source = mat @ steady + steady * steady

    def residual(ts, t, u, u_dot, f):
        (mat @ u + u * u + u_dot - source).copy(f)

    def update(ts, t, u, u_dot, shift, operator, preconditioner):
        mat.copy(preconditioner, PETSc.Mat.Structure.SAME_NONZERO_PATTERN)
        preconditioner.setDiagonal(2 * u + shift, addv=True)

    PETSc.Options().insertString(ours(name) + "-ts_type beuler -ts_max_steps 4")
    ts = PETSc.TS().create()
    ts.setDM(dmda)
    ts.setTimeStep(1e3)
    ts.setIFunction(residual)
    ts.setIJacobian(update, jacobian)
    ts.setFromOptions()
    ts.solve(u)
    assert ts.getSNES().ksp.pc.getPythonType() == f"petsctorch.{name}"
    np.testing.assert_allclose(u.array, 0.5, rtol=1e-8)
    ts.destroy()


@every_pc
def test_it_describes_itself(name, shared_path):
    ksp = new_ksp(new_matrix()[0], ours(name) + "-pc_torch_precision single")
    assert_solves(ksp)
    viewer = PETSc.Viewer().createASCII(str(shared_path / "view"))
    ksp.view(viewer)
    viewer.destroy()
    MPI.COMM_WORLD.Barrier()
    text = (shared_path / "view").read_text()
    stored = MPI.COMM_WORLD.allreduce(ksp.pc.getPythonContext().nbytes)
    for words in (f"petsctorch.{name}", "precision of the factors: single", f"{stored} bytes"):
        assert text.count(words) == 1


@every_pc
def test_it_goes_with_its_solver(name):
    ksp = new_ksp(new_matrix()[0], ours(name))
    assert_solves(ksp)
    context = weakref.ref(ksp.pc.getPythonContext())
    ksp.destroy()
    gc.collect()
    assert context() is None


@every_pc
def test_bad_settings_are_named(name):
    with pytest.raises(
        ValueError, match="precision must be one of full, single, adaptive, not 'x'"
    ):
        getattr(pt, name)(precision="x")
    with pytest.raises(TypeError, match="no setting 'colour'"):
        getattr(pt, name)(colour=1)
    with pytest.raises(PETSc.Error) as caught:
        new_ksp(new_matrix()[0], ours(name) + "-pc_torch_precision double")
    assert "-pc_torch_precision must be one of" in str(caught.value.__cause__)
