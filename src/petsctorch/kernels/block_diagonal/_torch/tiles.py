"""Fill and apply packed tiles in plain torch, on any device."""

import torch
from torch import Tensor

from petsctorch.kernels.block_diagonal._tiles import Form, Tiles
from petsctorch.kernels.interleaving import deinterleave, interleave
from petsctorch.kernels.pivot_order import (
    has_exchanges,
    inverse_from,
    invert,
    lu_factor,
    taken_from_pivots,
)
from petsctorch.kernels.pivots import has_cancelled, is_regular, singular_among


def pack(blocks: Tensor, tiles: Tiles) -> None:
    tiles.values.copy_(interleave(blocks.flatten(1), tiles.lanes))


def factor(blocks: Tensor, tiles: Tiles) -> Tensor:
    fill = {"product": _invert, "lu": _lu, "cholesky": _cholesky}[tiles.form]
    failed, stored = fill(blocks, tiles)
    return failed | ~stored.isfinite().flatten(1).all(1) | ~blocks.isfinite().flatten(1).all(1)


def _invert(blocks: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    inverse, info = invert(blocks)
    hermitian = (blocks == blocks.mH).flatten(1).all(1)
    stored = torch.where(hermitian[:, None, None], inverse / 2 + inverse.mH / 2, inverse)
    pack(stored, tiles)
    return (info != 0) | ~is_regular(inverse, blocks), stored


def _lu(blocks: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    factors, swaps, info = lu_factor(blocks)
    tiles.store_lu(factors, swaps)
    pivots = factors.diagonal(dim1=1, dim2=2).abs()
    doubtful = has_cancelled(taken_from_pivots(factors), pivots) | has_exchanges(swaps)
    regular = is_regular(inverse_from(factors[doubtful], swaps[doubtful]), blocks[doubtful])
    return (info != 0) | doubtful.masked_scatter(doubtful, ~regular), factors


def _cholesky(blocks: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    lower, info = torch.linalg.cholesky_ex(blocks)
    rows, columns = torch.tril_indices(tiles.size, tiles.size, device=blocks.device)
    entries = lower[:, rows, columns]
    pack(entries, tiles)
    pivots = lower.diagonal(dim1=1, dim2=2).abs() ** 2
    doubtful = has_cancelled(blocks.diagonal(dim1=1, dim2=2).abs() - pivots, pivots)
    lost = singular_among(as_read(blocks[doubtful], "cholesky"), doubtful[doubtful])
    return (info != 0) | doubtful.masked_scatter(doubtful, lost), entries


def as_read(blocks: Tensor, form: Form) -> Tensor:
    """Return the matrices that a form takes (count, n, n) blocks for."""
    return blocks.tril() + blocks.tril(-1).mH if form == "cholesky" else blocks


def measure(blocks: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = blocks.abs()
    norm = torch.maximum(magnitudes.sum(1).amax(1), magnitudes.sum(2).amax(1))
    return magnitudes.amax((1, 2)), norm


def apply(tiles: Tiles, x: Tensor, out: Tensor, transpose: bool) -> None:
    size, count = tiles.size, tiles.count
    if x.ndim == 1:
        x, out = x[:, None], out[:, None]
    if tiles.starts is None:
        result = _applied(tiles, x[: count * size].unflatten(0, (count, size)), transpose)
        out[: count * size].unflatten(0, (count, size)).copy_(result)
    else:
        rows = tiles.starts.view(-1, 1)[:count] + torch.arange(size, device=x.device)
        out[rows] = _applied(tiles, x[rows], transpose)


def _applied(tiles: Tiles, x: Tensor, transpose: bool) -> Tensor:
    size, steps = tiles.size, tiles.steps()
    values = tiles.values.to(x.dtype)
    entries = deinterleave(values if steps is None else values * steps.to(x.dtype), tiles.count)
    solve = torch.linalg.solve_triangular
    if tiles.form == "cholesky":
        lower = x.new_zeros(tiles.count, size, size)
        rows, columns = torch.tril_indices(size, size, device=x.device)
        lower[:, rows, columns] = entries.conj() if transpose else entries
        return solve(lower.mH, solve(lower, x, upper=False), upper=True)
    blocks = entries.unflatten(1, (size, size))
    if tiles.pivots is None:
        return (blocks.mT if transpose else blocks) @ x
    order = deinterleave(tiles.pivots, tiles.count).long()[..., None].expand_as(x)
    if transpose:
        y = solve(blocks.mT, solve(blocks.mT, x, upper=False), upper=True, unitriangular=True)
        return torch.empty_like(y).scatter_(1, order, y)
    y = solve(blocks, x.gather(1, order), upper=False, unitriangular=True)
    return solve(blocks, y, upper=True)
