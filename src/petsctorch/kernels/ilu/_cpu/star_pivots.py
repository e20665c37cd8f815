"""Judge the pivots of a star stencil's finished factors, as `_pivots.py` describes."""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, specialised
from petsctorch.codegen.cpu.lanes import on_stack, pointer, shifted
from petsctorch.kernels.ilu._cpu.pivots import add_source, passes
from petsctorch.kernels.ilu._cpu.star_sweeps import (
    BEYOND,
    CENTRE,
    OTHER_RANK,
    STEP_X,
    line_of,
    reach_of,
)


@specialised
def first_singular_point(working: str, n: int) -> Kernel:
    """Build the kernel. It takes `star_factor`'s arguments, and returns a point or -1."""
    real = np.dtype(working).type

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
        roundings_at: int,
        limits: Any,
    ) -> int:
        base, inverses = pointer(base_at, real), pointer(inverses_at, real)
        sums, roundings = pointer(sums_at, real), pointer(roundings_at, real)
        given, taken, sources = on_stack(n * n, real), on_stack(n * n, real), on_stack(2 * n, real)
        for i in range(2 * n):
            sources[i] = 0
        for line in range(nz * ny):
            z, y = line // ny, line % ny
            centre = line_of(pointer(centre_at, real), table, CENTRE, z, y)
            for x in range(nx):
                point = line * nx + x
                for i in range(n):
                    for j in range(n):
                        given[j * n + i] = centre[x * table[CENTRE, STEP_X] + i * n + j]
                        taken[j * n + i] = 0
                for direction in range(6 if incomplete else 0):
                    axis = direction >> 1
                    place, extent = (z, nz) if axis == 0 else (y, ny) if axis == 1 else (x, nx)
                    reach = reach_of(table, direction, place, extent)
                    lower = shifted(
                        line_of(base, table, direction, z, y), x * table[direction, STEP_X]
                    )
                    if reach < 0:
                        dz, dy, dx = reach * (axis == 0), reach * (axis == 1), reach * (axis == 2)
                        other = point + (dz * ny + dy) * nx + dx
                        upper = line_of(base, table, direction ^ 1, z + dz, y + dy)
                        inverse = shifted(inverses, other * n * n)
                        for j in range(n):
                            right = upper[(x + dx) * table[direction ^ 1, STEP_X] + j]
                            if modified:
                                right += modified * (sums[other * n + j] - right)
                            for i in range(n):
                                taken[j * n + i] += lower[i] * inverse[j * n + i] * right
                            part = lower[j] * inverse[j * n + j] * right
                            add_source(sources, n, j, part, roundings[other * n + j])
                    elif reach == 0 and table[direction, BEYOND] == OTHER_RANK:
                        for i in range(n):
                            taken[i * n + i] -= modified * lower[i]
                own, carried = shifted(inverses, point * n * n), shifted(roundings, point * n)
                if not passes(own, given, taken, sources, carried, n, limits):
                    return point
        return -1

    return kernel
