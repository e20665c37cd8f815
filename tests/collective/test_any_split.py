"""The whole product on PETSc's own split. The plain tier runs this on 12 ranks too."""

import numpy as np
import pytest
import scipy.linalg
from mpi4py import MPI
from petsc4py import PETSc
from support.block_pcs import applied, set_up
from support.build import needs_real_petsc
from support.claw import BC, assert_same_run, problem
from support.elliptic import diffusion, matrix_of, multigrid
from support.grids import numbered
from support.matrices import gathered, scattered
from support.stencils import box, dense_on_grid, owned_stencil, random_stencil, random_values

import petsctorch as pt
from petsctorch.memory.probes import live_heap
from petsctorch.models.cases import thin_layer

SIZES, PERIODIC, DOF = (7, 5, 9), (True, False, True), 2
RANDOM = np.random.default_rng(0)
STENCIL = random_stencil(RANDOM, box(3), SIZES, DOF, PETSc.ScalarType)
X = random_values(RANDOM, np.prod(SIZES) * DOF, PETSc.ScalarType)


def matrix(offsets=STENCIL):
    """Return a stencil matrix with some of the offsets, and its dense twin."""
    grid, stencil = pt.Grid(SIZES, periodic=PERIODIC), {at: STENCIL[at] for at in offsets}
    mat = pt.StencilMatrix(grid, owned_stencil(stencil, grid), dof=DOF)
    return mat, dense_on_grid(stencil, grid, DOF)


def test_ghosts_arrive_from_every_side():
    grid = pt.Grid(SIZES, periodic=True)
    field = grid.field(DOF, 2)
    field.array = numbered(grid, DOF)
    field.exchange()
    whole = numbered(pt.Grid(SIZES, comm=MPI.COMM_SELF), DOF)
    window = tuple(slice(side.start, side.stop + 4) for side in grid.slices)
    wrapped = np.pad(whole, [(2, 2)] * 3 + [(0, 0)], mode="wrap")
    np.testing.assert_array_equal(field.ghosted, wrapped[window])


def test_a_stencil_multiplies():
    mat, dense = matrix()
    x, y = scattered(X, mat), mat.createVecLeft()
    for multiply, twin in [(mat.mult, dense), (mat.multTranspose, dense.T)]:
        multiply(x, y)
        np.testing.assert_allclose(gathered(y), twin @ X, atol=1e-10)


@pytest.mark.parametrize("axis", range(3))
def test_lines_across_ranks_are_solved_exactly(axis):
    mat, dense = matrix([at for at in STENCIL if not np.delete(at, axis).any()])
    for form in (mat, mat.to_aij()):
        pc = set_up(form, name="Line", axis="xyz"[axis])
        np.testing.assert_allclose(applied(pc, dense @ X), X, atol=1e-10)


@pytest.mark.parametrize(("ours", "stock"), [("BlockJacobi", "pbjacobi"), ("BlockILU", "bjacobi")])
def test_block_preconditioners_equal_petscs(ours, stock):
    mat, _ = matrix()
    expected = applied(set_up(mat.convert("baij"), stock), X)
    np.testing.assert_allclose(applied(set_up(mat, name=ours), X), expected, atol=1e-12)


@needs_real_petsc
@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 1, 99)])
def test_multigrid_takes_the_iterations_of_one_rank(monkeypatch, weights):
    monkeypatch.setattr("petsctorch.solvers.pc.multigrid.placement.FEWEST_UNKNOWNS", 100)
    terms = diffusion(np.exp(np.random.default_rng(0).normal(size=(21, 18, 23))), weights=weights)
    residuals = []
    for comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
        ksp = multigrid(matrix_of(terms, pt.Grid((23, 18, 21), comm=comm)).to_aij())
        x, b = ksp.getOperators()[0].createVecs()
        b.set(1)
        ksp.solve(b, x)
        residuals.append(ksp.norm)
        assert ksp.is_converged and ksp.its < 14
    assert residuals[0] == pytest.approx(residuals[1], rel=1e-3)


def test_overlapping_boxes_solve():
    mat, dense = matrix()
    ksp = PETSc.KSP().create()
    ksp.setPC(set_up(mat, name="BlockILU", overlap=1))
    ksp.setTolerances(rtol=1e-12, max_it=10)
    x = mat.createVecRight()
    ksp.solve(scattered(X, mat), x)
    np.testing.assert_allclose(gathered(x), scipy.linalg.solve(dense, X), atol=1e-12)


@needs_real_petsc
def test_a_simulation_and_its_checkpoint_equal_those_of_one_rank(shared_path):
    def simulated(comm):
        model = pt.ReactionDiffusion(
            pt.Grid(SIZES, periodic=(True, True, False), comm=comm),
            thin_layer.reaction,
            species=thin_layer.SPECIES,
            diffusion={"x": 2.0, "y": 2.0, "z": thin_layer.vertical_mixing},
            initial=thin_layer.BACKGROUND,
            lengths=thin_layer.LENGTHS,
            boundaries={"z-": pt.Neumann(lambda x, t: thin_layer.city(x))},
            options="-ts_type beuler -pc_python_type petsctorch.Line -snes_rtol 1e-12",
            compile=False,
        )
        model.solve(2e-4, dt=1e-4)
        return model

    simulated(MPI.COMM_WORLD).save(shared_path / "state.h5")
    alone = simulated(MPI.COMM_SELF)
    expected = alone.state.array.copy()
    alone.state.array = 0
    alone.restore(shared_path / "state.h5")
    np.testing.assert_allclose(alone.state.array, expected, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("kind", ["ClawSolver", "SharpClawSolver"])
def test_pyclaw_equals_serial_pyclaw(kind):
    assert_same_run(lambda pyclaw: problem(pyclaw, 3, kind, bc=BC.periodic))


@pytest.mark.skipif(MPI.COMM_WORLD.size < 8, reason="needs a grid that can grow by many boxes")
def test_a_rank_holds_no_more_when_the_grid_grows(comm):
    side = 20

    def held(ranks):
        """Return what rank 0 holds for a ring of `ranks` equal boxes."""
        part = comm.Split(comm.rank < ranks)
        grid = pt.Grid((side, side, side * part.size), periodic=True, comm=part)
        before = live_heap()
        field = grid.field(DOF, 2)
        field.exchange()
        mat = pt.StencilMatrix(grid, {at: 9 if at == (0, 0, 0) else 1 for at in box(3)}, dof=DOF)
        pcs = [pt.Line(axis="z"), pt.BlockJacobi(), pt.BlockILU(overlap=1)]
        pcs = [PETSc.PC().createPython(context, comm=part) for context in pcs]
        for pc in pcs:
            pc.setOperators(mat)
            pc.apply(*mat.createVecs())
        PETSc.garbage_cleanup(mat.comm)
        return live_heap() - before

    held(comm.size)  # Compiles, and connects the ranks.
    # The smallest array over the whole grid would take a byte for each added point.
    assert comm.bcast(held(comm.size) - held(4)) < (comm.size - 4) * side**3
