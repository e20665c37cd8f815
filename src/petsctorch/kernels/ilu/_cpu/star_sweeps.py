"""ILU(0) and its sweeps on a star stencil with diagonal couplings, a line along x at a time.

There are no indices, and a point's x neighbour stays in registers. Row 2 axis + side of a `table`
describes one direction, with axes in (z, y, x) order and side 0 towards lower indices. It gives the
offset of its coefficients from `base`, their steps along z, y and x, and what lies `BEYOND`.
"""

from typing import Any

import numba
import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, inlined, specialised, subroutine
from petsctorch.codegen.cpu.lanes import load, on_stack, pointer, shifted, store, zeros
from petsctorch.kernels.ilu._cpu.sweep_factor import invert_with_pivoting
from petsctorch.kernels.ilu._cpu.sweep_solve import block_times, column_widths

_OFFSET, _STEP_Z, _STEP_Y, STEP_X, BEYOND = range(5)
NOTHING, WRAP, OTHER_RANK = range(3)
_WEST, _EAST, CENTRE = 4, 5, 6
# Pivoting is left out while the multipliers of a block add up to less than this.
_MOST_GROWTH = 16


@subroutine
def line_of(base: Any, table: Any, direction: int, z: int, y: int) -> Any:
    """Return a direction's coefficients at the start of a line."""
    offset = z * table[direction, _STEP_Z] + y * table[direction, _STEP_Y]
    return shifted(base, table[direction, _OFFSET] + offset)


@subroutine
def reach_of(table: Any, direction: int, place: int, extent: int) -> int:
    """Return the steps along an axis to the neighbour in a direction, or 0 if it is not here."""
    step = 2 * (direction & 1) - 1
    if 0 <= place + step < extent:
        return step
    return -step * (extent - 1) if table[direction, BEYOND] == WRAP else 0


@numba.njit(forceinline=True, fastmath={"contract"}, no_cpython_wrapper=True)  # type: ignore[call-overload]
def _less_product(total: Any, a: Any, b: Any) -> Any:
    """Free to reassociate, LLVM would start the sum with `b`, the value that arrives last."""
    return total - a * b


@specialised
def star_sweep(working: str, stored: str, n: int, backward: bool) -> Kernel:
    """Build the kernel for out = (D + L)⁻¹ x or, `backward`, for out = (D + U)⁻¹ D out."""
    real, entry = np.dtype(working).type, np.dtype(stored).type
    width, tail = column_widths(n)
    tail_width = tail or 1
    side, way = (1, -1) if backward else (0, 1)

    def kernel(
        table: Any,
        base_at: int,
        nz: int,
        ny: int,
        nx: int,
        inverses_at: int,
        work_at: int,
        x_at: int,
        out_at: int,
    ) -> None:
        zero, tail_zero, rest = zeros(real, width), zeros(real, tail_width), on_stack(n, real)
        base, blank = pointer(base_at, real), pointer(work_at, real)
        gathered = shifted(blank, nx * n)
        z_step, y_step = table[side, STEP_X], table[2 + side, STEP_X]
        x_step, wraps = table[_WEST + side, STEP_X], table[_WEST, BEYOND] == WRAP
        first = nx - 1 if backward else 0
        for count in range(nz * ny):
            line = nz * ny - 1 - count if backward else count
            z, y = line // ny, line % ny
            out = shifted(pointer(out_at, real), line * nx * n)
            given = blank if backward else shifted(pointer(x_at, real), line * nx * n)
            inverses = shifted(pointer(inverses_at, entry), line * nx * n * n)
            # The last line of a periodic axis also meets the first.
            for direction in range(1 - side, 4, 2):
                reach = reach_of(
                    table, direction, z if direction < 2 else y, nz if direction < 2 else ny
                )
                if reach * way < 0:
                    known = shifted(out, reach * (ny if direction < 2 else 1) * nx * n)
                    coupling, step = line_of(base, table, direction, z, y), table[direction, STEP_X]
                    for x in range(nx):
                        for i in range(n):
                            at = x * n + i
                            gathered[at] = given[at] - coupling[x * step + i] * known[at]
                    given = gathered
            z_known = shifted(out, -way * ny * nx * n) if 0 <= z - way < nz else blank
            y_known = shifted(out, -way * nx * n) if 0 <= y - way < ny else blank
            z_line, y_line = line_of(base, table, side, z, y), line_of(base, table, 2 + side, z, y)
            x_line = line_of(base, table, _WEST + side, z, y)
            last, tail_last = zero, tail_zero
            for done in range(nx):
                x = first + way * done
                at = x * n
                head = load(given, at, zero) - load(z_line, x * z_step, zero) * load(
                    z_known, at, zero
                )
                head -= load(y_line, x * y_step, zero) * load(y_known, at, zero)
                store(rest, 0, _less_product(head, load(x_line, x * x_step, zero), last))
                if tail:
                    end = load(given, at + width, tail_zero)
                    end -= load(z_line, x * z_step + width, end) * load(z_known, at + width, end)
                    end -= load(y_line, x * y_step + width, end) * load(y_known, at + width, end)
                    store(
                        rest,
                        width,
                        _less_product(end, load(x_line, x * x_step + width, end), tail_last),
                    )
                inverse = shifted(inverses, at * n)
                last = block_times(inverse, rest, n, 0, zero)
                if backward:
                    last += load(out, at, zero)
                store(out, at, last)
                if tail:
                    tail_last = block_times(inverse, rest, n, width, tail_zero)
                    if backward:
                        tail_last += load(out, at + width, tail_zero)
                    store(out, at + width, tail_last)
            if wraps:
                x = nx - 1 - first
                coupling = shifted(
                    line_of(base, table, _EAST - side, z, y), x * table[_EAST - side, STEP_X]
                )
                for j in range(n):
                    for i in range(n):
                        term = coupling[j] * out[first * n + j]
                        out[x * n + i] -= inverses[(x * n + j) * n + i] * term

    return kernel


