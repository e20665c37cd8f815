"""Random grids, and values that name their own place."""

import math

import numpy as np
from hypothesis import strategies as st


@st.composite
def grid_arguments(draw, ranks, least=1):
    """Draw Grid's arguments, split unevenly so that each rank has `least` points or more."""
    dim = draw(st.integers(1, 3))
    proc_sizes = [1] * dim
    left, factor = ranks, 2
    while left > 1:
        if left % factor:
            factor += 1
        else:
            proc_sizes[draw(st.integers(0, dim - 1))] *= factor
            left //= factor
    counts = st.integers(max(1, least), least + 3)
    ownership = [[draw(counts) for _ in range(n)] for n in proc_sizes]
    return {
        "sizes": [sum(axis) for axis in ownership],
        "periodic": [draw(st.booleans()) for _ in range(dim)],
        "ownership_ranges": ownership,
    }


def numbered(grid, dof):
    """Return this rank's part of a global array whose entries count from 1."""
    whole = np.arange(1.0, math.prod(grid.sizes) * dof + 1)
    return whole.reshape(*grid.sizes[::-1], dof)[grid.slices]
