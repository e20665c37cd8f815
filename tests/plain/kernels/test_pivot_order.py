"""Operators are as accurate in any units as LAPACK is in the best ones."""

import numpy as np
import pytest
import torch

from petsctorch.codegen.backends import forced
from petsctorch.kernels import BlockDiagonal, BlockTridiagonal
from petsctorch.kernels.ilu import BlockFactors, Method

EPS = np.finfo(float).eps


@pytest.fixture(autouse=True, params=["cpu", "torch"])
def backend(request):
    with forced(request.param):
        yield


def hard_blocks(count, n):
    """Return `count` blocks of each of five kinds, in units that suit pivots by size."""
    random, eye = np.random.default_rng(n), np.eye(n)

    def decades(most):
        return 10 ** (-most * random.random((count, n, n)))

    linked, dense = random.random((count, n, n)) < 2 / n, random.standard_normal((count, n, n))
    rates = decades(10) * linked * (1 - eye)
    chemistry = (rates.sum(1)[..., None] + 1e-6) * eye - rates
    oscillator = np.outer(eye[0], eye[-1]) - np.outer(eye[-1], eye[0])
    mostly_tiny = dense * np.where(linked, 1, decades(16)) + 2 * eye
    small_diagonal = dense * np.where(eye, decades(40), 1)
    shuffled = (dense * linked + 2 * eye)[:, np.roll(range(n), 1)]
    kinds = chemistry, chemistry + oscillator, mostly_tiny[:, ::-1], small_diagonal, shuffled
    return np.concatenate(kinds)


def solve_by_ilu(blocks, b):
    count, n, _ = blocks.shape
    factors, x = BlockFactors(n, blocks, Method()), b.flatten()
    factors.update_from_rows(torch.arange(count + 1), torch.arange(count), blocks.mT.contiguous())
    factors.solve(x, x, False)
    return x.view_as(b)


SOLVERS = {
    "lu": lambda blocks, b: BlockDiagonal(blocks).solve(b),
    "inverse": lambda blocks, b: BlockDiagonal(blocks, factor="inverse").solve(b),
    "line": lambda blocks, b: BlockTridiagonal(0.0, blocks[:, None], 0.0).solve(b[:, None])[:, 0],
    "ilu": solve_by_ilu,
}


@pytest.mark.parametrize("n", [2, 3, 5, 40])
@pytest.mark.parametrize("solver", SOLVERS)
def test_no_unknown_loses_digits_to_its_units(solver, n):
    blocks, random = hard_blocks(600 // n, n), np.random.default_rng(0)
    b = random.standard_normal((len(blocks), n, 1))
    inverse = np.linalg.inv(blocks)
    bound = EPS * (abs(inverse) @ abs(blocks) @ abs(inverse) @ abs(b)).max((1, 2))
    for decades in (0, 20):
        rows, columns = 10 ** (decades * (random.random((2, *b.shape)) - 0.5))
        given = rows * blocks * columns.swapaxes(1, 2), (rows * b)[..., 0]
        x = SOLVERS[solver](*map(torch.from_numpy, given)).numpy()[..., None] * columns
        assert (abs(x - inverse @ b).max((1, 2)) / bound).max() < 10 * n


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_trace_species_that_feeds_an_abundant_one_keeps_its_digits(solver):
    block = torch.tensor([[[1.0, 0], [-3, 1.1]]], dtype=torch.float64)
    x = SOLVERS[solver](block, block.new_tensor([[0.7, 1.1e19]]))
    assert x[0].tolist() == pytest.approx([0.7, 1e19], rel=1e-14)
    off_diagonal = block.new_tensor([[[0, 1, 0], [0, -3, 1.1], [1, 0, 1]]])
    x = SOLVERS[solver](off_diagonal, block.new_tensor([[0.7, 1.1e19, 2e19]]))
    assert x[0].tolist() == pytest.approx([1e19, 0.7, 1e19], rel=1e-14)


@pytest.mark.parametrize("solver", SOLVERS)
def test_growth_that_is_small_at_each_step_is_seen(solver):
    block = np.eye(40) - 3.7 * np.eye(40, k=-1)
    block[:, -1], block[-1] = 1.1, -0.9
    x = np.cos(np.arange(40))
    found = SOLVERS[solver](*(torch.tensor(np.stack([each] * 8)) for each in (block, block @ x)))
    np.testing.assert_allclose(found[0], x, rtol=0, atol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
def test_sparse_blocks_with_tiny_diagonals_are_not_taken_for_singular(solver):
    random, shape = np.random.default_rng(5), (30_000, 5, 5)
    blocks = random.standard_normal(shape) * (random.random(shape) < 0.4)
    blocks += np.eye(5) * 10 ** (-14 * random.random((len(blocks), 5, 1)))
    blocks = torch.from_numpy(blocks[np.linalg.cond(blocks) < 1e3])
    x = SOLVERS[solver](blocks, blocks.sum(2))
    torch.testing.assert_close(x, torch.ones_like(x), rtol=1e-11, atol=0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_fast_cycle_that_conserves_mass_is_not_taken_for_singular(solver):
    cycle = 1e3 * (torch.eye(3).roll(1, 0) - torch.eye(3).roll(-1, 0)).double()
    units = 10 ** (20 * torch.from_numpy(np.random.default_rng(0).random((2, 100, 3))))
    blocks = units[0, :, :, None] * (cycle + 1e-9 * torch.eye(3).double()) / units[1, :, None]
    x = SOLVERS[solver](blocks, units[0].clone()) / units[1]
    torch.testing.assert_close(x, torch.full_like(x, 1e9), rtol=1e-3, atol=0)


@pytest.mark.parametrize("factor", ["lu", "inverse"])
def test_a_block_does_not_depend_on_its_neighbours(factor):
    blocks = torch.from_numpy(hard_blocks(8, 5))
    b, order = torch.ones_like(blocks[:, 0]), torch.arange(40).view(5, 8).T.flatten()
    apart, mixed = (BlockDiagonal(each, factor=factor).solve(b) for each in (blocks, blocks[order]))
    assert torch.equal(apart[order], mixed)


@pytest.mark.parametrize("n", [3, 5])
def test_adaptive_factors_keep_their_promise_with_large_multipliers(n):
    blocks = torch.from_numpy(hard_blocks(400, n))
    blocks = blocks[torch.linalg.cond(blocks).argsort()]
    operator = BlockDiagonal(blocks, precision="adaptive", keep_blocks=False)
    assert len(operator._factors.blocks_by_storage()) == 3
    assert (operator.solve(blocks) - torch.eye(n)).norm(dim=1).max() < 1e-2
