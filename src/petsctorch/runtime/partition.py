"""Share a structured grid among ranks as a DMDA does. Needs neither MPI nor PETSc.

Tuples are in (x, y, z) order.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

# For each axis, the number of points that each rank along it owns.
Ownership = tuple[tuple[int, ...], ...]

AXIS_NAMES = "xyz"
_DECIDE = -1  # PETSc.DECIDE


def whole_number(name: str, value: Any, least: int) -> int:
    """Return `value` as an int, or raise an error that names it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def grid_sizes(sizes: int | Iterable[int]) -> tuple[int, ...]:
    """Return the points along each of 1 to 3 axes as a tuple; a bare number means one axis."""
    listed = tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)
    if not 1 <= len(listed) <= 3:
        raise ValueError(f"sizes must have 1 to 3 entries, not {len(listed)}: {sizes!r}")
    return tuple(whole_number("each of sizes", size, 1) for size in listed)


def periodic_axes(periodic: Any, dim: int) -> tuple[bool, ...]:
    """Return whether each axis wraps, given that for all or for each."""
    flags = tuple(periodic) if isinstance(periodic, Iterable) else (periodic,) * dim
    if len(flags) != dim or any(flag not in (False, True) for flag in flags):
        raise ValueError(f"periodic must be True, False or {dim} of those, not {periodic!r}")
    return tuple(map(bool, flags))


def split_evenly(size: int, parts: int) -> tuple[int, ...]:
    """Return `parts` counts that sum to `size`; the first ones take the remainder."""
    share, remainder = divmod(size, parts)
    return (share + 1,) * remainder + (share,) * (parts - remainder)


def process_grid(
    sizes: Sequence[int], ranks: int, proc_sizes: Sequence[int | None] | None = None
) -> tuple[int, ...]:
    """Return the ranks along each axis; None or -1 in `proc_sizes` leaves an axis open."""
    asked = (None,) * len(sizes) if proc_sizes is None else tuple(proc_sizes)
    if len(asked) != len(sizes):
        raise ValueError(f"proc_sizes {asked} must have one entry for each of sizes {sizes}")
    counts = [0 if n in (None, _DECIDE) else whole_number("proc_sizes", n, 1) for n in asked]
    left, remainder = divmod(ranks, math.prod(n for n in counts if n))
    if remainder or (all(counts) and left != 1):
        raise ValueError(f"proc_sizes {asked} cannot be made from {ranks} rank(s)")

    # The parts should be near cubes. The rounding and the tie-break are PETSc's, to the letter.
    open_axes = [axis for axis, n in enumerate(counts) if not n]
    if len(open_axes) == 3:
        nx, ny, nz = sizes
        counts[1] = _divisor_near(ranks, (float(ny) * ny * ranks / (float(nz) * nx)) ** (1 / 3))
        left //= counts[open_axes.pop(1)]
    if len(open_axes) == 2:
        a, b = open_axes
        counts[a] = _divisor_near(left, math.sqrt(sizes[a] * left / sizes[b]))
        counts[b] = left // counts[a]
        if sizes[a] > sizes[b] and counts[a] < counts[b]:
            counts[a], counts[b] = counts[b], counts[a]
    elif open_axes:
        counts[open_axes[0]] = left
    return tuple(counts)


def _divisor_near(number: int, wanted: float) -> int:
    start = min(number, max(1, int(wanted + 0.5)))
    return next(divisor for divisor in range(start, 0, -1) if number % divisor == 0)


def partition(
    sizes: tuple[int, ...],
    ranks: int,
    proc_sizes: Sequence[int | None] | None = None,
    ownership_ranges: Sequence[Sequence[int]] | None = None,
) -> Ownership:
    """Return the checked `ownership_ranges`, or those that a DMDA would choose."""
    if not isinstance(proc_sizes, Iterable | None):
        raise TypeError(f"proc_sizes must list the ranks along each axis, not be {proc_sizes!r}")
    if ownership_ranges is not None:
        given = _checked_ownership(sizes, ranks, ownership_ranges)
        counts = tuple(map(len, given))
        if proc_sizes is not None and (
            len(proc_sizes) != len(counts)
            or any(n not in (None, _DECIDE, m) for n, m in zip(proc_sizes, counts, strict=True))
        ):
            raise ValueError(f"proc_sizes is {proc_sizes}, but ownership_ranges implies {counts}")
        return given
    counts = process_grid(sizes, ranks, proc_sizes)
    for name, size, count in zip(AXIS_NAMES, sizes, counts, strict=False):
        if size < count:
            raise ValueError(
                f"a grid of sizes {sizes} is too small for {ranks} ranks: {count} of them would "
                f"share {size} point(s) along {name}; use fewer ranks or other proc_sizes"
            )
    return tuple(map(split_evenly, sizes, counts))


def _checked_ownership(sizes: tuple[int, ...], ranks: int, ranges: Sequence[Any]) -> Ownership:
    if len(ranges) != len(sizes) or not all(isinstance(axis, Iterable) for axis in ranges):
        raise ValueError(
            f"ownership_ranges must list the ranks' point counts for each of {len(sizes)} axes, "
            f"not {ranges!r}"
        )
    given = tuple(tuple(whole_number("each ownership range", n, 1) for n in a) for a in ranges)
    for name, size, counts in zip(AXIS_NAMES, sizes, given, strict=False):
        if sum(counts) != size:
            raise ValueError(f"ownership_ranges along {name} sum to {sum(counts)}, not to {size}")
    if (parts := math.prod(map(len, given))) != ranks:
        raise ValueError(f"ownership_ranges describe {parts} part(s) for {ranks} rank(s)")
    return given


def require_room_for_ghosts(ownership: Ownership, periodic: Sequence[bool], ghost: int) -> None:
    """Raise ValueError if some rank's ghosts would reach past its nearest neighbour."""
    for name, counts, wraps in zip(AXIS_NAMES, ownership, periodic, strict=False):
        if (wraps or len(counts) > 1) and min(counts) < ghost:
            raise ValueError(
                f"the grid is too small for ghost width {ghost}: along {name}, {sum(counts)} "
                f"point(s) on {len(counts)} rank(s) leave a rank only {min(counts)}"
            )
