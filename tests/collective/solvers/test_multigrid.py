"""Multigrid's iterations on hard problems, and what holds for any stencil on any ranks."""

import math

import numpy as np
import pytest
from mpi4py import MPI
from petsc4py import PETSc
from support.build import needs_real_petsc
from support.elliptic import (
    applied,
    diffusion,
    iterations,
    matrix_of,
    multigrid,
    step,
    unevenly,
    with_advection,
)
from support.matrices import gathered, scattered, uneven_counts
from support.stencils import box, random_stencil, star

import petsctorch as pt
from petsctorch.codegen.backends import forced
from petsctorch.solvers.pc.multigrid import placement

pytestmark = needs_real_petsc
PC_FAILED = PETSc.KSP.ConvergedReason.DIVERGED_PCSETUP_FAILED


@pytest.fixture(autouse=True)
def small_levels_stay_spread(monkeypatch):
    monkeypatch.setattr(placement, "FEWEST_UNKNOWNS", 40)


def islands(shape, contrast):
    index = np.indices(shape)
    return np.where(((index + 1) // 5 % 2).all(0), contrast, 1.0)


def channels(shape):
    z, y, x = np.indices(shape)
    return np.where((abs((x + 3 * np.sin(y / 5 + z // 3)) % 9 - 4) < 2) & (z % 5 < 3), 1e6, 1.0)


def two_thin_layers(shape):
    terms = diffusion(np.ones(shape))
    for layer, side in ((8, 1), (9, -1)):
        terms[0, 0, side][layer] -= 1e3
        terms[0, 0, 0][layer] += 1e3
    return terms


def rotating(side):
    y, x = np.indices((side, side)) / side - 0.5
    return with_advection(diffusion(np.full((side, side), 1e-2)), (y, -x))


CUBE = 19, 22, 17
noise = np.random.default_rng(0).standard_normal
PROBLEMS = {
    "constant": (lambda: diffusion(np.ones(CUBE)), 9),
    "tiny units": (lambda: diffusion(np.full(CUBE, 1e-15)), 9),
    "units beyond float32": (lambda: diffusion(np.full((31, 37), 1e60)), 7),
    "negative": (lambda: diffusion(-np.ones(CUBE)), 9),
    "log-normal": (lambda: diffusion(np.exp(2 * noise(CUBE))), 16),
    "islands": (lambda: diffusion(islands(CUBE, 1e8)), 14),
    "holes": (lambda: diffusion(islands(CUBE, 1e-8)), 12),
    "channels": (lambda: diffusion(channels(CUBE), weights=(1, 1, 100), held=(0, 1, 0)), 20),
    **{
        f"weights {weights}": (lambda w=weights: diffusion(np.ones(CUBE), weights=w), 9)
        for weights in [(1e4, 1, 1), (1, 1e4, 1), (1, 1, 1e4), (1, 1e4, 1e4), (1e4, 1, 1e4)]
    },
    "thin": (lambda: diffusion(np.ones((2, 29, 31)), held=(1, 1, 0)), 9),
    "two thin layers": (lambda: two_thin_layers(CUBE), 9),
    "one axis": (lambda: diffusion(np.exp(noise(3001))), 2),
    "rotating flow": (lambda: rotating(47), 18),
}


@pytest.mark.two_or_three
@pytest.mark.parametrize("name", PROBLEMS)
def test_it_needs_few_iterations(name):
    make, most = PROBLEMS[name]
    terms = make()
    sizes = next(iter(terms.values())).shape[::-1]
    matrix = matrix_of(terms, unevenly(sizes, len(name) % min(len(sizes), 2)))
    method = {"rotating flow": "gmres", "negative": "gmres"}.get(name, "cg")
    assert iterations(multigrid(matrix.to_aij(), method)) <= most


@pytest.mark.parametrize(("precision", "most"), [("adaptive", 9), ("single", 40)])
def test_stiff_squares_that_float32_cannot_tell_from_floating_are_solved(precision, most):
    y, x = np.indices((65, 65)) // 5
    matrix = matrix_of(diffusion(np.where((x + y) % 2, 1e8, 1.0)), unevenly((65, 65), 1))
    ksp, (found, b) = multigrid(matrix, precision=precision), matrix.createVecs()
    ksp.setNormType(PETSc.KSP.NormType.PRECONDITIONED)
    b.set(1)
    ksp.solve(b, found)
    assert ksp.its <= most and (matrix @ found - b).norm() < 1e-2 * b.norm()


@pytest.mark.parametrize(("spread", "time_step"), [(1e-1, 65), (1e-4, 1e4)])
def test_a_conservative_flow_may_run_into_closed_walls(spread, time_step):
    terms = diffusion(np.full((47, 53), spread), held=False)
    terms[0, 0] += 1 / time_step
    for axis, speed in enumerate((1, 0.5)):
        terms[step(2, axis, -1)] -= speed
        np.moveaxis(terms[0, 0], 1 - axis, 0)[:-1] += speed
    matrix = matrix_of(terms, unevenly((53, 47), 0))
    ksp, (found, b) = multigrid(matrix, "gmres"), matrix.createVecs()
    ksp.setNormType(PETSc.KSP.NormType.PRECONDITIONED)
    b.set(1)
    ksp.solve(b, found)
    assert ksp.its <= 14
    assert found.sum() == pytest.approx(time_step * b.sum(), rel=1e-6)


def test_a_cycle_that_blows_up_is_a_failure(comm, capfd):
    terms = {at: np.full((47, 53), 0.05 if at == (0, 0) else -1.0) for at in star(2)}
    matrix = matrix_of(terms, unevenly((53, 47), 1))
    ksp, (x, b) = multigrid(matrix, "gmres", smoother="lines"), matrix.createVecs()
    b.set(1)
    ksp.solve(b, x)
    assert ksp.reason == PC_FAILED and "multiplies the error" in comm.bcast(capfd.readouterr().err)


@pytest.mark.parametrize("method", ["gmres", "preonly"])
def test_a_trial_that_one_method_spared_is_made_for_the_next(method):
    terms = {at: np.full((47, 53), 3.999 if at == (0, 0) else -1.0) for at in star(2)}
    matrix = matrix_of(terms, unevenly((53, 47), 1)).to_aij()
    ksp, (x, b) = multigrid(matrix, "fgmres", smoother="lines"), matrix.createVecs()
    iterations(ksp)
    ksp.setType(method)
    if method == "gmres":
        ksp.setPCSide(PETSc.PC.Side.LEFT)
        ksp.setNormType(PETSc.KSP.NormType.PRECONDITIONED)
    matrix.shift(0.05 - 3.999)
    b.set(1)
    ksp.solve(b, x)
    assert ksp.reason == PC_FAILED


def test_iterations_do_not_grow_with_the_grid():
    counts = [
        iterations(multigrid(matrix_of(diffusion(np.ones((n, n))), pt.Grid((n, n)))))
        for n in (16, 301)
    ]
    assert counts[1] <= counts[0] + 1


@pytest.mark.two_or_three
@pytest.mark.parametrize("periodic", [False, True, (False, True)])
@pytest.mark.parametrize("is_told", [True, False])
@pytest.mark.parametrize(("smoother", "most"), [("lines", 11), ("points", 14)])
def test_it_solves_singular_problems(periodic, is_told, smoother, most):
    terms = diffusion(np.exp(noise((31, 26))), periodic=periodic, held=False)
    matrix = matrix_of(terms, unevenly((26, 31), 1, periodic)).to_aij()
    if is_told:
        matrix.setNullSpace(PETSc.NullSpace().create(constant=True))
    assert iterations(multigrid(matrix, smoother=smoother)) <= most


def test_a_singular_line_needs_its_null_space(comm, capfd):
    matrix = matrix_of(diffusion(np.ones(20), held=False), pt.Grid((20,))).to_aij()
    ksp, (x, b) = multigrid(matrix), matrix.createVecs()
    b.set(1)
    ksp.solve(b, x)
    assert ksp.reason == PC_FAILED and "setNullSpace" in comm.bcast(capfd.readouterr().err)
    matrix.setNullSpace(PETSc.NullSpace().create(constant=True))
    assert iterations(multigrid(matrix)) <= 2


@pytest.mark.parametrize("scale", [1e-12, 1e4])
@pytest.mark.parametrize("side", [33, 36])
def test_boundary_rows_and_masked_cells_may_have_any_scale(scale, side):
    """Vertices: identity rows at the sides and in a disc, u₀ = u₁ below and above."""
    terms = {offset: np.full((side, side), -scale) for offset in star(2)}
    terms[0, 0] *= -4
    y, x = np.indices((side, side))
    is_fixed = (x % (side - 1) == 0) | (np.hypot(x - 12, y - 17) < 5)
    for offset, values in terms.items():
        values[[0, -1]] = [[offset == (0, 0)]] * 2
        values[0 if offset == (0, 1) else -1] -= offset in [(0, 1), (0, -1)]
        values[is_fixed] = offset == (0, 0)
    grid = unevenly((side, side), 1)
    matrix, expected = matrix_of(terms, grid), np.random.default_rng(0).random(side**2)
    ksp, x = multigrid(matrix, "gmres"), matrix.createVecRight()
    ksp.setNormType(PETSc.KSP.NormType.PRECONDITIONED)
    ksp.solve(matrix @ scattered(expected, matrix), x)
    assert ksp.its <= 10
    np.testing.assert_allclose(gathered(x), expected, atol=1e-6)


@pytest.mark.two_or_three
@pytest.mark.parametrize("rate", [1.0, 1e7])
def test_reactions_of_any_speed_keep_their_equilibrium(rate):
    shape, exchange = (23, 26), np.array([[1.0, -3.0], [-1.0, 3.0]])
    species = [diffusion(np.exp(noise(shape)) * d, held=False) for d in (1, 50)]
    terms = {offset: np.stack([s[offset] for s in species], -1) for offset in species[0]}
    terms[0, 0] = (terms[0, 0][..., None] + 1e-3) * np.eye(2) + rate * exchange
    aij = matrix_of(terms, unevenly(shape[::-1], 0), 2).to_aij()
    ksp = multigrid(aij, "gmres")
    ksp.setNormType(PETSc.KSP.NormType.PRECONDITIONED)
    x, expected = aij.createVecRight(), np.random.default_rng(0).random(aij.size[0])
    ksp.solve(aij @ scattered(expected, aij), x)
    assert ksp.its <= 14
    np.testing.assert_allclose(gathered(x), expected, atol=1e-4)


def test_a_fourth_order_laplacian_on_rings_of_prime_length():
    terms = {(0, 0): 60.01} | {
        step(2, axis, side * length): value
        for axis in (0, 1)
        for side in (-1, 1)
        for length, value in ((1, -16.0), (2, 1.0))
    }
    matrix = matrix_of(terms, unevenly((37, 29), 1, periodic=True))
    assert iterations(multigrid(matrix.to_aij())) <= 9


def random_problem(seed, ranks):
    random = np.random.default_rng(seed)
    dim, dof = int(random.integers(1, 4)), int(random.integers(1, 3))
    sizes = tuple(map(int, random.integers(1, 12 - 2 * dim, dim, endpoint=True)))
    axis = int(random.integers(dim))
    sizes = (*sizes[:axis], sizes[axis] + 2 + max(ranks - 3, 0), *sizes[axis + 1 :])
    offsets = [star(dim), box(dim), box(dim, 2 if dim < 3 else 1)][random.integers(3)]
    periodic = tuple(map(bool, random.integers(2, size=dim)))
    settings = {"axis": "xyz"[random.integers(dim)], "sweeps": int(random.integers(1, 3))}
    return sizes, axis, periodic, dof, random_stencil(random, offsets, sizes, dof), settings


@pytest.mark.on_ranks(3)
@pytest.mark.parametrize("seed", range(7))
def test_any_stencil_gives_the_serial_cycle_and_its_transpose(comm, seed):
    sizes, axis, periodic, dof, terms, settings = random_problem(seed, comm.size)
    x, y = np.random.default_rng(seed).standard_normal((2, math.prod(sizes) * dof))
    results = []
    with forced("torch"):  # Each pattern would compile kernels of its own.
        for ranks in {comm.size: comm, 1: MPI.COMM_SELF}.values():
            grid = unevenly(sizes, axis, periodic, ranks)
            matrix = matrix_of(terms, grid, dof)
            ksp = multigrid(matrix.to_aij() if seed % 2 else matrix, "gmres", **settings)
            results.append(applied(ksp.pc, grid, x))
            assert x @ applied(ksp.pc, grid, y, True) == pytest.approx(y @ results[-1], rel=1e-10)
        assert iterations(ksp) <= 12
    np.testing.assert_allclose(results[0], results[-1], rtol=1e-5, atol=1e-7)


@pytest.mark.two_or_three
@pytest.mark.parametrize(("sizes", "periodic"), [((5, 14), False), ((6, 11), True)])
@pytest.mark.parametrize("cycle", ["v", "w"])
def test_the_cycle_is_symmetric_and_never_overshoots(monkeypatch, sizes, periodic, cycle):
    """With exact coarse matrices Pᵀ A P, the eigenvalues of the cycle times A are at most 1."""
    monkeypatch.setattr("petsctorch.solvers.pc.multigrid.cycle._FEWEST_UNKNOWNS", 0)
    terms = diffusion(np.exp(noise(sizes[::-1])), periodic=periodic)
    terms[0, 0] += 1e-3
    grid = unevenly(sizes, 1, periodic)
    matrix, identity = matrix_of(terms, grid), np.eye(math.prod(sizes))
    pc = multigrid(matrix, cycle=cycle, smoother="lines").pc
    dense = np.stack([gathered(matrix @ scattered(column, matrix)) for column in identity])
    inverse = np.stack([applied(pc, grid, column) for column in identity])
    np.testing.assert_allclose(inverse, inverse.T, rtol=0, atol=1e-13 * inverse.max())
    eigenvalues = np.linalg.eigvals(inverse @ dense).real
    assert eigenvalues.min() > 0.6 and eigenvalues.max() == pytest.approx(1, abs=1e-4)


def test_a_transposed_cycle_leaves_nothing_behind_where_links_go_one_way():
    grid, x = unevenly((9, 14), 1), noise(9 * 14)
    with forced("torch"):
        pc = multigrid(matrix_of({(0, 0): 3.0, (0, -1): -1.0, (1, -1): -1.0}, grid), axis="x").pc
        before = applied(pc, grid, x)
        assert x @ applied(pc, grid, x, transpose=True) == pytest.approx(x @ before)
        np.testing.assert_array_equal(applied(pc, grid, x), before)


def test_all_formats_and_back_ends_give_one_cycle(comm):
    random, sizes = np.random.default_rng(0), (13, 9)
    grid = unevenly(sizes, 0)
    stencil = matrix_of(random_stencil(random, star(2), sizes, 2, kinds=(2,)), grid, 2)
    x = random.standard_normal(stencil.size[0])
    expected = applied(multigrid(stencil, precision="full").pc, grid, x)
    for backend, kind in [("cpu", "aij"), ("cpu", "baij"), ("torch", "baij")]:
        with forced(backend):
            found = applied(multigrid(stencil.convert(kind), precision="full").pc, grid, x)
        np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_rows_in_natural_order_need_only_the_sizes(comm):
    whole = pt.Grid((23, 19), periodic=(True, False), comm=MPI.COMM_SELF)
    terms = diffusion(np.ones(whole.shape), periodic=whole.periodic)
    starts, columns, values = matrix_of(terms, whole).to_aij().getValuesCSR()
    first, last = np.cumsum([0, *uneven_counts(23 * 19, comm.size)])[comm.rank :][:2]
    own = slice(starts[first], starts[last])
    rows = starts[first : last + 1] - starts[first], columns[own], values[own]
    matrix = PETSc.Mat().createAIJ(((last - first, None),) * 2, csr=rows)
    assert iterations(multigrid(matrix, grid="23,-1", periodic="x")) <= 7
    for settings, words in [
        ({}, "Multigrid finds no grid"),
        ({"grid": "23,19"}, "at most 3 points"),
    ]:
        with pytest.raises(PETSc.Error) as caught:
            multigrid(matrix, **settings).setUp()
        assert words in str(caught.value.__cause__)


@pytest.mark.two_or_three
def test_new_values_keep_the_levels_until_they_need_others():
    grid, x = unevenly(CUBE[::-1], 2), noise(math.prod(CUBE))
    matrix = matrix_of(diffusion(np.ones(CUBE)), grid)
    pc, tops = multigrid(matrix).pc, []
    changes = [
        diffusion(np.full(CUBE, k), weights=w) for k, w in [(1, 1), (2, 1), (3, 1), (1, (1, 99, 9))]
    ]
    for terms in [*changes, with_advection(changes[0], (1, 0, 2))]:
        for offset, values in matrix.coefficients.items():
            values.numpy()[...] = terms[offset][grid.slices]
        matrix.assemble()
        np.testing.assert_allclose(applied(pc, grid, x), applied(multigrid(matrix).pc, grid, x))
        tops.append(pc.getPythonContext()._hierarchy.levels[0])
    assert tops[0] is tops[1] is tops[2] is not tops[3]


def test_the_view_lists_levels_that_gather(comm, shared_path, monkeypatch):
    monkeypatch.setattr(placement, "FEWEST_UNKNOWNS", 400)
    terms = diffusion(np.ones((64, 40)), weights=(9, 1))
    ksp = multigrid(matrix_of(terms, unevenly((40, 64), 1)))
    ksp.setUp()
    viewer = PETSc.Viewer().createASCII(str(shared_path / "view"))
    ksp.view(viewer)
    viewer.destroy()
    comm.Barrier()
    text = (shared_path / "view").read_text()
    assert f"level 1: 40 x 32 points, 9-point stencil, on {comm.size} rank(s)" in text
    assert "level 6: 40 x 1 points, 3-point stencil, on 1 rank(s)" in text
