import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.stencils import as_blocks, dense_stencil, random_stencil, random_values

from petsctorch.codegen.backends import forced
from petsctorch.kernels import BlockTridiagonal, SingularBlockError

BACKENDS = ["cpu", "torch"]


def offsets_along(axis, dim):
    return [tuple(shift * (dim - 1 - a == axis) for a in range(dim)) for shift in (-1, 0, 1)]


def random_lines(shape, axis, n, seed=0, dtype=np.float64, kinds=(0, 1, 2)):
    offsets = offsets_along(axis, len(shape))
    stencil = random_stencil(np.random.default_rng(seed), offsets, shape[::-1], n, dtype, kinds)
    stencil[offsets[1]] = as_blocks(stencil[offsets[1]], shape, n).astype(dtype)
    return [torch.from_numpy(stencil[offset]) for offset in offsets]


def dense_lines(values, axis, periodic):
    *shape, n, _ = values[1].shape
    stencil = dict(zip(offsets_along(axis, len(shape)), map(np.asarray, values), strict=True))
    return dense_stencil(stencil, shape[::-1], [periodic] * len(shape), n)


def diffusion_lines(weights, length, n=2):
    """One line of I + reaction + weight × second difference for each weight."""
    weights = torch.tensor(weights, dtype=torch.float64)[:, None]
    reaction = torch.rand(len(weights), length, n, n, generator=torch.manual_seed(0)).double() / n
    return -weights, (1 + 2 * weights[..., None, None]) * torch.eye(n) + reaction, -weights


def assert_acts_as(operator, dense, tolerance=1e-11, columns=()):
    x = random_values(np.random.default_rng(1), (len(dense), *columns), dense.dtype)
    for transpose, matrix in ((False, dense), (True, dense.T)):
        given_x = torch.from_numpy(x).to(operator.dtype)
        product = operator.multiply(given_x, transpose=transpose)
        np.testing.assert_allclose(product, matrix @ x, atol=tolerance * np.abs(dense).max())
        np.testing.assert_allclose(operator.solve(product, transpose=transpose), x, atol=tolerance)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", np.float64), ("torch", np.float64), ("torch", np.complex128), ("cpu", np.float32)],
)
@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple),
    n=st.integers(1, 4),
    periodic=st.booleans(),
    columns=st.sampled_from([(), (1,), (3,)]),
    seed=st.integers(0, 999),
)
def test_any_lines_equal_their_dense_matrix(backend, dtype, shape, n, periodic, columns, seed):
    axis = seed % len(shape)
    values = random_lines(shape, axis, n, seed, dtype)
    with forced(backend):
        operator = BlockTridiagonal(*values, axis=axis, periodic=periodic)
        tolerance = 1e-4 if dtype is np.float32 else 1e-11
        assert_acts_as(operator, dense_lines(values, axis, periodic), tolerance, columns)


