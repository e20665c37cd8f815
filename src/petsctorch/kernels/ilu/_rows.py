"""A block sparse matrix as its diagonal blocks and its two strict triangles.

Blocks are stored by columns: `[k, j, i]` is row i, column j of block k. Off-diagonal blocks, the
couplings, are all of one kind (see `kernels/coefficients.py`), so that no known zero is stored.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.coefficients import FULL_KIND, Term, promoted
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.pivots import clear_cancelled


class Pattern(NamedTuple):
    """The couplings of the lower triangle come first, row by row, then those of the upper."""

    starts: Tensor  # (2, rows + 1): where each row's couplings begin, below and above
    columns: Tensor  # (couplings,), ascending within a row

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.columns.nbytes

    def rows(self) -> Tensor:
        """Return the row of each coupling, as int64."""
        counts = self.starts.diff()
        numbers = torch.arange(counts.shape[1], device=counts.device)
        return numbers.repeat(2).repeat_interleave(counts.flatten())


class BlockRows(NamedTuple):
    pattern: Pattern
    couplings: Tensor  # (couplings,), (couplings, n) or (couplings, n, n)
    diagonal: Tensor  # (rows, n, n)

    @property
    def kind(self) -> int:
        return self.couplings.ndim - 1


class Segment(NamedTuple):
    """The factors of block rows `first` to `last`, in one storage dtype."""

    first: int
    last: int
    inverses: Tensor  # of the diagonal blocks
    triangles: tuple[Tensor, Tensor]  # these rows' couplings, below and above


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64


def starts_from(counts: Tensor) -> Tensor:
    """Return `Pattern.starts` for the (2, rows) numbers of couplings."""
    rows = counts.shape[1]
    edges = torch.nn.functional.pad(counts.flatten().cumsum(0), (1, 0))
    return torch.stack([edges[: rows + 1], edges[rows:]]).to(index_dtype(max(rows, int(edges[-1]))))


def sorted_pattern(rows: Tensor, columns: Tensor, count: int) -> tuple[Pattern, Tensor]:
    """Return the pattern of int64 off-diagonal places, repeats allowed, and each one's slot."""
    keys, slots = (((columns > rows) * count + rows) * count + columns).unique(return_inverse=True)
    starts = starts_from(torch.bincount(keys // max(count, 1), minlength=2 * count).view(2, count))
    return Pattern(starts, (keys % max(count, 1)).to(starts.dtype)), slots


def unfilled(
    pattern: Pattern, size: int, kind: int, like: Tensor, spare: BlockRows | None
) -> BlockRows:
    """Return storage for values: that of `spare`, which has this pattern, if it is of this kind."""
    if spare is not None and spare.kind == kind:
        return spare
    shapes = (len(pattern.columns), *(size,) * kind), (pattern.starts.shape[1] - 1, size, size)
    couplings, diagonal = (allocate(shape, like.dtype, like.device) for shape in shapes)
    return BlockRows(pattern, couplings, diagonal)


def add_to_diagonal(diagonal: Tensor, compressed: Sequence[Tensor], weight: float) -> None:
    """Add `weight` of each block of some compressed rows to its row's diagonal block."""
    starts, columns, values = compressed
    inner = values.shape[1]
    group = diagonal.shape[1] // inner
    rows = torch.repeat_interleave(starts.diff().long())
    parts = diagonal.view(-1, group, inner, group, inner).transpose(2, 3)
    places = rows // group, columns.long() % group, rows % group
    entries = diagonal.diagonal(dim1=1, dim2=2)
    before = entries.abs()
    parts.index_put_(places, weight * values, accumulate=True)
    clear_cancelled(entries, 2 * before)


def rows_of_stencil(
    terms: Sequence[Term],
    shape: tuple[int, ...],
    size: int,
    least_kind: int,
    spare: BlockRows | None,
) -> BlockRows:
    """Return the matrix of terms that read and write one (z, y, x) array of blocks of `size`."""
    like = terms[0].coefficient
    by_shift = defaultdict(list)
    for term in terms:
        steps = (source - target for source, target in zip(term.origin, term.target, strict=True))
        by_shift[sum(step * math.prod(shape[a + 1 :]) for a, step in enumerate(steps))].append(term)
    centre = by_shift.pop(0, [])
    kind = max([least_kind, *(t.coefficient.ndim - 3 for t in itertools.chain(*by_shift.values()))])

    counts = like.new_zeros((2, *shape), dtype=torch.int32)
    reached = {shift: like.new_zeros(shape, dtype=torch.bool) for shift in sorted(by_shift)}
    for shift, mask in reached.items():
        for term in by_shift[shift]:
            mask[term.box(term.target)] = True
        counts[int(shift > 0)] += mask
    starts = starts_from(counts.view(2, -1))
    pattern = Pattern(starts, starts.new_empty(int(starts[1, -1])))
    _, couplings, diagonal = unfilled(pattern, size, kind, like, spare)

    couplings.zero_()
    points = torch.arange(math.prod(shape), dtype=starts.dtype, device=like.device).view(shape)
    next_slots = starts[:, :-1].to(torch.int64, copy=True).view(2, *shape)
    for shift, mask in reached.items():
        for term in by_shift[shift]:
            box = term.box(term.target)
            slots = next_slots[int(shift > 0)][box].flatten()
            pattern.columns.index_copy_(0, slots, (points[box] + shift).flatten())
            values = promoted(term.coefficient, 3, kind, size)
            couplings.index_add_(
                0, slots, (values.mT if kind == FULL_KIND else values).flatten(0, 2)
            )
        next_slots[int(shift > 0)] += mask

    blocks = diagonal.view(*shape, size, size).zero_()
    # The terms may cancel: couplings round a short periodic axis, or to other ranks, are here too.
    sizes = like.real.new_zeros((*shape, size)) if len(centre) > 1 else None
    for term in centre:
        target, values = blocks[term.box(term.target)], promoted(term.coefficient, 3, 1, size)
        if values.ndim == 3 + FULL_KIND:
            target.add_(values.mT)
            values = values.diagonal(dim1=-2, dim2=-1)
        else:
            target.diagonal(dim1=-2, dim2=-1).add_(values)
        if sizes is not None:
            sizes[term.box(term.target)] += values.abs()
    if sizes is not None:
        clear_cancelled(blocks.diagonal(dim1=-2, dim2=-1), sizes)
    return BlockRows(pattern, couplings, diagonal)
