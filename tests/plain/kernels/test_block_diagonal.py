import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from petsctorch.codegen.backends import forced
from petsctorch.kernels import BlockDiagonal, SingularBlockError

FACTORS = ["inverse", "lu", "cholesky"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "torch"])
def backend(request):
    with forced(request.param):
        yield


def good_blocks(count, n, factor="lu", dtype=torch.float64):
    """Well-conditioned blocks: positive definite for Cholesky, else in need of pivoting."""
    blocks = torch.randn(count, n, n, dtype=dtype) / (4 * n**0.5) + torch.eye(n)
    if factor == "cholesky":
        return (blocks + blocks.mH) / 2 + torch.eye(n)
    return blocks.gather(1, torch.rand(count, n).argsort(1)[..., None].expand(-1, -1, n))


def with_condition(count, n, condition, symmetric=False):
    left, right = torch.linalg.qr(torch.randn(2, count, n, n, dtype=torch.float64)).Q
    spectrum = condition ** -torch.linspace(0, 1, n, dtype=torch.float64)
    blocks = left * spectrum @ (left if symmetric else right).mT
    return (blocks + blocks.mT) / 2 if symmetric else blocks


def assert_acts_as(operator, dense, x):
    for transpose in (False, True):
        matrix = dense.mT if transpose else dense
        torch.testing.assert_close(operator.multiply(x, transpose=transpose), matrix @ x)
        solution = operator.solve(x, transpose=transpose)
        torch.testing.assert_close(solution, torch.linalg.solve(matrix, x))


@pytest.mark.parametrize("factor", FACTORS)
def test_equal_sizes_act_as_the_dense_matrix(backend, factor):
    for count, n in [
        (1, 1),
        (9, 1),
        (8, 2),
        (7, 3),
        (25, 5),
        (17, 21),
        (3, 21),
        (2, 160),
        (1, 260),
    ]:
        blocks = good_blocks(count, n, factor)
        operator = BlockDiagonal(blocks, factor=factor)
        for columns in [(), (3,), (6,)]:
            x = torch.randn(count * n, *columns, dtype=torch.float64)
            assert_acts_as(operator, torch.block_diag(*blocks), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.complex128])
@pytest.mark.parametrize("factor", FACTORS)
def test_other_dtypes(factor, dtype):
    blocks = good_blocks(11, 4, factor, dtype)
    x = torch.randn(44, dtype=dtype).conj()
    assert_acts_as(BlockDiagonal(blocks.conj(), factor=factor), torch.block_diag(*blocks).conj(), x)


