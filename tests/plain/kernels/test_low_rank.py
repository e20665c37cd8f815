import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from petsctorch.codegen.backends import forced
from petsctorch.kernels import LowRankBlockDiagonal, SingularBlockError
from petsctorch.kernels.low_rank._compression import diagonal_plus_low_rank


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def factors(count, n, rank, dtype=torch.float64):
    u, v = torch.randn(2, count, n, rank, dtype=dtype) / n**0.5
    return u, torch.rand(count, rank, dtype=dtype) / 2, v, 2 + torch.rand(count, n, dtype=dtype)


def dense_blocks(u, s, v, diagonal):
    return (u * s[..., None, :]) @ v.mT + diagonal.diag_embed()


def assert_acts_as(operator, dense, **tolerances):
    for transpose, columns in [(False, ()), (True, ()), (False, (3,)), (True, (3,))]:
        matrix = dense.mT if transpose else dense
        x = torch.randn(len(dense), *columns, dtype=dense.dtype)
        product = operator.multiply(x, transpose=transpose)
        torch.testing.assert_close(product, matrix @ x, **tolerances)
        solution = torch.linalg.solve(matrix, x)
        torch.testing.assert_close(
            operator.solve(x, transpose=transpose, out=x), solution, **tolerances
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.complex128])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_acts_as_the_dense_matrix(backend, dtype):
    for count, n, rank in [(37, 10, 3), (3, 50, 5), (33, 4, 0), (0, 4, 2)]:
        u, s, v, diagonal = factors(count, n, rank, dtype)
        core = s.diag_embed() + torch.randn(count, rank, rank) / 9
        with forced(backend):
            operator = LowRankBlockDiagonal(u, core, v, diagonal=diagonal)
            bare = LowRankBlockDiagonal(u, core, v)
        blocks = u @ core @ v.mT
        dense = torch.block_diag(*blocks, u.new_empty(0, 0)) + diagonal.flatten().diag()
        assert_acts_as(operator, dense)
        torch.testing.assert_close(bare @ diagonal[..., None], blocks @ diagonal[..., None])


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), min_size=1, max_size=12))
def test_mixed_sizes_and_ranks(shapes):
    blocks = [[part[0] for part in factors(1, *shape)] for shape in shapes]
    u, s, v, diagonals = zip(*blocks, strict=True)
    operator = LowRankBlockDiagonal(u, s, v, diagonal=torch.cat(diagonals))
    assert_acts_as(operator, torch.block_diag(*(dense_blocks(*block) for block in blocks)))
    assert operator.ranks.tolist() == [rank for _, rank in shapes]


def test_unused_columns_are_neither_read_nor_stored():
    u, s, v, diagonal = factors(80, 20, 8)
    ranks = torch.tensor([1, 1, 0, 1, 8] * 16)
    s *= torch.arange(8) < ranks[:, None]
    dense = torch.block_diag(*dense_blocks(u, s, v, diagonal))
    u[0, :, 1:] = torch.nan
    operator = LowRankBlockDiagonal(u, s, v, diagonal=diagonal, ranks=ranks)
    assert_acts_as(operator, dense)
    assert operator.nbytes < 0.5 * (u.nbytes + v.nbytes)


def test_never_forms_a_dense_block():
    u, s, v, diagonal = factors(1, 300_000, 2)
    operator = LowRankBlockDiagonal(u, s, v, diagonal=diagonal)
    torch.testing.assert_close(operator @ operator.solve(diagonal), diagonal)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_compression_meets_its_tolerance_with_the_least_rank(dtype):
    left, right = torch.linalg.qr(torch.randn(2, 2, 3, 12, 12, dtype=dtype)).Q
    decay = torch.tensor([[0.5, 0.2, 0.05], [0.02, 1e-9, 0.8]], dtype=torch.float64)
    blocks = 7 * left * decay[..., None, None] ** torch.arange(12) @ right
    operator = LowRankBlockDiagonal.from_dense(blocks, tolerance=1e-2)
    assert operator.ranks.tolist() == [[7, 3, 2], [2, 1, 12]]
    rebuilt = operator @ torch.eye(12, dtype=dtype).expand(2, 3, 12, 12)
    assert torch.linalg.matrix_norm(rebuilt - blocks, 2).max() <= 7e-2
    assert LowRankBlockDiagonal.from_dense(blocks, rank=4).ranks.tolist() == [[4, 4, 4], [4, 2, 4]]
    shifted = LowRankBlockDiagonal.from_dense(blocks, diagonal=9.0)
    assert_acts_as(shifted, torch.block_diag(*blocks.flatten(0, 1)) + 9 * torch.eye(72))
    assert LowRankBlockDiagonal.from_dense(blocks[:0]).shape == (0, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("rank", [None, 3, 5])
def test_a_hidden_diagonal_is_recovered(rank, dtype):
    u, s, v, diagonal = factors(6, 24, 3, dtype)
    found = diagonal_plus_low_rank(dense_blocks(u, 1e3 * s, v, diagonal), rank, 1e-6)
    assert found.ranks.tolist() == [3] * 6
    torch.testing.assert_close(found.diagonal, diagonal)


@pytest.mark.parametrize("rank", [1, 3, 9])
def test_compression_keeps_blocks_symmetric_and_positive_definite(rank):
    root = torch.randn(9, 16, 16, dtype=torch.float64)
    laplacian = 2 * torch.eye(16) - torch.ones(15).diag(1) - torch.ones(15).diag(-1)
    blocks = torch.cat([root @ root.mT, laplacian[None]])
    u, s, v, _, diagonal = diagonal_plus_low_rank(blocks, rank, 0)
    rebuilt = dense_blocks(u, s, v, diagonal)
    torch.testing.assert_close(rebuilt, rebuilt.mT)
    assert torch.linalg.eigvalsh(rebuilt).min() > 0


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("precision", "share", "error"), [("single", 0.62, 1e-6), ("half", 0.42, 1e-4)]
)
def test_narrow_storage_shrinks_and_stays_symmetric(backend, precision, share, error):
    u, s, _, diagonal = factors(32, 40, 4)
    with forced(backend):
        operator = LowRankBlockDiagonal(u, s, u, diagonal=diagonal, precision=precision)
    assert operator.nbytes < share * LowRankBlockDiagonal(u, s, u, diagonal=diagonal).nbytes
    assert_acts_as(operator, torch.block_diag(*dense_blocks(u, s, u, diagonal)), atol=error, rtol=0)
    inverse = operator.solve(torch.eye(40, dtype=torch.float64).expand(32, 40, 40))
    torch.testing.assert_close(inverse, inverse.mT, atol=1e-15, rtol=0)


