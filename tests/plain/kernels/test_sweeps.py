"""The sweeps on what this build of PETSc cannot offer: other dtypes and indices, every size."""

import pytest
import torch

from petsctorch.kernels.ilu._cpu import sweeps
from petsctorch.kernels.ilu._sparse_factors import SparseFactors


def check_exact_on_a_full_pattern(size, dtype, index=torch.int32, precision="full"):
    """With every block present, ILU(0) drops nothing."""
    random = torch.Generator().manual_seed(size)
    dense = torch.randn(4 * size, 4 * size, dtype=dtype, generator=random)
    dense += torch.block_diag(*[8 * size * torch.eye(size).flip(0)] * 4)
    blocks = dense.view(4, size, 4, size).permute(0, 2, 3, 1).reshape(16, size, size)
    factors = SparseFactors(size, dense, incomplete=True, colours=False, precision=precision)
    starts, columns = torch.arange(0, 17, 4, dtype=index), torch.arange(4, dtype=index).repeat(4)
    factors.update_from_rows(starts, columns, blocks.contiguous())
    b = torch.randn(4 * size, dtype=dtype, generator=random)
    tolerance = 1e-5 if precision != "full" else 100 * torch.finfo(dtype).eps
    for matrix, transpose in ((dense, False), (dense.T, True)):
        x = b.clone()
        factors.solve(x, x, transpose)
        torch.testing.assert_close(matrix @ x, b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("precision", ["full", "adaptive"])
def test_complex_blocks(precision):
    check_exact_on_a_full_pattern(3, torch.complex128, precision=precision)


@pytest.mark.parametrize(
    ("size", "dtype", "index"), [(1, torch.float64, torch.int32), (3, torch.float32, torch.int64)]
)
def test_kernels_compiled_for_one_size(monkeypatch, size, dtype, index):
    monkeypatch.setattr(sweeps, "_unrolled_size", lambda size, rows: size)
    check_exact_on_a_full_pattern(size, dtype, index)
