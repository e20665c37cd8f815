"""What is singular but for rounding fails, and what is only badly scaled or stiff does not."""

from itertools import permutations

import pytest
import torch
from torch.testing import assert_close

from petsctorch.codegen.backends import forced
from petsctorch.kernels import (
    BlockDiagonal,
    BlockTridiagonal,
    LowRankBlockDiagonal,
    SingularBlockError,
)

DOUBLE = torch.float64
# Robertson's Jacobian late in the run, and a fast equilibrium. Both conserve mass.
STIFF = torch.tensor(
    [
        [[-0.04, 1e4, 8e-10], [0.04, -1e4 - 5e-6, -8e-10], [0, 5e-6, 0]],
        [[-100, 30, 0], [100, -30.7, 0], [0, 0.7, 0]],
    ],
    dtype=DOUBLE,
)


@pytest.fixture(autouse=True, params=["cpu", "torch"])
def backend(request):
    torch.manual_seed(0)
    with forced(request.param):
        yield


def scales(*shape, decades=19):
    return 10 ** (decades * (torch.rand(shape, dtype=DOUBLE) - 0.5))


def failures(build, *arguments, **options):
    try:
        build(*arguments, **options)
    except SingularBlockError as error:
        return error.indices
    return []


def losses(count, n):
    """Return sparse rate matrices, whose columns add up to nothing."""
    rates = torch.rand(count, n, n, dtype=DOUBLE) * (torch.rand(count, n, n) < 0.6)
    rates += 0.1 * torch.eye(n).roll(1, 0)
    return rates.sum(1).diag_embed() - rates


@pytest.mark.parametrize("factor", ["inverse", "lu", "cholesky"])
@pytest.mark.parametrize("n", [2, 3, 7, 70])
def test_blocks_fail_whatever_their_scaling(factor, n):
    count = 600 // n
    thin = torch.randn(count, n, n - 1, dtype=DOUBLE)
    singular = thin @ thin.mT
    if factor != "cholesky":
        singular[::2] = losses(count, n)[::2]
    blocks = torch.cat([singular, singular + 1e-3 * torch.eye(n)])
    for decades in (0, 19):
        rows, columns = scales(2, 2 * count, n, 1, decades=decades)
        scaled = rows * blocks * (rows if factor == "cholesky" else columns).mT
        assert failures(BlockDiagonal, scaled, factor=factor) == list(range(count))


def test_a_chain_fails_whose_cancellation_is_spread_over_its_pivots():
    links = torch.ones(7).diag(1) + torch.ones(7).diag(-1)
    rates = (10 ** (10 * torch.rand(2000, 8, 8, dtype=DOUBLE))).round() * links
    assert len(failures(BlockDiagonal, rates.sum(1).diag_embed() - rates)) == 2000


def test_single_precision_has_its_own_threshold():
    blocks = (losses(40, 4) + torch.arange(40)[:, None, None] % 2 * 1e-3 * torch.eye(4)).float()
    assert failures(BlockDiagonal, blocks) == list(range(0, 40, 2))


@pytest.mark.parametrize("precision", ["full", "single", "adaptive"])
def test_stiff_chemistry_with_a_tiny_shift_is_solved(precision):
    units = torch.tensor([*permutations([1e19, 1, 1e-3])] * 2, dtype=DOUBLE)
    shifted = 1e-11 * torch.eye(3, dtype=DOUBLE) - STIFF.repeat_interleave(6, 0)
    blocks = units[..., None] * shifted / units[:, None]
    b = units * torch.rand(12, 3, dtype=DOUBLE)
    operators = [BlockDiagonal(blocks, factor=f, precision=precision) for f in ("lu", "inverse")]
    for operator in operators:  # The mass is what the shift alone determines.
        assert_close(
            (operator.solve(b) / units).sum(1), 1e11 * (b / units).sum(1), rtol=0.01, atol=0
        )
    along = blocks[:, None].expand(12, 300, 3, 3)
    for diffusion in (1e-12, 1e-6, 1.0):
        diagonal = along + 2 * diffusion * torch.eye(3, dtype=DOUBLE)
        line = BlockTridiagonal(
            -diffusion, diagonal, -diffusion, periodic=True, precision=precision
        )
        x = line.solve(b[:, None].expand(12, 300, 3))
        mass = (x.mean(1) / units).sum(1)
        assert_close(mass, 1e11 * (b / units).sum(1), rtol=0.02, atol=0)


