"""Block-tridiagonal lines in plain torch: one batched step per position."""

import torch
from torch import Tensor

from petsctorch.kernels.coefficients import FULL_KIND, promoted
from petsctorch.kernels.lines._pack import ROUNDINGS, LinePack
from petsctorch.kernels.narrow import fixed_point_scale, write_narrow
from petsctorch.kernels.pivot_order import invert
from petsctorch.kernels.pivots import judged


def factor(
    pack: LinePack,
    lower: Tensor,
    diagonal: Tensor,
    upper: Tensor,
    report: Tensor,
    corners: Tensor | None,
) -> None:
    n, length, starts = pack.size, pack.inverses.shape[1], pack.starts.view(-1)
    failed_at, worst, growth, most_growth, largest = report.new_zeros(5, len(starts))
    failed_at, smallest = failed_at - 1, largest + torch.inf
    inverse = before = down = up = total = diagonal.new_empty(0)
    lines = pack.lines.view(-1)
    inherited = report[lines, ROUNDINGS : ROUNDINGS + n]
    roundings = torch.zeros_like(inherited)
    for k in range(length):
        points = starts + k * pack.step
        below, given, above = (
            promoted(values[points], 1, FULL_KIND, n) for values in (lower, diagonal, upper)
        )
        for packed, values in ((pack.lower, lower), (pack.upper, upper)):
            _store(packed, k, promoted(values[points], 1, pack.kind, n))
        coupling, taken = torch.zeros_like(worst), torch.zeros_like(given)
        if k:
            carried = inverse @ before
            taken = below @ carried
            coupling = torch.maximum(_norm(below), _norm(before))
        block = given - taken
        inverse, info = invert(block)
        regular, roundings = judged(inverse, given, taken, roundings, inherited)
        norm, block_norm, before = _norm(inverse), _norm(block), above
        _store_inverse(pack, k, inverse)

        failed = (info != 0) | ~regular | ~(norm + block_norm).isfinite()
        failed_at = torch.where(failed & (failed_at < 0), k, failed_at)
        worst = torch.maximum(worst, norm * (block_norm + coupling))
        growth = (1 + norm * coupling * growth).clamp(max=length)
        most_growth = torch.maximum(most_growth, growth)
        largest, smallest = torch.maximum(largest, norm), torch.minimum(smallest, norm)
        if corners is not None and k:
            down, up = -inverse @ below @ down, -up @ carried
            total = total + up @ down
        elif corners is not None:
            down = total = inverse
            up = torch.eye(n, dtype=inverse.dtype, device=inverse.device)
    figures = [failed_at, worst * most_growth**2, largest, smallest]
    report[lines] = torch.cat([torch.stack(figures, 1), inherited, roundings], 1)
    if corners is not None:
        corners[lines] = torch.stack([total, up @ inverse, down, inverse], 1)


def solve(
    pack: LinePack, b: Tensor, out: Tensor | None, transpose: bool, ends: Tensor | None
) -> None:
    n, length, lines = pack.size, pack.inverses.shape[1], pack.lines.view(-1)
    positions = torch.arange(length, device=b.device)[:, None]
    points = pack.starts.view(-1) + positions * pack.step
    y = _by_point(b, n)[points]
    if out is not None and ends is not None:
        y[0] -= ends[lines, 0]
        y[-1] -= ends[lines, 1]

    def times(packed: Tensor, k: int, x: Tensor) -> Tensor:
        tiles, _, entries, lanes = packed.shape
        values = packed[:, k if packed.shape[1] > 1 else 0].mT.to(x.dtype)
        if packed is pack.inverses and pack.scales is not None:
            values = values * pack.scales[:, k, :, None]
        values = values.reshape(tiles * lanes, entries)[: 1 if len(x) > tiles * lanes else None]
        if entries < n * n or n == 1:
            return values[:, :, None] * x
        blocks = values.view(-1, n, n)
        return (blocks.mT if transpose else blocks) @ x

    for k in range(length):
        if k:
            y[k] -= times(*((pack.upper, k - 1) if transpose else (pack.lower, k)), y[k - 1])
        y[k] = times(pack.inverses, k, y[k])
    for k in range(length - 2, -1, -1):
        coupled = times(*((pack.lower, k + 1) if transpose else (pack.upper, k)), y[k + 1])
        y[k] -= times(pack.inverses, k, coupled)
    if out is not None:
        _by_point(out, n)[points] = y
    elif ends is not None:
        ends[lines] = torch.stack([y[0], y[-1]], 1)


def _by_point(vectors: Tensor, size: int) -> Tensor:
    return (vectors[:, None] if vectors.ndim == 1 else vectors).unflatten(0, (-1, size))


def _norm(blocks: Tensor) -> Tensor:
    return blocks.abs().sum(-1).amax(-1)


def _store(packed: Tensor, k: int, values: Tensor) -> None:
    tiles, length, entries, lanes = packed.shape
    packed[:, min(k, length - 1)] = values.reshape(-1, lanes, entries)[:tiles].mT


def _store_inverse(pack: LinePack, k: int, inverse: Tensor) -> None:
    if pack.scales is None:
        _store(pack.inverses, k, inverse)
        return
    tiles, _, entries, lanes = pack.inverses.shape
    values = inverse.reshape(tiles, lanes, entries).mT.clone()
    pack.scales[:, k] = fixed_point_scale(values.abs().amax(1))
    write_narrow(pack.inverses[:, k], values, pack.scales[:, k, None])
