"""Scalar lines that are solved in place, against SciPy."""

import numpy as np
import pytest
import scipy.linalg
import torch

from petsctorch.kernels.lines import row_kernels

ROWS = row_kernels(torch.empty(0))


@pytest.mark.parametrize("length", [1, 2, 7, 8, 33, 100])
def test_rows_of_strided_views_are_solved(length):
    whole = torch.from_numpy(np.random.default_rng(length).normal(size=(5, 3, 9, length + 3)))
    before = whole.clone()
    lower, diagonal, upper, inverses, x = whole[:, :, ::2, 1:-2]
    diagonal += 9
    lower[..., 0] = upper[..., -1] = 0
    bands = torch.stack([upper.roll(1, -1), diagonal, lower.roll(-1, -1)], -2).flatten(0, 1)
    expected = [
        scipy.linalg.solve_banded((1, 1), *line)
        for line in zip(bands, x.flatten(0, 1), strict=True)
    ]
    assert ROWS.factor_rows(lower, diagonal, upper, inverses)
    ROWS.RowSolve(lower, inverses, upper, x)()
    np.testing.assert_allclose(x.flatten(0, 1), expected, rtol=1e-11)
    assert whole[:, :, 1::2].equal(before[:, :, 1::2]) and whole[..., -2:].equal(before[..., -2:])


@pytest.mark.parametrize(("leak", "is_sure"), [(0, False), (np.nan, False), (1e-2, True)])
def test_a_pivot_lost_in_an_earlier_one_is_doubted(leak, is_sure):
    links = torch.tensor([0, 1e8 / 3, 1e8 / 7, 0.1, 0.3, 0], dtype=torch.float64)
    lower, upper = -links[None, None, :-1], -links[None, None, 1:]
    diagonal = leak - lower - upper
    assert ROWS.factor_rows(lower, diagonal, upper, diagonal) == is_sure
