import numpy as np
import pytest
from petsc4py import PETSc
from support.matrices import gathered, scattered

import petsctorch as pt


def diffusion(grid, dof=2):
    """Return a matrix with constant, per-point and rank-by-rank coefficients."""
    random = np.random.default_rng(grid.comm.rank)
    constant = (1,) * grid.dim
    coefficients = {(0,) * grid.dim: random.random((*grid.shape, dof, dof)) + 7 * np.eye(dof)}
    for axis in np.eye(grid.dim, dtype=int):
        coefficients[tuple(axis)] = -1 - random.random((*constant, dof)) / 2
        coefficients[tuple(-axis)] = -random.random(grid.shape) if axis[0] else -1.0
    return pt.StencilMatrix(grid, coefficients, dof=dof)


def with_overlap(mat, width):
    pc = PETSc.PC().createPython(pt.BlockILU(overlap=width))
    pc.setOperators(mat)
    return pc


def applied(pc, seed, transpose=False):
    mat = pc.getOperators()[1]
    x, y = scattered(np.random.default_rng(seed).random(mat.size[0]), mat), mat.createVecLeft()
    (pc.applyTranspose if transpose else pc.apply)(x, y)
    return gathered(x), gathered(y)


@pytest.mark.parametrize(("sizes", "width"), [((13,), 2), ((5, 14), 3), ((128, 110), 4)])
def test_slabs_equal_petscs_restricted_schwarz(sizes, width):
    mat = diffusion(pt.Grid(sizes, proc_sizes=[1] * (len(sizes) - 1) + [None]))
    schwarz = PETSc.PC().create()
    schwarz.setType("asm")
    schwarz.setASMOverlap(width)
    schwarz.setOperators(mat.convert("baij"))
    for transpose in (False, True):
        ours, theirs = (applied(pc, 0, transpose)[1] for pc in (with_overlap(mat, width), schwarz))
        np.testing.assert_allclose(ours, theirs, rtol=1e-11)


@pytest.mark.parametrize("sizes", [(14, 9), (7, 8, 6)])
def test_periodic_boxes_have_an_adjoint_and_a_smaller_residual(comm, sizes):
    mat = diffusion(pt.Grid(sizes, periodic=True))
    pc = with_overlap(mat, 50)
    (x, of_x), (y, of_y) = applied(pc, 0), applied(pc, 1, transpose=True)
    assert y @ of_x == pytest.approx(x @ of_y, rel=1e-12)

    plain = PETSc.PC().createPython(pt.BlockILU())
    plain.setOperators(mat)
    left, without = (
        (mat @ scattered(z, mat) - scattered(x, mat)).norm() for z in (of_x, applied(plain, 0)[1])
    )
    assert left < without if comm.size > 1 else left == without


def test_a_bad_block_in_the_overlap_is_named_by_its_own_row(comm, capfd):
    mat = diffusion(pt.Grid(12))
    if comm.rank == comm.size - 1:
        mat.coefficients[(0,)][0] = np.nan
    mat.assemble()
    pc = with_overlap(mat, 2)
    pc.setUp()
    assert pc.getFailedReason()
    assert f"block {12 - 12 // comm.size} " in comm.bcast(capfd.readouterr().err)


def test_an_assembled_matrix_is_sent_to_asm():
    with pytest.raises(PETSc.Error) as caught:
        with_overlap(diffusion(pt.Grid(12)).to_aij(), 2).setUp()
    assert "-pc_type asm" in str(caught.value.__cause__)