@pytest.mark.parametrize("shape", [(37, 700), (3, 5000)], ids=["fixed size", "one lane"])
def test_large_batches_and_long_lines_on_two_threads(shape):
    values = random_lines(shape, 1, 2, kinds=(1,))
    x = torch.randn(*shape, 2, dtype=torch.float64)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        operator = BlockTridiagonal(*values, periodic=True)
        b = operator @ x
        torch.testing.assert_close(operator.solve(b), x, rtol=0, atol=1e-12)
    finally:
        torch.set_num_threads(threads)
    with forced("torch"):
        torch.testing.assert_close(
            b.view(-1, 1), operator._plain_multiply(values, x.view(-1, 1), 0)
        )
    # The blocks, their inverses and the couplings twice: padding must not multiply that.
    assert operator.nbytes < 1.2 * (2 * values[1].nbytes + 4 * x.nbytes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_blocks_that_need_pivoting_have_a_small_backward_error(backend):
    lower, diagonal, upper = random_lines((11, 6), 1, 3, kinds=(2,))
    diagonal = diagonal.roll(1, -2)
    diagonal.diagonal(dim1=-2, dim2=-1).zero_()
    with forced(backend):
        operator = BlockTridiagonal(lower, diagonal, upper)
    assert_acts_as(operator, dense_lines((lower, diagonal, upper), 1, False), 1e-14)


@pytest.mark.parametrize("backend", BACKENDS)
def test_strided_and_in_place_vectors(backend):
    with forced(backend):
        operator = BlockTridiagonal(*random_lines((4, 5), 0, 3), axis=0, periodic=True)
        wide = torch.randn(4, 120, dtype=torch.float64)
        x = wide[:, ::2].T
        before, expected = wide.clone(), operator.solve(x.contiguous())
        assert operator.solve(x, out=x) is x
        torch.testing.assert_close(x, expected)
        operator.multiply(x, out=x)
    torch.testing.assert_close(wide, before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_couplings_past_an_open_end_are_never_read(backend):
    _, diagonal, _ = diffusion_lines([1.0, 2.0], 5)
    lower, upper = -torch.ones(2, 2, 5, dtype=torch.float64)
    dense = dense_lines((lower, diagonal, upper), 1, False)
    lower[:, 0] = upper[:, -1] = torch.nan
    with forced(backend):
        assert_acts_as(BlockTridiagonal(lower, diagonal, upper), dense)


def test_update_reuses_storage_and_keeps_no_argument():
    values = random_lines((3, 6), 1, 2)
    operator = BlockTridiagonal(*values)
    address, nbytes = operator._solver.packs[0].inverses.data_ptr(), operator.nbytes
    doubled = [2 * part for part in values]
    dense = dense_lines(doubled, 1, False)
    operator.multiply(torch.ones(36, dtype=torch.float64))
    operator.update(*doubled)
    for part in doubled:
        part.zero_()
    assert_acts_as(operator, dense)
    assert (operator._solver.packs[0].inverses.data_ptr(), operator.nbytes) == (address, nbytes)
    twin = copy.deepcopy(operator)
    operator.update(0.5, values[1], -1)
    assert_acts_as(operator, dense_lines((0.5, values[1], -1.0), 1, False))
    assert_acts_as(twin, dense)


def test_scalar_couplings_store_one_block_a_point():
    _, diagonal, _ = diffusion_lines([1.0] * 16, 50, n=5)
    operator = BlockTridiagonal(-1, diagonal, -1, keep_blocks=False)
    assert operator.nbytes < 1.01 * diagonal.nbytes
    with pytest.raises(RuntimeError, match="keep_blocks=False"):
        operator.multiply(diagonal[..., 0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("periodic", [False, True])
def test_narrow_storage_shrinks_easy_lines_and_spares_hard_ones(backend, periodic):
    lower, diagonal, upper = diffusion_lines([0.1] * 30 + [1e9, 0.1], 200)
    diagonal[-1] *= 1e60
    x = torch.rand(32, 200, 2, dtype=torch.float64)
    with forced(backend):
        full = BlockTridiagonal(lower, diagonal, upper, periodic=periodic)
        b = full @ x
        narrow = BlockTridiagonal(
            lower, diagonal, upper, periodic=periodic, precision="adaptive", keep_blocks=False
        )
        error = (narrow.solve(b) - x).abs().amax((1, 2))
    assert 1e-7 < error[:30].min() <= error.max() < 1e-3
    packs = {pack.inverses.dtype: pack.lines.unique().tolist() for pack in narrow._solver.packs}
    assert packs[torch.int16] == list(range(30))
    assert packs[torch.float64][-1] == 31
    assert narrow.nbytes < 0.9 * full._solver.nbytes


def test_a_nearly_singular_periodic_line_stays_wide_though_its_open_part_is_harmless():
    values = diffusion_lines([1e8], 4)
    x = torch.rand(1, 4, 2, dtype=torch.float64)
    operator = BlockTridiagonal(*values, periodic=True, precision="adaptive")
    torch.testing.assert_close(operator.solve(operator @ x), x, rtol=0, atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_failed_lines_are_named_by_point_and_can_be_mended(backend):
    lower, good, upper = diffusion_lines([0.0] * 9, 4)
    bad = good.clone()
    bad[1, 2], bad[4, 0, 1, 0], bad[8, 3, 0, 0] = 1, torch.nan, torch.inf
    with forced(backend):
        operator = BlockTridiagonal(lower, good, upper)
        with pytest.raises(SingularBlockError) as caught:
            operator.update(lower, bad, upper)
        assert caught.value.indices == [(1, 2), (4, 0), (8, 3)]
        with pytest.raises(SingularBlockError):
            operator.solve(good[..., 0])
        operator.update(lower, good, upper)
        assert_acts_as(operator, dense_lines((lower, good, upper), 1, False))
        with pytest.raises(SingularBlockError, match="block 0 is the start of a singular periodic"):
            BlockTridiagonal(
                torch.tensor([-1.0] * 4), torch.ones(4, 1, 1).double(), 0, periodic=True
            )


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
def test_gradients_reach_the_vector_and_all_values(periodic, transpose):
    lower, upper = torch.rand(2, 1).double(), torch.rand(1, 3, 2, 2).double()
    inputs = lower, diffusion_lines([2.0, 3.0], 3)[1], upper, torch.rand(2, 3, 2).double()

    def solve(lower, diagonal, upper, b):
        operator = BlockTridiagonal(lower, diagonal, upper, periodic=periodic)
        return operator.solve(b, transpose=transpose) + operator.multiply(b, transpose=transpose)

    assert torch.autograd.gradcheck(solve, [t.requires_grad_() for t in inputs], fast_mode=True)


def test_vmap():
    operator = BlockTridiagonal(*random_lines((3, 4), 1, 2))
    b = torch.randn(5, 3, 4, 2, dtype=torch.float64)
    expected = torch.stack([operator.solve(one) for one in b])
    torch.testing.assert_close(torch.vmap(operator.solve)(b), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_grids(backend, shape):
    with forced(backend):
        operator = BlockTridiagonal(1, torch.ones(*shape, 2, 2).double(), 1, periodic=True)
    x = torch.ones(*shape, 2).double()
    assert operator.solve(x).shape == (operator @ x).shape == x.shape


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.ones(3, 5), torch.ones(3, 4, 2, 2), 0), {}, ValueError, r"\(3, 5\).*\(3, 4\)"),
        ((0, torch.ones(4, 2, 3), 0), {}, ValueError, r"\(4, 2, 3\)"),
        ((0, torch.ones(4, 2, 2).long(), 0), {}, TypeError, "int64"),
        ((1j, torch.ones(4, 2, 2), 0), {}, TypeError, "lower is torch.complex"),
        ((0, torch.ones(4, 2, 2), 0), {"axis": 1}, ValueError, "axis 1"),
        ((0, torch.ones(4, 2, 2), 0), {"precision": "low"}, ValueError, "'low'"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        BlockTridiagonal(*arguments, **options)


@pytest.mark.parametrize(("precision", "error"), [("full", 1e-12), ("half", 1e-3)])
def test_full_couplings_in_the_kernels_of_one_size(precision, error):
    values = random_lines((101, 43), 0, 4, kinds=(2,))
    operator = BlockTridiagonal(*values, axis=0, periodic=True, precision=precision)
    assert set(operator._solver.lines_by_storage()) == {
        torch.float64 if precision == "full" else torch.int16
    }
    x = torch.rand(101 * 43 * 4, 1, dtype=torch.float64)
    for transpose in (False, True):
        b = operator._plain_multiply(values, x, transpose)
        torch.testing.assert_close(operator.solve(b, transpose=transpose), x, rtol=0, atol=error)
