"""`CompressedKernels` in plain torch, a batch of uncoupled rows at a time."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND, promoted
from petsctorch.kernels.ilu._protocol import Method
from petsctorch.kernels.ilu._rows import BlockRows, Pattern, Segment, sorted_pattern
from petsctorch.kernels.pivot_order import invert
from petsctorch.kernels.pivots import judged

NEEDS_LEVELS = True


def _entry_rows(starts: Tensor) -> Tensor:
    return torch.repeat_interleave(starts.diff().long())


def block_pattern(starts: Tensor, columns: Tensor, group: int) -> Pattern:
    rows, columns = _entry_rows(starts) // group, columns.long() // group
    coupling = rows != columns
    return sorted_pattern(rows[coupling], columns[coupling], (len(starts) - 1) // group)[0]


def read(starts: Tensor, columns: Tensor, values: Tensor, out: BlockRows) -> bool:
    count, size, _ = out.diagonal.shape
    inner = values.shape[1]
    group = size // inner
    rows, columns = _entry_rows(starts), columns.long()
    slots = _slots_of(out.pattern, rows // group, columns // group)
    blocks = values.new_zeros(len(out.couplings) + count, group, inner, group, inner)
    blocks[slots, columns % group, :, rows % group, :] = values
    couplings, diagonal = blocks.view(-1, size, size).split([len(out.couplings), count])
    out.diagonal.copy_(diagonal)
    if out.kind == FULL_KIND:
        out.couplings.copy_(couplings)
        return True
    diagonals = couplings.diagonal(dim1=1, dim2=2)
    out.couplings.copy_(diagonals if out.kind == DIAGONAL_KIND else diagonals[:, 0])
    return size == 1 or torch.equal(promoted(out.couplings, 1, FULL_KIND, size), couplings)


def _slots_of(pattern: Pattern, rows: Tensor, columns: Tensor) -> Tensor:
    """Return places among the couplings followed by the diagonal blocks; -1 for those absent."""
    count = pattern.starts.shape[1] - 1

    def keys(rows: Tensor, columns: Tensor) -> Tensor:
        return ((columns > rows) + 2 * (columns == rows)) * count**2 + rows * count + columns

    own = torch.arange(count, device=rows.device)
    known = torch.cat([keys(pattern.rows(), pattern.columns), keys(own, own)])
    wanted = keys(rows, columns)
    slots = torch.searchsorted(known, wanted)
    return slots.where(known[slots] == wanted, -1)


def _eliminations(pattern: Pattern, modified: float) -> Tensor:
    """Return (4, count): each update's pivot k, and slots (i, k), (k, j) and (i, j), by pivot.

    The last is -1 for fill that is dropped, which is listed only if `modified`.
    """
    starts, columns = pattern.starts.long(), pattern.columns.long()
    pivots, below = columns[: int(starts[1, 0])].sort(stable=True)
    counts = starts[1].diff()[pivots]
    which = torch.repeat_interleave(counts)
    within = torch.arange(len(which), device=which.device) - (counts.cumsum(0) - counts)[which]
    pivots, below = pivots[which], below[which]
    above = starts[1, pivots] + within
    targets = _slots_of(pattern, pattern.rows()[below], columns[above])
    return torch.stack([pivots, below, above, targets])[:, targets >= (-1 if modified else 0)]


def factor(
    rows: BlockRows, edges: Sequence[int], method: Method, careful: bool
) -> tuple[Tensor, Tensor] | None:
    modified = method.modified
    pattern, couplings, diagonal = rows
    count, size, _ = diagonal.shape
    updates = (
        _eliminations(pattern, modified)
        if method.eliminates
        else pattern.columns.new_empty(4, 0).long()
    )
    dropped = updates[3] < 0
    updates[3, dropped] = len(couplings) + pattern.rows()[updates[1, dropped]]
    weights = diagonal.new_ones(len(dropped), 1, 1).masked_fill_(dropped[:, None, None], modified)
    fills = bool((updates[3] < len(couplings)).any())
    if fills and size > 1 and rows.kind != FULL_KIND:
        return None
    row_sums = diagonal.real.new_empty(count, size)
    given = diagonal.clone() if careful else None
    # By row and unknown: what was taken from the diagonal, that times the roundings that came with
    # it, and the roundings that the row carries on.
    taken, arrived, roundings = row_sums.new_zeros(3, count if careful else 0, size)
    cuts = torch.searchsorted(updates[0].contiguous(), updates.new_tensor(edges)).tolist()
    for span, done in zip(itertools.pairwise(edges), itertools.pairwise(cuts), strict=True):
        blocks = diagonal[slice(*span)]
        row_sums[slice(*span)] = blocks.abs().sum(1)
        inverses, info = invert(blocks)
        failed = info != 0
        if given is not None:
            own = slice(*span)
            change = given[own] - blocks
            weight = taken[own].maximum(change.diagonal(dim1=1, dim2=2).abs())
            earlier = (arrived[own] / weight).where(weight > 0, 0)
            regular, roundings[own] = judged(inverses.mT, given[own].mT, change.mT, earlier)
            failed |= ~regular
        blocks.copy_(inverses.masked_fill_(failed[:, None, None], torch.nan))
        pivots, below, above, targets = updates[:, slice(*done)]
        lower, upper = (promoted(couplings[at], 1, FULL_KIND, size) for at in (below, above))
        products = upper @ diagonal[pivots] @ lower * weights[slice(*done)]
        if fills:
            filled = targets < len(couplings)
            couplings.view(-1, size, size).index_add_(
                0, targets[filled], products[filled], alpha=-1
            )
            targets, products, pivots = targets[~filled], products[~filled], pivots[~filled]
        if careful:
            parts = products.diagonal(dim1=1, dim2=2).abs()
            taken.index_add_(0, targets - len(couplings), parts)
            arrived.index_add_(0, targets - len(couplings), parts * roundings[pivots])
        diagonal.index_add_(0, targets - len(couplings), products, alpha=-1)
    magnitudes = promoted(couplings.abs(), 1, DIAGONAL_KIND, size)
    row_sums.index_add_(
        0, pattern.rows(), magnitudes.sum(1) if rows.kind == FULL_KIND else magnitudes
    )
    peak = diagonal.abs().sum(1).amax(1)
    return peak, peak * row_sums.amax(1)


class _Couplings(NamedTuple):
    rows: Tensor  # counted from the batch's first
    columns: Tensor
    values: Tensor


class _Batch(NamedTuple):
    rows: slice
    inverses: Tensor
    lower: _Couplings
    upper: _Couplings


Plan = list[_Batch]


def prepare(
    pattern: Pattern, segments: Sequence[Segment], edges: Sequence[int], dtype: torch.dtype
) -> Plan:
    batches = []
    rows, starts = pattern.rows(), pattern.starts.cpu().numpy()
    for first, last, inverses, triangles in segments:
        cuts = sorted({first, last, *(edge for edge in edges if first < edge < last)})
        for a, b in itertools.pairwise(cuts):
            lower, upper = (
                _Couplings(
                    rows[at[a] : at[b]].sub_(a),
                    pattern.columns[at[a] : at[b]],
                    values[at[a] - at[first] : at[b] - at[first]],
                )
                for at, values in zip(starts, triangles, strict=True)
            )
            batches.append(_Batch(slice(a, b), inverses[a - first : b - first], lower, upper))
    return batches


def _times(blocks: Tensor, x: Tensor, transpose: bool) -> Tensor:
    if blocks.ndim <= FULL_KIND:
        return x * (blocks if blocks.ndim == x.ndim else blocks[:, None])
    return ((blocks.mT if transpose else blocks) * x[:, :, None]).sum(1)


def solve(plan: Plan, x: Tensor, out: Tensor, transpose: bool) -> None:
    if not plan:
        return
    y = out.copy_(x).view(-1, plan[0].inverses.shape[1])
    for backward in (False, True):
        for batch in reversed(plan) if backward else plan:
            own = y[batch.rows]
            rows, columns, values = batch.upper if backward != transpose else batch.lower
            if transpose:
                solved = _times(batch.inverses, own, True)
                if backward:
                    own.copy_(solved)
                y.index_add_(0, columns, _times(values, solved[rows], True), alpha=-1)
                continue
            known = torch.zeros_like(own).index_add_(0, rows, _times(values, y[columns], False))
            if backward:
                own.sub_(_times(batch.inverses, known, False))
            else:
                own.copy_(_times(batch.inverses, own - known, False))
