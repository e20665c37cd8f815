"""Read compressed rows into an Operator, with one row of the matrix in each thread."""

import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, or_else, programs_for
from petsctorch.kernels.multigrid import _torch as plain
from petsctorch.kernels.multigrid._operator import Operator
from petsctorch.kernels.multigrid._protocol import REACH, SparsePart
from petsctorch.kernels.small.triton_vectors import indices, program

_ROWS = 128


@or_else(plain.scatter)
def scatter(
    part: SparsePart, lines: range, planes: Tensor, operator: Operator, missed: Tensor
) -> None:
    space, links, sums = operator.space, operator.links.owned, operator.sums.owned
    n, (nx, ny, _) = operator.pattern.size, map(len, space.box)
    periods = (size * periodic for size, periodic in zip(space.sizes, space.periodic, strict=True))
    scatter_rows(
        programs_for(len(lines) * nx * n, _ROWS),
        *(sums, *sums.stride()[:3], links, *links.stride()[:3]),
        *(planes, missed, *part),
        *(lines.start * nx * n, lines.stop * nx * n, n, nx, ny, *periods),
        INNER=part.values.shape[1],
        REACH=REACH,
        B=_ROWS,
    )


@Kernel
def scatter_rows(
    sums: tl.tensor,
    sums_apart: tl.tensor,
    sums_z: tl.tensor,
    sums_y: tl.tensor,
    links: tl.tensor,
    links_apart: tl.tensor,
    links_z: tl.tensor,
    links_y: tl.tensor,
    planes: tl.tensor,
    missed: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    n: tl.tensor,
    nx: tl.tensor,
    ny: tl.tensor,
    period_x: tl.tensor,
    period_y: tl.tensor,
    period_z: tl.tensor,
    INNER: tl.constexpr,
    REACH: tl.constexpr,
    B: tl.constexpr,
) -> None:
    row = first + program() * B + indices(B)
    point, side = row // n, 2 * REACH + 1
    x, y, z = point % nx, point // nx % ny, point // nx // ny
    # Entries are counted along the row, as if its blocks had one column each.
    entry = tl.load(starts + row // INNER, row < last, other=0).to(tl.int64) * INNER
    stop = tl.load(starts + row // INNER + 1, row < last, other=0).to(tl.int64) * INNER
    left = tl.max(stop - entry)
    while left > 0:
        live = entry < stop
        column = tl.load(columns + entry // INNER, live, other=0).to(tl.int64)
        if places is None:
            other, j = column * INNER // n, column * INNER % n
            dx, dy, dz = other % nx - x, other // nx % ny - y, other // nx // ny - z
        else:
            dx = tl.load(places + 4 * column, live, other=0) - x
            dy = tl.load(places + 4 * column + 1, live, other=0) - y
            dz = tl.load(places + 4 * column + 2, live, other=0) - z
            j = tl.load(places + 4 * column + 3, live, other=0)
        dx += tl.where(2 * dx > period_x, -period_x, tl.where(2 * dx < -period_x, period_x, 0))
        dy += tl.where(2 * dy > period_y, -period_y, tl.where(2 * dy < -period_y, period_y, 0))
        dz += tl.where(2 * dz > period_z, -period_z, tl.where(2 * dz < -period_z, period_z, 0))
        is_near = (tl.abs(dx) <= REACH) & (tl.abs(dy) <= REACH) & (tl.abs(dz) <= REACH)
        offset = ((dz + REACH) * side + dy + REACH) * side + dx + REACH
        number = tl.where(is_near, offset, side * side * side) * n * n
        number += tl.where(is_near, row % n * n + j + entry % INNER, 0)

        value = tl.load(values + entry * INNER + row % INNER, live, other=0)
        live &= value != 0
        link = tl.load(planes + 2 * number, live, other=-1)
        total = tl.load(planes + 2 * number + 1, live, other=-1)
        tl.store(links + (link * links_apart + z * links_z + y * links_y + x), value, link >= 0)
        # Only this thread adds there, so the order is fixed.
        place = total * sums_apart + z * sums_z + y * sums_y + x
        tl.atomic_add(sums + place, value.to(tl.float64), total >= 0, sem="relaxed")
        tl.atomic_max(missed + number, 1 + point, live & (total < 0), sem="relaxed")
        entry, left = entry + 1, left - 1
