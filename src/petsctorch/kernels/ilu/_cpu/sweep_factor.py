"""The kernel of block ILU(0). Blocks and their columns are laid out as in `sweep_solve.py`."""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, specialised, subroutine
from petsctorch.codegen.cpu.lanes import (
    lane_numbers,
    load,
    magnitude,
    pointer,
    prefetch,
    shifted,
    store,
    where,
    zeros,
)
from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND
from petsctorch.kernels.ilu._cpu.pivots import add_source, passes
from petsctorch.kernels.ilu._cpu.sweep_solve import block_times, coupling_operations

_PREFETCH_ENTRIES = 256


@subroutine
def _swap(values: Any, a: int, b: int, zero: Any) -> None:
    first, second = load(values, a, zero), load(values, b, zero)
    store(values, a, second)
    store(values, b, first)


@subroutine
def invert_with_pivoting(block: Any, work: Any, n: int, width: int, zero: Any) -> None:
    """Invert in place, by Gauss-Jordan steps on whole columns; a singular block gives NaN."""
    for j in range(n):
        for top in range(0, n, width):
            store(work, j * n + top, load(block, j * n + top, zero))
            store(block, j * n + top, where(lane_numbers(zero) == j - top, 1, zero))
    for k in range(n):
        # A branch that is seldom taken costs less than waiting for the search.
        for j in range(k + 1, n):
            if abs(work[j * n + k]) > abs(work[k * n + k]):
                for top in range(0, n, width):
                    _swap(work, j * n + top, k * n + top, zero)
                    _swap(block, j * n + top, k * n + top, zero)
        scale = 1 / work[k * n + k]
        for top in range(k * n, k * n + n, width):
            store(work, top, load(work, top, zero) * scale)
            store(block, top, load(block, top, zero) * scale)
        for j in range(n):
            if j != k:
                multiple = work[j * n + k]
                for top in range(0, n, width):
                    at, source = j * n + top, k * n + top
                    store(work, at, load(work, at, zero) - load(work, source, zero) * multiple)
                    store(block, at, load(block, at, zero) - load(block, source, zero) * multiple)


@subroutine
def _add_row_sums(block: Any, columns: int, sums: Any, n: int, width: int, zero: Any) -> None:
    for top in range(0, n, width):
        total = load(sums, top, zero)
        for j in range(columns):
            total += magnitude(load(block, j * n + top, zero))
        store(sums, top, total)


@subroutine
def _take_largest(sums: Any, n: int, width: int, zero: Any) -> Any:
    """Return the largest of the sums, or one that is not finite, and clear them."""
    largest = total = sums[0]
    for i in range(1, n):
        largest = max(largest, sums[i])
        total += sums[i]
    for top in range(0, n, width):
        store(sums, top, zero)
    return largest if total < np.inf else total


@specialised
def factor_rows(working: str, index_type: str, unrolled: int, kind: int, careful: bool) -> Kernel:
    """Build the kernel. It stops at a row that fails, and returns False if `kind` is too narrow."""
    real, index = np.dtype(working).type, np.dtype(index_type).type
    entries_of, times = coupling_operations(kind)
    width = unrolled or 1

    def kernel(
        count: int,
        size: int,
        incomplete: bool,
        modified: float,
        limits: Any,
        starts_at: int,
        columns_at: int,
        couplings_at: int,
        diagonal_at: int,
        slots_at: int,
        work_at: int,
        peak_at: int,
        condition_at: int,
        roundings_at: int,
    ) -> bool:
        n = unrolled if unrolled else size
        entries, zero = entries_of(n), zeros(real, width)
        below, columns = pointer(starts_at, index), pointer(columns_at, index)
        above, slots = shifted(below, count + 1), pointer(slots_at, index)
        couplings, diagonal = pointer(couplings_at, real), pointer(diagonal_at, real)
        work = pointer(work_at, real)
        sums = shifted(work, n * n)
        sources, roundings = shifted(sums, n), pointer(roundings_at, real)
        given, taken = shifted(sources, 2 * n), shifted(sources, 2 * n + n * n)
        for row in range(count):
            own = shifted(diagonal, row * n * n)
            for at in range(0, n * n, 8):
                prefetch(own, at + _PREFETCH_ENTRIES)
            if careful:
                for at in range(n * n):
                    given[at] = own[at]
            # Slots only grow along the rows, so those of earlier rows need no clearing.
            for k in range(below[row], below[row + 1]):
                slots[columns[k]] = k
            for k in range(above[row], above[row + 1]):
                slots[columns[k]] = k
            for k in range(below[row], below[row + 1] if incomplete else 0):
                lower, pivot = shifted(couplings, k * entries), columns[k]
                for j in range(n):
                    column = shifted(diagonal, (pivot * n + j) * n)
                    for top in range(0, n, width):
                        store(work, j * n + top, times(lower, column, n, top, zero))
                for m in range(above[pivot], above[pivot + 1]):
                    upper, target, weight = shifted(couplings, m * entries), own, 1.0
                    to_diagonal = True
                    if columns[m] != row:
                        slot = slots[columns[m]]
                        if below[row] <= slot < below[row + 1] or slot >= above[row]:
                            if kind != FULL_KIND and n > 1:
                                return False
                            target, to_diagonal = shifted(couplings, slot * entries), False
                        elif modified:
                            weight = modified
                        else:
                            continue
                    for j in range(n):
                        before = target[j * n + j]
                        for top in range(0, n, width):
                            at = j * n + top
                            if kind == FULL_KIND:
                                product = block_times(work, shifted(upper, j * n), n, top, zero)
                            else:
                                product = (
                                    load(work, at, zero) * upper[j if kind == DIAGONAL_KIND else 0]
                                )
                            store(target, at, load(target, at, zero) - product * weight)
                        if careful and to_diagonal:
                            part = before - target[j * n + j]
                            add_source(sources, n, j, part, roundings[pivot * n + j])

            _add_row_sums(own, n, sums, n, width, zero)
            scalars = real(0)
            for place in range(row, 2 * count + 2, count + 1):
                for k in range(below[place], below[place + 1]):
                    block = shifted(couplings, k * entries)
                    if entries == 1:
                        scalars += abs(block[0])
                    else:
                        _add_row_sums(block, entries // n, sums, n, width, zero)
            norm = _take_largest(sums, n, width, zero) + scalars
            if careful:
                for at in range(n * n):
                    taken[at] = given[at] - own[at]
            invert_with_pivoting(own, work, n, width, zero)
            if careful:
                carried = shifted(roundings, row * n)
                if not passes(own, given, taken, sources, carried, n, limits):
                    norm = np.inf
            _add_row_sums(own, n, sums, n, width, zero)
            peak = _take_largest(sums, n, width, zero)
            pointer(peak_at, real)[row], pointer(condition_at, real)[row] = peak, peak * norm
            if not peak * norm < np.inf:
                break
        return True

    return kernel
