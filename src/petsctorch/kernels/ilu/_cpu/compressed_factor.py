"""The elimination on compressed rows. The family's `__init__.py` states the recurrence."""

import math

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.values import Value, where
from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND
from petsctorch.kernels.ilu._cpu.compressed_rows import Rows
from petsctorch.kernels.ilu._cpu.rounding import RoundingTest
from petsctorch.kernels.small.cpu_columns import Column, Columns, copy, invert, row_sums, times
from petsctorch.kernels.small.cpu_pivot_order import Workspace


@traced
def factor_rows(code: Code, dtype: str, index: str, n: int, kind: int, careful: bool) -> int:
    """Stop at a row that fails. Return 0 if `kind` is too narrow, or else 1."""
    rows = Rows(code, dtype, index, n, kind)
    peaks, conditions, roundings = (code.pointer(dtype) for _ in range(3))
    eliminates, modified = code.integer() > 0, code.real().to(dtype)
    multiplier, pivot = (Columns.scratch(code, n, dtype, n) for _ in range(2))
    work = Workspace.of(code, pivot.tile.kind, n)
    test = RoundingTest(code, roundings, n) if careful else None
    for row in code.loop(0, rows.count):
        own = rows.diagonal.block(row)
        if code.unrolled:
            own.prefetch(n)
        if test:
            test.begin(own)
        with code.when(eliminates):
            _eliminate(code, rows, row, modified, multiplier, test)
        if test:
            test.end(own)
        norm = _row_norm(code, rows, row)
        copy(own, pivot)
        invert(pivot, own, work)
        peaks[row] = peak = _largest(row_sums(pivot))
        condition = where(test.passes(own, row), peak * norm, math.inf) if test else peak * norm
        conditions[row] = condition
        code.loops[-1].break_if(~condition.is_finite())
    return 1


def _eliminate(
    code: Code,
    rows: Rows,
    row: Value,
    modified: Value,
    multiplier: Columns,
    test: RoundingTest | None,
) -> None:
    n, own, couplings = multiplier.n, rows.diagonal.block(row), rows.couplings
    # Slots only grow along the rows, so those of earlier rows need no clearing.
    for slot in rows.slots(row):
        rows.slot_of[rows.columns[slot]] = slot
    first_below, last_below, first_above = rows.below[row], rows.below[row + 1], rows.above[row]
    for lower in code.loop(first_below, last_below):
        k = rows.columns[lower]
        for j in code.span(0, n):
            multiplier[j] = couplings.times(lower, rows.diagonal.block(k).starting_at(j))
        for upper in code.loop(rows.above[k], rows.above[k + 1]):
            column, slot = rows.columns[upper], rows.slot_of[rows.columns[upper]]
            is_own = column.equals(row)
            kept = ~is_own & ((first_below <= slot) & (slot < last_below) | (slot >= first_above))
            code.loops[-1].continue_if(~is_own & ~kept & modified.equals(0))
            if couplings.kind != FULL_KIND and n > 1:
                code.return_if(kept, 0)
            target = Columns(couplings[slot].pointer.where(kept, own.pointer), n)
            weight, u = where(is_own | kept, 1, modified), couplings[upper]
            for j in code.span(0, n):
                if couplings.kind == FULL_KIND:
                    product = times(multiplier, u.starting_at(j))
                else:
                    product = multiplier[j] * u.entry(j if couplings.kind == DIAGONAL_KIND else 0)
                before = target.entry(j, j)
                target[j] -= product * weight
                if test:
                    test.note(j, where(kept, 0, before - target.entry(j, j)), k)


def _largest(sums: Column) -> Value:
    """Return the largest of some magnitudes, or their sum if that is not finite."""
    total = sums.sum()
    return where(total.is_finite(), sums.max(), total)


def _row_norm(code: Code, rows: Rows, row: Value) -> Value:
    own, couplings = rows.diagonal.block(row), rows.couplings
    sums = Columns.scratch(code, own.n, own.dtype)
    sums[0] = row_sums(own)
    for slot in rows.slots(row):
        if couplings.kind == FULL_KIND:
            sums[0] += row_sums(couplings[slot])
        elif couplings.kind == DIAGONAL_KIND:
            sums[0] += abs(couplings[slot][0])
        else:
            sums[0] += abs(couplings[slot].entry(0))
    return _largest(sums[0])