def diffusion_lines(length, n, periodic, contrast=10.0):
    """Return the blocks of 20 lines that lose nothing, by diffusion or by exchange."""
    faces = contrast ** torch.rand(20, length, n, dtype=DOUBLE)
    if not periodic:
        faces[:, -1] = 0
    exchange = losses(20 * length, n).view(20, length, n, n) * (n > 1)
    exchange[::2] = 0
    before = faces.roll(1, 1)
    return -before.diag_embed(), (before + faces).diag_embed() + exchange, -faces.diag_embed()


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(
    ("length", "n", "contrast"), [(1, 1, 10), (2, 1, 10), (9, 3, 10), (500, 1, 1e6), (500, 3, 10)]
)
def test_lines_that_lose_nothing_fail_until_they_are_shifted(length, n, contrast, periodic):
    lower, diagonal, upper = diffusion_lines(length, n, periodic, contrast)
    for decades in (0, 19):
        rows, columns = scales(2, 20, length, n, 1, decades=decades)
        for shift, failing in ((0, 20), (1e-11 * contrast, 0)):
            blocks = zip((1, 0, -1), (lower, diagonal + shift * torch.eye(n), upper), strict=True)
            scaled = [rows * block * columns.roll(step, 1).mT for step, block in blocks]
            assert len(failures(BlockTridiagonal, *scaled, periodic=periodic)) == failing


def test_a_ring_of_pure_advection_fails():
    speed = 0.1 + torch.rand(20, 50, dtype=DOUBLE)
    blocks = -speed.roll(1, 1), speed[..., None, None], 0.0
    assert len(failures(BlockTridiagonal, *blocks, periodic=True)) == 20


@pytest.mark.parametrize("n", [1, 2])
def test_nearly_singular_parts_and_waves_do_not_add_up_to_a_failure(n):
    lower, diagonal, upper = (torch.cat([part] * 3, 1) for part in diffusion_lines(30, n, False))
    assert not failures(BlockTridiagonal, lower, diagonal + 1e-10 * torch.eye(n), upper)
    waves = (
        2 * torch.eye(n)
        - 0.05 * torch.rand(20, 1, n, n, dtype=DOUBLE).expand(20, 2000, n, n)[:8, :500]
    )
    assert not failures(BlockTridiagonal, -1.0, waves, -1.0, periodic=True)


@pytest.mark.parametrize("periodic", [False, True])
def test_long_lines_in_single_precision_are_solved(periodic):
    diagonal = (2 + 2**-13) * torch.eye(3).repeat(1, 4000, 1, 1)
    if not periodic:
        diagonal[:, [0, -1]] -= torch.eye(3)
    x = BlockTridiagonal(-1.0, diagonal, -1.0, periodic=periodic).solve(torch.ones(1, 4000, 3))
    assert_close(x, torch.full_like(x, 2**13), rtol=0.01, atol=0)


def test_low_rank_blocks_fail_whatever_their_scaling():
    basis = torch.linalg.qr(torch.randn(40, 12, 3, dtype=DOUBLE)).Q
    s = torch.tensor([[-1, 0.5, 2], [-1 + 1e-9, 0.5, 2]], dtype=DOUBLE).repeat(20, 1)
    (rows, columns), inner = scales(2, 40, 12, 1), scales(40, 1, 3)
    u, v, diagonal = rows * basis * inner, columns * basis / inner, (rows * columns)[..., 0]
    assert failures(LowRankBlockDiagonal, u, s, v, diagonal=diagonal) == list(range(0, 40, 2))
