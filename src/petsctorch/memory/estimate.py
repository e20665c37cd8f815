"""Estimate a structured grid's memory per rank before the job runs. Needs no PETSc or MPI."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from petsctorch.runtime import partition

_MOST_RANKS = 100_000
_DMDA_FIXED_BYTES = 24_000


@dataclass(frozen=True)
class MemoryEstimate:
    """Estimated bytes on the fullest rank, without the imports that every rank also pays for.

    `plain` is one DMDA with a global and a local Vec for each field; `light` is a Grid with a
    Field for each. The other sizes are those of single objects.
    """

    proc_sizes: tuple[int, ...]
    owned: tuple[int, ...]
    dmda: int
    global_vec: int
    local_vec: int
    field: int
    plain: int
    light: int
    index_bytes: int


def dmda_bytes(ghosted_points: int, index_bytes: int) -> int:
    """Return what a DMDA holds, at any dof: six of PETSc's integers for each point."""
    return _DMDA_FIXED_BYTES + 6 * index_bytes * ghosted_points


def memory_estimate(
    sizes: int | Iterable[int],
    *,
    ranks: int = 1,
    dof: int = 1,
    ghost: int = 1,
    fields: int = 1,
    periodic: bool | Iterable[bool] = False,
    scalar_bytes: int = 8,
    index_bytes: int | None = None,
) -> MemoryEstimate:
    """Estimate the memory per rank of `fields` arrays on a grid of `sizes` points, in (x, y, z).

    PETSc's integers take `index_bytes`: by default 4, or 8 if the grid is too large for that.
    """
    sizes = partition.grid_sizes(sizes)
    wraps = partition.periodic_axes(periodic, len(sizes))
    for name, value in {"dof": dof, "fields": fields, "scalar_bytes": scalar_bytes}.items():
        partition.whole_number(name, value, 1)
    unknowns = math.prod(sizes) * int(dof)
    if index_bytes is None:
        index_bytes = 4 if unknowns < 2**31 else 8
    if unknowns.bit_length() >= 8 * partition.whole_number("index_bytes", index_bytes, 1):
        raise ValueError(f"{unknowns:,} unknowns are too many for indices of {index_bytes} bytes")
    partition.whole_number("ghost", ghost, 0)
    if partition.whole_number("ranks", ranks, 1) > _MOST_RANKS:
        raise ValueError(f"the estimate goes up to {_MOST_RANKS:,} ranks, not {ranks:,}")
    ownership = partition.partition(sizes, ranks)
    partition.require_room_for_ghosts(ownership, wraps, ghost)

    owned = tuple(map(max, ownership))
    # A Field has ghosts on every side. A DMDA has none beyond an edge that does not wrap.
    with_ghosts = math.prod(
        max(n + ghost * (2 if wrap else (i > 0) + (i < len(axis) - 1)) for i, n in enumerate(axis))
        for axis, wrap in zip(ownership, wraps, strict=True)
    )
    point = dof * scalar_bytes
    dmda = dmda_bytes(with_ghosts, index_bytes)
    global_vec, local_vec = point * math.prod(owned), point * with_ghosts
    field = point * math.prod(n + 2 * ghost for n in owned)
    return MemoryEstimate(
        proc_sizes=tuple(map(len, ownership)),
        owned=owned,
        dmda=dmda,
        global_vec=global_vec,
        local_vec=local_vec,
        field=field,
        plain=dmda + fields * (global_vec + local_vec),
        light=fields * field,
        index_bytes=index_bytes,
    )