@pytest.mark.parametrize(
    ("factor", "n"), [("inverse", 2), ("inverse", 5), ("lu", 3), ("cholesky", 4)]
)
def test_long_stacks_take_unrolled_kernels_chunks_and_threads(factor, n):
    blocks = good_blocks((5 << 17) // n**2 + 3, n, factor)
    x = torch.randn(len(blocks), n, dtype=torch.float64)
    operator = BlockDiagonal(blocks, factor=factor, keep_blocks=False)
    torch.testing.assert_close(operator.solve(x), torch.linalg.solve(blocks, x))


@pytest.mark.parametrize("factor", FACTORS)
@given(sizes=st.lists(st.sampled_from([1, 2, 3, 7, 12, 50]), min_size=1, max_size=30))
def test_mixed_sizes_act_as_the_dense_matrix(factor, sizes):
    blocks = [good_blocks(1, n, factor)[0] for n in sizes]
    entries = torch.cat([block.flatten() for block in blocks])
    x = torch.randn(sum(sizes), 2, dtype=torch.float64)
    assert_acts_as(BlockDiagonal(blocks, factor=factor), torch.block_diag(*blocks), x)
    with forced("torch"):
        operator = BlockDiagonal(entries, sizes=sizes, factor=factor)
    assert_acts_as(operator, torch.block_diag(*blocks), x)


def test_a_long_mixed_stack_is_applied_a_stretch_of_rows_at_a_time():
    sizes = 9 + (torch.rand(120_000) < 0.4)
    # Each block is the identity plus 1 / n in every entry.
    owner = torch.repeat_interleave(sizes)
    block_of = {n: (torch.eye(n, dtype=torch.float64) + 1 / n).flatten() for n in (9, 10)}
    entries = torch.cat([block_of[n] for n in sizes.tolist()])
    x = torch.randn(len(owner), dtype=torch.float64)
    means = x.new_zeros(len(sizes)).index_add_(0, owner, x) / sizes
    expected = x + means[owner]
    operator = BlockDiagonal(entries, sizes=sizes, factor=None)
    torch.testing.assert_close(operator.multiply(x, out=x), expected)


def test_mixed_sizes_are_not_padded_to_the_largest():
    blocks = [*good_blocks(4000, 4), good_blocks(1, 200)[0]]
    operator = BlockDiagonal(blocks, factor="inverse", keep_blocks=False)
    assert operator.nbytes < 1.15 * sum(block.nbytes for block in blocks)


def test_any_strides_and_in_place(backend):
    blocks = good_blocks(12, 3).view(3, 4, 3, 3).permute(1, 0, 3, 2)
    operator = BlockDiagonal(blocks)
    x = torch.randn(2, 3, 4, 6, dtype=torch.float64).permute(2, 1, 3, 0)[:, :, ::2]
    expected = torch.linalg.solve(blocks, x)
    torch.testing.assert_close(operator.solve(x), expected)
    torch.testing.assert_close(operator.solve(x[..., 0]), expected[..., 0])
    for alias in (x, x.reshape(36, 2).T.contiguous().T, x.reshape(36, 2)[:, 0])[::-1]:
        wanted = expected.reshape(36, 2)[:, 0] if alias.ndim == 1 else expected.reshape(alias.shape)
        assert operator.solve(alias, out=alias) is alias
        torch.testing.assert_close(alias, wanted)
    ones = torch.ones((), dtype=torch.float64).expand(4, 3, 3)
    torch.testing.assert_close(operator @ ones, blocks.sum(-1))


@pytest.mark.parametrize("shape", [(0, 3, 3), (4, 0, 0), (2, 0, 3, 3)])
def test_empty_operators(shape):
    operator = BlockDiagonal(torch.empty(shape), precision="adaptive")
    assert operator.solve(torch.empty(0, 2)).shape == (0, 2)
    assert operator.nbytes == 0


@pytest.mark.parametrize("condition", [1e6, 1e13])
def test_lu_has_lapacks_backward_error(condition):
    blocks = with_condition(200, 8, condition)
    b = blocks @ torch.randn(200, 8, 1, dtype=torch.float64)

    def backward_error(x):
        return ((blocks @ x - b).norm(dim=(1, 2)) / x.norm(dim=(1, 2))).max()

    lapack = backward_error(torch.linalg.solve(blocks, b))
    assert backward_error(BlockDiagonal(blocks).solve(b)) < 3 * lapack


@pytest.mark.parametrize("precision", ["full", "adaptive"])
@pytest.mark.parametrize("factor", FACTORS)
def test_failed_blocks_are_named_and_can_be_mended(backend, factor, precision):
    good = good_blocks(20, 3, factor)
    operator = BlockDiagonal(good, factor=factor, precision=precision)
    x = torch.randn(60, dtype=torch.float64)
    expected = operator.solve(x)
    bad = good.clone()
    bad[2], bad[5], bad[9, 0, 2], bad[12, 0, 0], bad[19, :, 2] = 0, 4, torch.nan, torch.inf, 0
    with pytest.raises(SingularBlockError) as caught:
        operator.update(bad)
    assert caught.value.indices == [2, 5, 9, 12, 19]
    with pytest.raises(RuntimeError, match="last update failed"):
        operator.solve(x)
    operator.update(good)
    assert torch.equal(operator.solve(x), expected)


def test_failed_blocks_are_named_in_the_callers_terms():
    blocks = good_blocks(6, 2).view(2, 3, 2, 2)
    blocks[1, 2] = 0.1
    with pytest.raises(SingularBlockError, match=r"block \(1, 2\) is singular"):
        BlockDiagonal(blocks)
    with pytest.raises(SingularBlockError, match="block 2 is not positive definite"):
        BlockDiagonal([torch.eye(3), torch.eye(2), -torch.eye(3)], factor="cholesky")


@pytest.mark.parametrize("precision", ["full", "adaptive"])
def test_update_reuses_storage_and_shares_none(precision):
    blocks = good_blocks(30, 4)
    operator = BlockDiagonal(blocks, precision=precision)
    twin = copy.deepcopy(operator)
    (pool,) = operator._factors._groups[0].pools.values()
    before, x = pool.values.data_ptr(), torch.randn(120, dtype=torch.float64)
    operator.update(blocks.mul_(2))
    blocks.zero_()
    assert operator._factors._groups[0].pools[0].values.data_ptr() == before
    torch.testing.assert_close(2 * operator.solve(x), twin.solve(x))
    torch.testing.assert_close(operator @ x, 2 * (twin @ x))


@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.parametrize(
    ("precision", "share", "error"), [("single", 0.52, 1e-6), ("half", 0.28, 5e-4)]
)
def test_narrow_storage_shrinks_and_both_back_ends_agree(factor, precision, share, error):
    blocks = good_blocks(67, 8, factor) * 10 ** torch.linspace(-20, 20, 67)[:, None, None]
    x = torch.randn(67, 8, dtype=torch.float64)
    full = BlockDiagonal(blocks, factor=factor, keep_blocks=False)
    for backend, transpose in itertools.product(["cpu", "torch"], [False, True]):
        with forced(backend):
            narrow = BlockDiagonal(blocks, factor=factor, precision=precision, keep_blocks=False)
        assert narrow.nbytes <= share * full.nbytes
        exact = full.solve(x, transpose=transpose)
        errors = (narrow.solve(x, transpose=transpose) - exact).norm(dim=1) / exact.norm(dim=1)
        assert errors.max() < error


@pytest.mark.parametrize("factor", FACTORS)
def test_adaptive_keeps_only_hard_blocks_wide_and_every_vector_accurate(backend, factor):
    conditions = [2] * 10 + [30, 1e2, 1e3, 1e4, 1e6, 1e10, 2, 2, 2]
    blocks = torch.cat([with_condition(8, 6, c, factor == "cholesky") for c in conditions])[:-3]
    blocks[-1] *= 1e-80
    blocks[-9, 0] *= 1e6
    blocks[-9, :, 0] *= 1e6
    narrow = BlockDiagonal(blocks, factor=factor, precision="adaptive", keep_blocks=False)
    full = BlockDiagonal(blocks, factor=factor, keep_blocks=False)
    counts = narrow._factors.blocks_by_storage()
    assert counts[torch.int16] >= 88
    assert counts[torch.float32] >= 8
    assert counts[torch.float64] >= 29
    assert narrow.nbytes < 0.6 * full.nbytes
    # The columns of the blocks are the right-hand sides that rounding hurts most.
    exact = full.solve(blocks)
    assert ((narrow.solve(blocks) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1e-2
    narrow.update(with_condition(len(blocks), 6, 2, factor == "cholesky"))
    assert narrow._factors.blocks_by_storage() == {torch.int16: len(blocks)}


@pytest.mark.parametrize("precision", ["full", "single", "half"])
def test_symmetric_blocks_have_exactly_symmetric_inverses(backend, precision):
    blocks = with_condition(40, 7, 100, symmetric=True)
    operator = BlockDiagonal(blocks, factor="inverse", precision=precision)
    inverse = operator.solve(torch.eye(7, dtype=torch.float64).expand(40, 7, 7))
    assert torch.equal(inverse, inverse.mT)


def test_narrow_storage_of_large_mixed_and_complex_blocks():
    for dtype in (torch.float64, torch.complex128):
        blocks = [good_blocks(1, n, dtype=dtype)[0] for n in (1, 60, 2, 1, 60)]
        x = torch.randn(124, dtype=dtype)
        narrow = BlockDiagonal(blocks, factor="inverse", precision="adaptive", keep_blocks=False)
        assert narrow.nbytes < 0.55 * sum(block.nbytes for block in blocks)
        assert (torch.block_diag(*blocks) @ narrow.solve(x) - x).norm() < 1e-3 * x.norm()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("method", ["multiply", "solve"])
def test_gradients_reach_blocks_and_vectors(method, dtype):
    blocks = [good_blocks(1, n, dtype=dtype)[0].requires_grad_() for n in (2, 1, 2)]
    x = torch.randn(5, dtype=dtype, requires_grad=True)

    def result(x, *blocks):
        apply = getattr(BlockDiagonal(blocks), method)
        return apply(x) + 2 * apply(x, transpose=True)

    assert torch.autograd.gradcheck(result, (x, *blocks), fast_mode=True)
    assert torch.autograd.gradgradcheck(result, (x, *blocks), fast_mode=True)


def test_function_transforms_and_compile():
    blocks = good_blocks(4, 3)
    operator, inverse = BlockDiagonal(blocks), torch.block_diag(*blocks).inverse()
    x = torch.randn(5, 12, dtype=torch.float64)
    torch.testing.assert_close(torch.vmap(operator.solve)(x), x @ inverse.T)
    torch.testing.assert_close(torch.func.jacrev(operator.solve)(x[0]), inverse)
    torch.testing.assert_close(torch.func.jacfwd(operator.solve)(x[0]), inverse)
    b = x[0].clone().requires_grad_()
    torch.compile(lambda b: operator.solve(b).sum(), backend="aot_eager", fullgraph=True)(
        b
    ).backward()
    torch.testing.assert_close(b.grad, inverse.sum(0))


def test_a_forward_derivative_of_the_blocks_is_refused_not_dropped():
    blocks, forward_ad = good_blocks(2, 2), torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="reverse-mode"):
        BlockDiagonal(forward_ad.make_dual(blocks, blocks))


def test_an_update_before_the_backward_pass_is_refused():
    operator = BlockDiagonal(good_blocks(2, 2))
    y = operator.solve(torch.ones(4, dtype=torch.float64, requires_grad=True))
    operator.update(good_blocks(2, 2))
    with pytest.raises(RuntimeError, match="updated between"):
        y.sum().backward()


def test_bad_input_names_the_cause():
    blocks, x = good_blocks(4, 3), torch.ones(12, dtype=torch.float64)
    operator = BlockDiagonal(blocks)
    for message, call in {
        r"\(12, 12\).*\(4, 3\).*got \(3, 4\)": lambda: operator.solve(x.view(3, 4)),
        "float64.*float32": lambda: operator.solve(x.float()),
        r"out must be \(12,\).*got \(11,\)": lambda: operator.solve(x, out=x[1:]),
        "expanded": lambda: operator.solve(x, out=x[:1].expand(12)),
        r"\(4, 3, 3\).*\(3, 3, 3\)": lambda: operator.update(blocks[1:]),
        r"got \(4, 3, 2\)": lambda: BlockDiagonal(blocks[..., 1:]),
        "int64": lambda: BlockDiagonal(blocks.long()),
        "ndarray": lambda: BlockDiagonal(blocks.numpy()),
        r"\(13,\); got \(12,\)": lambda: BlockDiagonal(x, sizes=[2, 3]),
        "entry 1 is -3": lambda: BlockDiagonal(x, sizes=[2, -3]),
        "same sizes": lambda: BlockDiagonal([x[:1, None], blocks[0]]).update(
            [blocks[0], x[:1, None]]
        ),
        "got 'qr'": lambda: BlockDiagonal(blocks, factor="qr"),
        "got 'double'": lambda: BlockDiagonal(blocks, precision="double"),
        "keep_blocks=False": lambda: BlockDiagonal(blocks, keep_blocks=False) @ x,
        "factor=None": lambda: BlockDiagonal(blocks, factor=None).solve(x),
    }.items():
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()


@pytest.mark.parametrize(("factor", "n"), [("inverse", 7), ("lu", 11), ("cholesky", 3)])
def test_a_blocks_solution_does_not_depend_on_its_place_or_the_strides(factor, n):
    """Whole tiles, the last partial one and strided vectors each take a kernel of their own."""
    blocks = good_blocks(1, n, factor).expand(1027, n, n)
    operator = BlockDiagonal(blocks, factor=factor, precision="half", keep_blocks=False)
    b = torch.randn(n, dtype=torch.float64).repeat(1027, 1)
    x = operator.solve(b)
    torch.testing.assert_close(x, torch.linalg.solve(blocks, b), rtol=0, atol=2e-3)
    assert torch.equal(x, x[:1].expand_as(x))
    assert torch.equal(operator.solve(torch.stack([b, b], -1))[..., 1], x)