@subroutine
def _eliminate(
    own: Any, lower: Any, inverse: Any, upper: Any, sums: Any, weight: Any, n: int, zero: Any
) -> None:
    """Take lower · inverse · upper from `own`, and with it `weight` of the fill that is dropped."""
    left = load(lower, 0, zero)
    for j in range(n):
        right = upper[j] + weight * (sums[j] - upper[j]) if weight else upper[j]
        store(own, j * n, load(own, j * n, zero) - load(inverse, j * n, zero) * (left * right))


@subroutine
def _gauss_jordan_step(a: Any, k: int, n: int) -> float:
    """Pivot on entry (k, k) in place, and return the sum of the multipliers' magnitudes."""
    growth, scale = 0.0, 1 / a[k * n + k]
    a[k * n + k] = 1
    for i in range(n):
        a[k * n + i] *= scale
    for j in range(n):
        if j != k:
            multiple = a[j * n + k]
            growth += abs(multiple * scale) if j > k else 0
            a[j * n + k] = 0
            for i in range(n):
                a[j * n + i] -= multiple * a[k * n + i]
    return growth


def _inversion(n: int) -> Kernel:
    """Return `invert(a)`, in place with no pivoting, which says whether that was safe."""

    def by_cofactors(a: Any) -> bool:
        determinant = a[0] * a[3] - a[1] * a[2]
        scale = 1 / determinant
        a[0], a[1], a[2], a[3] = a[3] * scale, -a[1] * scale, -a[2] * scale, a[0] * scale
        return 1e-30 < abs(determinant) < 1e30

    def steps_before(k: int) -> Kernel:
        """Spell the steps out: only then does LLVM keep the block in registers."""
        if k == 1:
            return inlined(lambda a: _gauss_jordan_step(a, 0, n))
        earlier = steps_before(k - 1)
        return inlined(lambda a: earlier(a) + _gauss_jordan_step(a, k - 1, n))

    all_steps = steps_before(n)

    def by_gauss_jordan(a: Any) -> bool:
        return all_steps(a) < _MOST_GROWTH

    return inlined(by_cofactors if n == 2 else by_gauss_jordan)


