import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from petsc4py import PETSc
from support.grids import grid_arguments
from support.matrices import distributed, gathered, scattered
from support.stencils import (
    box,
    dense_on_grid,
    dense_stencil,
    natural_rows,
    owned_stencil,
    random_stencil,
    random_values,
    star,
)

import petsctorch as pt

RANKS = PETSc.COMM_WORLD.size
SCALAR = PETSc.ScalarType


def line_part(dense, order, sizes, periodic, axis):
    """Keep the entries that join a point to itself or to the next along `axis`."""
    dof = len(dense) // np.prod(sizes)
    places = np.array(np.unravel_index(order // dof, sizes, order="F"))
    gaps = np.abs(places[:, :, None] - places[:, None, :])
    near = (gaps[axis] <= 1) | (periodic[axis] & (gaps[axis] == sizes[axis] - 1))
    return dense * (near & (np.delete(gaps, axis, 0) == 0).all(0))


def line_pc(mat, **settings):
    pc = PETSc.PC().createPython(pt.Line(**settings))
    pc.setOperators(mat)
    pc.setUp()
    return pc


def assert_applies(pc, inverse, tolerance=1e-12):
    mat = pc.getOperators()[1]
    values = random_values(np.random.default_rng(1), len(inverse), SCALAR)
    x, y = scattered(values, mat), mat.createVecRight()
    for apply, matrix in ((pc.apply, inverse), (pc.applyTranspose, inverse.T)):
        y.set(np.nan)
        apply(x, y)
        expected = matrix @ values
        np.testing.assert_allclose(gathered(y), expected, atol=tolerance * np.abs(expected).max())


def diffusion(grid, weights, dof=2, shift=1.0):
    """Return a shifted anisotropic Laplacian with a symmetric coupling of the species."""
    centre = (shift + 2 * sum(weights)) * np.eye(dof) + 0.25
    stencil = {offset: -np.abs(offset) @ weights for offset in star(grid.dim)}
    stencil[(0,) * grid.dim] = centre[(None,) * grid.dim]
    return pt.StencilMatrix(grid, stencil, dof=dof)


def on_dmda(mat, grid):
    """Return the matrix as a user of a DMDA has it, and the DMDA."""
    da = PETSc.DMDA().create(
        sizes=grid.sizes,
        dof=mat.getBlockSize(),
        boundary_type=["periodic" if on else "none" for on in grid.periodic],
        proc_sizes=grid.proc_sizes,
        ownership_ranges=grid.ownership_ranges,
        stencil_width=1,
    )
    copy = da.createMat()
    copy.setValuesCSR(*mat.to_aij().getValuesCSR())
    copy.assemble()
    return copy, da


def solve(mat, options, da=None):
    database = PETSc.Options()
    database.insertString(f"-ksp_rtol 1e-9 -ksp_error_if_not_converged {options}")
    ksp = PETSc.KSP().create(mat.comm)
    if da:
        ksp.setDM(da)
        what = [PETSc.KSP.DMActive.ALL] if PETSc.Sys.getVersion() >= (3, 25) else []
        ksp.setDMActive(*what, False)
    ksp.setOperators(mat)
    ksp.setFromOptions()
    x, b = mat.createVecs()
    b.set(1)
    ksp.solve(b, x)
    assert (mat @ x - b).norm() < 1e-6 * b.norm()
    return ksp


def line_options(prefix=""):
    return f"-{prefix}pc_type python -{prefix}pc_python_type petsctorch.Line"


def view_of(pc, path):
    viewer = PETSc.Viewer().createASCII(str(path / "view.txt"))
    pc.view(viewer)
    viewer.destroy()
    PETSc.COMM_WORLD.barrier()
    return (path / "view.txt").read_text()


@pytest.mark.parametrize("kind", ["stencil", "aij", "baij"])
@given(arguments=grid_arguments(RANKS), dof=st.integers(1, 3), seed=st.integers(0, 999))
def test_it_inverts_the_lines_of_any_matrix_on_any_split(kind, arguments, dof, seed):
    grid = pt.Grid(**arguments)
    random = np.random.default_rng(seed)
    offsets = box(grid.dim) + [tuple(2 * np.array(o)) for o in star(grid.dim) if any(o)]
    kinds = (0, 1, 2)[: 2 + seed % 2]
    whole = random_stencil(random, offsets, grid.sizes, dof, SCALAR, kinds)
    mat = pt.StencilMatrix(grid, owned_stencil(whole, grid), dof=dof)
    mat = mat if kind == "stencil" else mat.convert(kind)
    dense, order = dense_on_grid(whole, grid, dof), natural_rows(grid, dof)
    for axis in range(grid.dim):
        lines = line_part(dense, order, grid.sizes, grid.periodic, axis)
        assert_applies(line_pc(mat, axis="xyz"[axis]), np.linalg.inv(lines))


@pytest.mark.parametrize("kind", ["aij", "baij"])
@pytest.mark.parametrize("empty_rank", [False, True])
@pytest.mark.parametrize("sizes", [(3, 4, 5), (5, 2), (7,)])
def test_a_grid_from_options_suits_any_split_of_the_rows(kind, empty_rank, sizes):
    dim, periodic = len(sizes), [True, False, True][: len(sizes)]
    whole = random_stencil(np.random.default_rng(0), star(dim), sizes, 2, SCALAR)
    dense = dense_stencil(whole, sizes, periodic, 2)
    mat = distributed(dense, 2, kind, empty_rank=empty_rank)
    for axis in range(dim):
        pc = line_pc(mat, axis="xyz"[axis], grid=(*sizes[:-1], -1), periodic="xz"[: 1 + dim // 3])
        lines = line_part(dense, np.arange(len(dense)), sizes, periodic, axis)
        assert_applies(pc, np.linalg.inv(lines))


@pytest.mark.parametrize(("axis", "sequence"), [("alternate", [0, 1]), ("y,x,y", [1, 0, 1])])
def test_each_axis_corrects_the_residual_of_the_last(axis, sequence):
    grid = pt.Grid((5, 6), periodic=(False, True))
    whole = random_stencil(np.random.default_rng(0), star(2), grid.sizes, 2, SCALAR)
    dense, order = dense_on_grid(whole, grid, 2), natural_rows(grid, 2)
    inverse = np.zeros_like(dense)
    for at in sequence:
        lines = line_part(dense, order, grid.sizes, grid.periodic, at)
        inverse += np.linalg.solve(lines, np.eye(len(dense)) - dense @ inverse)
    mat = pt.StencilMatrix(grid, owned_stencil(whole, grid), dof=2)
    assert_applies(line_pc(mat, axis=axis), inverse)


@pytest.mark.parametrize("axis", ["y", "alternate"])
def test_several_right_hand_sides(axis):
    mat = diffusion(pt.Grid((4, 7), periodic=True), [1, 5])
    pc = line_pc(mat, axis=axis)
    many = PETSc.Mat().createDense((mat.getSizes()[0], (None, 3)))
    many.setRandom()
    results, one = many.duplicate(), mat.createVecRight()
    pc.matApply(many, results)
    for column in range(3):
        pc.apply(many.getColumnVector(column), one)
        assert (results.getColumnVector(column) - one).norm() < 1e-13


@pytest.mark.two_or_three
@pytest.mark.parametrize("assembled", [False, True])
@pytest.mark.parametrize(
    ("weights", "axis"), [([9, 1, 1], "x"), ([1, 9, 1], "y"), ([1, 1, 2], "z"), ([1, 1, 1], "x")]
)
def test_it_finds_the_strongest_axis(shared_path, assembled, weights, axis):
    grid = pt.Grid((16, 16, 6))
    mat = diffusion(grid, weights)
    pc = line_pc(on_dmda(mat, grid)[0] if assembled else mat)
    assert f"lines along: {axis} (the most strongly coupled)" in view_of(pc, shared_path)


@pytest.mark.parametrize("periodic", [False, True])
def test_iterations_do_not_grow_with_ranks(periodic):
    counts = []
    for comm, ranks in ((PETSc.COMM_SELF, 1), (PETSc.COMM_WORLD, RANKS)):
        grid = pt.Grid((6, 5, 20), periodic=periodic, comm=comm, proc_sizes=(1, 1, ranks))
        counts.append(solve(diffusion(grid, [1, 1, 1000]), f"-ksp_type cg {line_options()}").its)
    assert counts[0] == counts[1] < 12


@pytest.mark.parametrize("precision", ["single", "adaptive"])
def test_narrow_factors_are_smaller_and_close(precision):
    grid = pt.Grid((8, 120), proc_sizes=(1, RANKS))
    mat = diffusion(grid, [0.1, 0.5], dof=3)
    full, narrow = line_pc(mat), line_pc(mat, precision=precision)
    x, y, z = (mat.createVecRight() for _ in range(3))
    x.setRandom()
    full.apply(x, y)
    narrow.apply(x, z)
    assert 0 < (y - z).norm() < 1e-3 * y.norm()
    assert narrow.getPythonContext().nbytes < 0.8 * full.getPythonContext().nbytes


def test_it_follows_a_changed_matrix_and_a_changed_axis():
    grid = pt.Grid((6, 7))
    mat = diffusion(grid, [1e4, 0])
    ksp = solve(mat, f"-ksp_type preonly {line_options()}")
    other = diffusion(grid, [0, 1e4], shift=3.0)
    other.copy(mat)
    x, b = mat.createVecs()
    b.setRandom()
    ksp.solve(b, x)
    assert (other @ x - b).norm() < 1e-10 * b.norm()


@pytest.mark.parametrize("bad", [0.0, np.nan])
def test_a_bad_block_on_one_rank_fails_the_solve_on_all_until_mended(comm, capfd, bad):
    grid = pt.Grid((4, 6), proc_sizes=(1, RANKS))
    mat = pt.StencilMatrix(grid, {(0, 0): np.ones(grid.shape), (0, 1): 0.5})
    ksp = PETSc.KSP().create()
    ksp.setOperators(mat)
    ksp.setPC(line_pc(mat))
    x, b = mat.createVecs()
    b.set(1)
    for value, converges in ((bad, False), (1, True)):
        if comm.rank == RANKS - 1:
            mat.coefficients[0, 0][-1, 2] = value
        mat.assemble()
        ksp.solve(b, x)
        assert (
            ksp.reason > 0
            if converges
            else ksp.reason == ksp.ConvergedReason.DIVERGED_PCSETUP_FAILED
        )
    message = "line along y fails at (x, y) = (2, 5), block 22"
    assert (message in capfd.readouterr().err) == (comm.rank == 0)


def test_a_singular_periodic_line_is_reported(comm, capfd):
    pc = line_pc(pt.StencilMatrix(pt.Grid((6,), periodic=True), {0: 1, 1: -1}))
    assert pc.getFailedReason() == PETSc.PC.FailedReason.FACTOR_NUMERIC_ZEROPIVOT
    assert ("singular as a whole" in capfd.readouterr().err) == (comm.rank == 0)


def test_as_a_multigrid_smoother_it_beats_point_smoothing():
    grid = pt.Grid((33, 33))
    mat, da = on_dmda(diffusion(grid, [1, 1000], dof=1, shift=0.0), grid)
    multigrid = "-pc_type mg -pc_mg_levels 3 -pc_mg_galerkin -ksp_type cg"
    points = solve(mat, f"{multigrid} -mg_levels_pc_type jacobi", da).its
    assert 2 * solve(mat, f"{multigrid} {line_options('mg_levels_')}", da).its < points


@pytest.mark.parametrize("assembled", [False, True])
def test_under_fieldsplit_each_field_keeps_the_grid(assembled):
    grid = pt.Grid((7, 9))
    mat = diffusion(grid, [0, 1000])
    mat, da = on_dmda(mat, grid) if assembled else (mat, None)
    fields = " ".join(line_options(f"fieldsplit_{field}_") for field in (0, 1))
    ksp = solve(mat, f"-pc_type fieldsplit {fields}", da)
    for split in ksp.getPC().getFieldSplitSubKSP():
        part = split.getOperators()[0]
        x, b = part.createVecs()
        b.setRandom()
        split.solve(b, x)
        assert (part @ x - b).norm() < 1e-10 * b.norm()


@pytest.mark.parametrize("outer", ["bjacobi", "asm", "bjacobi on the stencil"])
def test_in_subdomains(outer):
    grid = pt.Grid((7, 9), proc_sizes=(1, RANKS))
    mat, options = diffusion(grid, [1000, 0]), f"{line_options('sub_')} -pc_type {outer.split()[0]}"
    if "stencil" not in outer:
        mat, options = on_dmda(mat, grid)[0], f"{options} -sub_pc_torch_grid 7,-1"
    assert solve(mat, options).its == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Give -inner_pc_torch_grid NX,NY,NZ"),
        ({"grid": "3,5"}, "makes 15 rows, but the matrix has 12"),
        ({"grid": "3,2", "block_size": 2, "axis": "z"}, "-inner_pc_torch_axis names z"),
        ({"grid": "12", "periodic": "y"}, "-inner_pc_torch_periodic names an axis"),
    ],
)
def test_a_missing_or_wrong_grid_names_the_option(settings, message):
    pc = PETSc.PC().createPython(pt.Line(**settings))
    pc.setOptionsPrefix("inner_")
    pc.setOperators(distributed(np.eye(12)))
    with pytest.raises(ValueError, match=message):
        pc.getPythonContext().setUp(pc)


@pytest.mark.parametrize(
    "settings", [{"axis": "w"}, {"axis": 2}, {"grid": "0,4"}, {"grid": "-1,4"}, {"grid": "4x4"}]
)
def test_unreadable_settings(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        pt.Line(**settings)
