"""What all three operators promise to torch, checked on each."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from petsctorch.kernels import BlockDiagonal, BlockTridiagonal, LowRankBlockDiagonal

ROWS = 60


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def with_dense(name, blocks):
    """Return an operator made from (4, 5, 3, 3) `blocks`, and its matrix."""
    identity = torch.eye(ROWS, dtype=torch.float64)
    if name == "low rank":
        u, v, s = blocks[..., :2], blocks[..., 1:], torch.ones(4, 5, 2, dtype=torch.float64)
        dense = torch.block_diag(*(u @ v.mT).flatten(0, 1)) + 30 * identity
        return LowRankBlockDiagonal(u, s, v, diagonal=30.0), dense
    blocks = blocks + 9 * torch.eye(3)
    dense = torch.block_diag(*blocks.flatten(0, 1))
    if name == "diagonal":
        return BlockDiagonal(blocks), dense
    dense = dense - identity.roll(15, 0) - 2 * identity.roll(-15, 0)
    return BlockTridiagonal(-1.0, blocks, -2.0, axis=0, periodic=True), dense


@pytest.fixture(params=["diagonal", "low rank", "tridiagonal"])
def name(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def pair(name):
    return with_dense(name, random(4, 5, 3, 3))


def test_compiled_results_and_gradients_equal_those_of_the_matrix(name):
    blocks, b = random(4, 5, 3, 3).requires_grad_(), random(2, ROWS).requires_grad_()
    operator, dense = with_dense(name, blocks)

    def both(b):  # Compiled once for each operator, the later ones with a symbolic handle.
        return torch.vmap(operator.solve)(b) + operator.multiply(b[0], transpose=True)

    result = torch.compile(both, backend="aot_eager", fullgraph=True)(b)
    expected = b @ dense.inverse().T + b[0] @ dense
    assert_close(result, expected)
    wanted = torch.autograd.grad(expected.square().sum(), (b, blocks), retain_graph=True)
    assert_close(torch.autograd.grad(result.square().sum(), (b, blocks)), wanted)


def test_the_registered_operators_pass_opcheck(name):
    operator, _ = with_dense(name, random(4, 5, 3, 3).requires_grad_())
    values = [value.detach().requires_grad_(value.requires_grad) for value in operator._tracked]
    x, flags = random(ROWS, 2), (operator._handle, True, False)
    torch.library.opcheck(torch.ops.petsctorch.apply_packed, (x, *flags))
    torch.library.opcheck(torch.ops.petsctorch.apply_operator, (x.requires_grad_(), *flags, values))


def test_tracers_see_an_apply(pair):
    (operator, dense), b = pair, random(ROWS)
    traced = make_fx(lambda b: operator.solve(b))(random(ROWS))
    assert_close(traced(b), torch.linalg.solve(dense, b))
    with FakeTensorMode():
        assert operator.solve(random(ROWS, 2)).shape == (ROWS, 2)


def test_batched_gradients_give_the_inverse(pair):
    operator, dense = pair
    jacobian = torch.autograd.functional.jacobian(operator.solve, random(ROWS), vectorize=True)
    assert_close(jacobian, dense.inverse())


def test_out_may_be_negated_or_overlap_the_vector(pair):
    (operator, dense), memory = pair, random(ROWS + 3)
    expected = dense @ memory[:ROWS]
    negated = torch.zeros(ROWS, dtype=torch.complex128).conj().imag
    assert_close(operator.multiply(memory[:ROWS], out=negated), expected)
    assert_close(operator.multiply(negated), dense @ expected)
    assert_close(operator.multiply(memory[:ROWS], out=memory[3:]), expected)


def test_the_diagonal_is_the_matrix_s(pair):
    (operator, dense), diagonal = pair, random(ROWS)
    operator._write_diagonal(diagonal)
    assert_close(diagonal, dense.diagonal())


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e-25), (torch.float32, 1e25), (torch.float64, 1e200)]
)
def test_compression_does_not_take_scaled_blocks_for_symmetric(dtype, scale):
    blocks, x = torch.rand(4, 6, 6, dtype=dtype), torch.rand(4, 6, 1, dtype=dtype)
    compressed = LowRankBlockDiagonal.from_dense(blocks * scale)
    assert_close(compressed @ x / scale, blocks @ x)


def test_large_blocks_are_factored_right_on_two_threads():
    n, threads = 200, torch.get_num_threads()
    blocks, x = (random(4, 2, n, n) + n * torch.eye(n)).flip(2), random(4, 2, n)
    torch.set_num_threads(2)
    try:
        operators = [
            BlockDiagonal(blocks),
            BlockDiagonal(blocks, factor="inverse"),
            BlockTridiagonal(-1.0, blocks, -1.0),
            LowRankBlockDiagonal(blocks, x * 0 + 1, blocks.flip(2) / n, diagonal=1.0),
        ]
    finally:
        torch.set_num_threads(threads)
    for operator in operators:
        assert_close(operator.solve(operator @ x), x)
