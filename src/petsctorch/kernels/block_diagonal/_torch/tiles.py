"""Fill and apply packed tiles in plain torch, on any device."""

import torch
from torch import Tensor

from petsctorch.kernels.block_diagonal._tiles import Form, Tiles
from petsctorch.kernels.interleaving import deinterleave, interleave
from petsctorch.kernels.lapack import lu_factor_ex
from petsctorch.kernels.pivots import is_regular, limits_for, singular_among


def pack(blocks: Tensor, tiles: Tiles) -> None:
    tiles.values.copy_(interleave(blocks.flatten(1), tiles.lanes))


def factor(blocks: Tensor, tiles: Tiles) -> Tensor:
    cancellation = limits_for(blocks.dtype).cancellation
    if tiles.form == "cholesky":
        lower, info = torch.linalg.cholesky_ex(blocks)
        rows, columns = torch.tril_indices(tiles.size, tiles.size, device=blocks.device)
        entries = lower[:, rows, columns]
        pivots, peaks = lower.diagonal(dim1=1, dim2=2).abs() ** 2, blocks.diagonal(dim1=1, dim2=2)
        lost = (peaks.abs() > cancellation * pivots).any(1)
        doubtful = as_read(blocks[lost], tiles.form)
        lost = lost.masked_scatter(lost, singular_among(doubtful, lost[lost]))
    else:
        packed, swaps, info = lu_factor_ex(blocks)
        if tiles.pivots is not None:
            permutation = torch.lu_unpack(packed, swaps, unpack_data=False)[0].real.argmax(1)
            tiles.pivots.copy_(interleave(permutation, tiles.lanes))
            pivots, peaks = packed.diagonal(dim1=1, dim2=2).abs(), packed.triu().abs().amax(1)
            lost = singular_among(blocks, (peaks > cancellation * pivots).any(1))
        else:
            identity = torch.eye(tiles.size, dtype=blocks.dtype, device=blocks.device)
            inverse = torch.linalg.lu_solve(packed, swaps, identity.expand_as(blocks))
            lost = ~is_regular(inverse, blocks)
            hermitian = (blocks == blocks.mH).flatten(1).all(1)
            packed = torch.where(hermitian[:, None, None], inverse / 2 + inverse.mH / 2, inverse)
        entries = packed.flatten(1)
    tiles.values.copy_(interleave(entries, tiles.lanes))
    return lost | (info != 0) | ~entries.isfinite().all(1) | ~blocks.isfinite().flatten(1).all(1)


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
