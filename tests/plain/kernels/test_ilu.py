"""ILU on what this build of PETSc cannot offer: other dtypes and indices, and large blocks."""

import itertools

import pytest
import torch

from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.ilu import Beyond, BlockFactors, Method


def assert_solves(factors, dense, tolerance):
    b = torch.randn(len(dense), dtype=dense.dtype, generator=torch.Generator().manual_seed(0))
    for matrix, transpose in ((dense, False), (dense.T, True)):
        x = b.clone()
        factors.solve(x, x, transpose)
        torch.testing.assert_close(matrix @ x, b, rtol=tolerance, atol=tolerance)


def needing_exchanges(count, size, dtype, random):
    """Return well-conditioned blocks, each with its large entries in other places."""
    large = [torch.eye(size)[torch.randperm(size, generator=random)] for _ in range(count)]
    return torch.randn(count, size, size, dtype=dtype, generator=random) + 8 * size * torch.stack(
        large
    )


def factors_of_all_blocks(dense, size, index=torch.int32, precision="full"):
    blocks = dense.view(4, size, 4, size).permute(0, 2, 3, 1).reshape(16, size, size)
    factors = BlockFactors(size, dense, Method(precision=precision))
    starts, columns = torch.arange(0, 17, 4, dtype=index), torch.arange(4, dtype=index).repeat(4)
    factors.update_from_rows(starts, columns, blocks.contiguous())
    return factors


@pytest.mark.parametrize(
    ("size", "dtype", "index", "precision"),
    [
        (3, torch.complex128, torch.int32, "full"),
        (3, torch.complex128, torch.int32, "adaptive"),
        (7, torch.float32, torch.int64, "full"),
        (11, torch.float64, torch.int32, "single"),
        (70, torch.float64, torch.int64, "full"),
    ],
)
def test_with_every_block_present_nothing_is_dropped(size, dtype, index, precision):
    random = torch.Generator().manual_seed(size)
    dense = torch.randn(4 * size, 4 * size, dtype=dtype, generator=random)
    dense += torch.block_diag(*needing_exchanges(4, size, dtype, random))
    tolerance = 1e-5 if precision != "full" else 100 * torch.finfo(dtype).eps
    assert_solves(factors_of_all_blocks(dense, size, index, precision), dense, tolerance)


@pytest.mark.parametrize("size", [5, 11])
def test_a_block_with_dependent_rows_is_named(size):
    for seed in range(10):
        random = torch.Generator().manual_seed(seed)
        blocks = needing_exchanges(4, size, torch.float64, random)
        blocks[2, seed % size] = blocks[2, (seed + 1) % size] * (seed / 3)
        with pytest.raises(SingularBlockError, match="block 2 is"):
            factors_of_all_blocks(torch.block_diag(*blocks), size)


@pytest.mark.parametrize(("size", "dtype"), [(1, torch.float64), (4, torch.float32)])
def test_a_star_on_a_single_line_is_exact(size, dtype):
    random = torch.Generator().manual_seed(size)
    centre = needing_exchanges(6, size, dtype, random)
    lower, upper = torch.rand(2, 6, size, dtype=dtype, generator=random)
    dense = torch.block_diag(*centre)
    dense += lower[1:].flatten().diag(-size) + upper[:-1].flatten().diag(size)
    for axis, method in itertools.product(range(3), [Method(), Method(modified=1)]):
        shape = tuple(6 if other == axis else 1 for other in range(3))
        coefficients = {
            tuple(step * (other == axis) for other in (2, 1, 0)): c.view(*shape, *c.shape[1:])
            for step, c in ((-1, lower), (0, centre), (1, upper))
        }
        factors = BlockFactors(size, centre, method)
        factors.update_from_stencil([], shape, coefficients, [(Beyond.NOTHING,) * 2] * 3)
        assert_solves(factors, dense, 100 * torch.finfo(dtype).eps)