@specialised
def star_factor(working: str, n: int) -> Kernel:
    """Build the kernel, which returns the first point that failed, or -1.

    `extremes` gets the least and greatest size of an inverse, the greatest condition number, and a
    bound on how far a pivot has cancelled.
    """
    real = np.dtype(working).type
    invert = _inversion(n)

    def kernel(
        table: Any,
        base_at: int,
        nz: int,
        ny: int,
        nx: int,
        incomplete: bool,
        modified: float,
        centre_at: int,
        inverses_at: int,
        sums_at: int,
        extremes: Any,
    ) -> int:
        zero, base, weight = zeros(real, n), pointer(base_at, real), real(modified)
        block, work = on_stack(n * n, real), on_stack(n * n, real)
        least, greatest, worst, cancelled = np.inf, 0.0, 0.0, 0.0
        west_step, east_step = table[_WEST, STEP_X], table[_EAST, STEP_X]
        for line in range(nz * ny):
            z, y = line // ny, line % ny
            own = shifted(pointer(inverses_at, real), line * nx * n * n)
            sums = shifted(pointer(sums_at, real), line * nx * n)
            centre, step = (
                line_of(pointer(centre_at, real), table, CENTRE, z, y),
                table[CENTRE, STEP_X],
            )
            for x in range(nx):
                for i in range(n):
                    for j in range(n):
                        own[(x * n + j) * n + i] = centre[x * step + i * n + j]
            if weight:
                _prepare_row_sums(table, z, y, nz, ny, nx, base, own, sums, weight, n, zero)
            for direction in range(4 if incomplete else 0):
                reach = reach_of(
                    table, direction, z if direction < 2 else y, nz if direction < 2 else ny
                )
                if reach < 0:
                    dz, dy = (reach, 0) if direction < 2 else (0, reach)
                    away = (dz * ny + dy) * nx
                    lower, step = line_of(base, table, direction, z, y), table[direction, STEP_X]
                    upper = line_of(base, table, direction ^ 1, z + dz, y + dy)
                    upper_step = table[direction ^ 1, STEP_X]
                    for x in range(nx):
                        _eliminate(
                            shifted(own, x * n * n),
                            shifted(lower, x * step),
                            shifted(own, (x + away) * n * n),
                            shifted(upper, x * upper_step),
                            shifted(sums, (x + away) * n),
                            weight,
                            n,
                            zero,
                        )
            west, east = line_of(base, table, _WEST, z, y), line_of(base, table, _EAST, z, y)
            wraps_at = nx - 1 if incomplete and table[_EAST, BEYOND] == WRAP else -1
            for at in range(n * n):
                block[at] = 0
            for x in range(nx):
                target = shifted(own, x * n * n)
                if x == wraps_at:
                    _eliminate(
                        target, shifted(east, x * east_step), own, west, sums, weight, n, zero
                    )
                before, norm, peak, terms = max(x - 1, 0), 0.0, 0.0, 0.0
                for j in range(n):
                    terms += abs(centre[x * step + j * n + j]) + abs(target[j * n + j])
                    right = east[before * east_step + j] if incomplete else real(0)
                    if weight:
                        right += weight * (sums[before * n + j] - right)
                    for i in range(n):
                        factor = west[x * west_step + i] * right
                        block[j * n + i] = target[j * n + i] - factor * block[j * n + i]
                for at in range(n * n):
                    target[at] = block[at]
                    norm += abs(block[at])
                if not invert(block):
                    invert_with_pivoting(target, work, n, n, zero)
                    for at in range(n * n):
                        block[at] = target[at]
                for at in range(n * n):
                    target[at] = block[at]
                    peak += abs(block[at])
                if not peak * norm < np.inf:
                    return line * nx + x
                least, greatest, worst = (
                    min(least, peak),
                    max(greatest, peak),
                    max(worst, peak * norm),
                )
                cancelled = max(cancelled, peak * (norm + terms))
        extremes[0], extremes[1], extremes[2], extremes[3] = least, greatest, worst, cancelled
        return -1

    return kernel


@subroutine
def _prepare_row_sums(
    table: Any,
    z: int,
    y: int,
    nz: int,
    ny: int,
    nx: int,
    base: Any,
    own: Any,
    sums: Any,
    weight: Any,
    n: int,
    zero: Any,
) -> None:
    """Sum a line's upper couplings, and move `weight` of those to other ranks onto `own`."""
    for x in range(nx):
        store(sums, x * n, zero)
    for direction in range(6):
        coupling, step = line_of(base, table, direction, z, y), table[direction, STEP_X]
        place, extent = (z, nz) if direction < 2 else (y, ny) if direction < 4 else (0, nx)
        first, last = 0, nx
        if direction == _EAST:
            for x in range(nx - 1):
                store(sums, x * n, load(sums, x * n, zero) + load(coupling, x * step, zero))
            place = first = nx - 1
        elif direction == _WEST:
            last = 1
        reach = reach_of(table, direction, place, extent)
        if reach > 0:
            for x in range(first, last):
                store(sums, x * n, load(sums, x * n, zero) + load(coupling, x * step, zero))
        elif reach == 0 and table[direction, BEYOND] == OTHER_RANK:
            for x in range(first, last):
                for i in range(n):
                    own[(x * n + i) * n + i] += weight * coupling[x * step + i]