def test_adaptive_keeps_stiff_blocks_wide():
    u, s, _, diagonal = factors(12, 30, 2)
    s *= 10.0 ** torch.arange(12)[:, None]
    full = LowRankBlockDiagonal(u, s, u, diagonal=diagonal)
    narrow = LowRankBlockDiagonal(u, s, u, diagonal=diagonal, precision="adaptive")
    assert len(narrow._packed.blocks_by_storage()) == 3
    b = full @ torch.randn(12, 30, dtype=torch.float64)
    assert ((narrow.solve(b) - full.solve(b)).norm(dim=1) / full.solve(b).norm(dim=1)).max() < 1e-2


def test_failed_blocks_are_named_and_an_update_mends_them_in_place():
    u, s, v, diagonal = good = factors(40, 6, 1)
    operator = LowRankBlockDiagonal(u, s, v, diagonal=diagonal)
    (before,) = [pool.u.data_ptr() for pool in operator._packed.pools.values()]
    u, s, v, diagonal = (part.clone() for part in good)
    u[3, 0], diagonal[7, 5], diagonal[8, 0] = torch.nan, 0, torch.inf
    s[39] = -1 / (v[39, :, 0] @ (u[39, :, 0] / diagonal[39]))
    with pytest.raises(SingularBlockError) as caught:
        operator.update(u, s, v, diagonal=diagonal)
    assert caught.value.indices == [3, 7, 8, 39]
    with pytest.raises(RuntimeError, match="last update failed"):
        operator.solve(diagonal)
    operator.update(*good[:3], diagonal=good[3])
    assert_acts_as(operator, torch.block_diag(*dense_blocks(*good)))
    assert [pool.u.data_ptr() for pool in operator._packed.pools.values()] == [before]


@pytest.mark.parametrize("method", ["multiply", "solve"])
def test_gradients_reach_every_factor(method):
    inputs = [part.requires_grad_() for part in (*factors(3, 4, 2), factors(3, 4, 2)[3])]

    def result(u, s, v, diagonal, x):
        apply = getattr(LowRankBlockDiagonal(u, s, v, diagonal=diagonal, ranks=[2, 1, 2]), method)
        return apply(x) + 2 * apply(x, transpose=True)

    assert torch.autograd.gradcheck(result, inputs, fast_mode=True)


def test_bad_input_names_the_cause():
    u, s, v, diagonal = factors(4, 5, 2)
    build = LowRankBlockDiagonal
    for message, call in {
        r"\(4, 5, 2\), \(4, 2, 5\)": lambda: build(u, s, v.mT),
        r"\(4, 5\); got \(5, 4\)": lambda: build(u, s, v, diagonal=diagonal.T),
        "float64.*float32": lambda: build(u, s.float(), v),
        "at most 2.*up to 3": lambda: build(u, s, v, ranks=[1, 2, 3, 0]),
        "got 4, 3, 4": lambda: build(list(u), list(s[1:]), list(v)),
        "no diagonal": lambda: build(u, s, v).solve(diagonal),
        "same sizes": lambda: build(u, s, v).update(u[1:], s[1:], v[1:]),
        "tolerance.*nan": lambda: build.from_dense(u @ v.mT, tolerance=torch.nan),
        "4 blocks are not finite": lambda: build.from_dense(u @ v.mT / 0),
    }.items():
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
