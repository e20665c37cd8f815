"""Where the CPU's kernel keeps the last few rows of each field.

At each step along a tile's rows, every stage computes one row: as far ahead of the result's as its
box reaches. So a row is read a fixed number of steps after it is written, and a ring of that many
rows holds all that is still needed.
"""

import sys
from typing import NamedTuple

from petsctorch.claw.sweeps.stages import Schedule, Stage
from petsctorch.claw.sweeps.stencil import Read, moved
from petsctorch.codegen.cpu.values import Kind

LANES = Kind.native("float64").width
# Rows are a multiple of this long, and one cache line more, to fall into different sets of it.
_CELLS, _LINE = 128, 8
# A cut across a halo costs a copy of q, which is worse than rings that fill the second-level cache.
_MOST_ENTRIES, _MOST_CELLS = 3 << 16, 4096
# The rows in a tile's plane, if whole planes must be kept.
_ROWS = 30


class Ring(NamedTuple):
    """`depth` rows of `size` entries, after `start` entries of other rings."""

    start: int
    depth: int
    size: int


class Layout:
    """The rings of a schedule.

    Attributes:
        inner, outer: The axes across x, in the order of their loops.
        rows: The steps from one plane to the next.
        pitch: The cells in a row of one entry.
        most: The largest tile.
        homes: The ring of each (field, entry) that is read, and its place there.
        size: That of the workspace.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.margins = {s.name: s.margins for s in schedule.stages} | dict(schedule.sources)
        halo = schedule.reach.widths()
        self.inner, self.outer = (2, 1) if halo[2] and not halo[1] else (1, 2)
        self.rows = _ROWS
        # The result goes through a row too, and entries that nobody reads go nowhere else.
        depths = {(s.name, entry): 1 for s in schedule.stages for entry in range(s.size)}
        for stage in schedule.stages:
            for read in (read for _, reads in stage.reads for read in reads):
                depth = max(self.age(stage, read) + 1, depths.get(read[:2], 0))
                depths[read[:2]] = depth
        groups: dict[tuple[str, int], list[int]] = {}
        for (field, entry), depth in sorted(depths.items()):
            groups.setdefault((field, depth), []).append(entry)
        self.homes: dict[tuple[str, int], tuple[Ring, int]] = {}
        # Vectors at the ends of a row reach beyond it, into lanes whose results are dropped.
        start = 1
        for (field, depth), entries in groups.items():
            ring = Ring(start, depth, len(entries))
            self.homes |= {(field, entry): (ring, at) for at, entry in enumerate(entries)}
            start += depth * len(entries)
        cells = min(_MOST_ENTRIES // start, _MOST_CELLS) if halo[0] and schedule.in_place else 0
        self.pitch = max(cells - cells % _CELLS, _CELLS) + _LINE
        self.size = (start + 1) * self.pitch
        rows = self.rows - halo[1] if halo[1] and halo[2] else sys.maxsize
        self.most = self.pitch - halo[0], rows, sys.maxsize

    def age(self, stage: Stage, read: Read) -> int:
        """Return the steps since the row that a stage reads was written."""
        lag = moved(self.margins[read.field].upper, moved(stage.margins.upper, read.offset), -1)
        return lag[self.outer] * self.rows + lag[self.inner]
