"""What the terms of each row of a Jacobian would come to if none cancelled."""

import contextlib
import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from petsctorch.codegen.backends import forced
from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.graph import Graph
from petsctorch.codegen.program import Program
from petsctorch.codegen.terms import Term
from petsctorch.grid.grid import Grid
from petsctorch.models.pde.compiled import SMALLEST_CORE
from petsctorch.models.pde.setting import Entry

# A step along an axis, which leaves the domain from some cells.
Step = tuple[int, int]


def write_row_sizes(
    grid: Grid,
    entries: Mapping[Entry, Tensor],
    sizes: Tensor,
    residual: Tensor,
    out: Tensor,
    *,
    over_diagonal: bool = False,
) -> None:
    """Write |entries| `sizes` + |`residual`|, as (cells, n). Not collective.

    With `over_diagonal` that is divided by the diagonal's size, and is 0 where it cannot be.
    """
    moves = {(axis, by) for offset, _, _ in entries for axis, by in enumerate(offset) if by}
    steps = tuple(sorted((axis, by) for axis, by in moves if not grid.periodic[axis]))
    lines, stays = out.new_empty(len(steps), max(grid.shape)), []
    for line, (axis, by) in zip(lines, steps, strict=True):
        cells = grid.slices[grid.dim - 1 - axis]
        reached = torch.arange(cells.start + by, cells.stop + by, device=out.device)
        own = line[: len(reached)].copy_((reached >= 0) & (reached < grid.sizes[axis]))
        stays.append(own.view(-1, *[1] * axis))
    views = {"entries": list(entries.values()), "stays": stays, "sizes": sizes.unbind()}
    for name, values in (("residual", residual), ("out", out)):
        views[name] = values.view(*grid.shape, -1).unbind(-1)
    is_small = math.prod(grid.shape) < SMALLEST_CORE
    with forced("torch") if is_small else contextlib.nullcontext():
        Boxwise(_program(tuple(entries), steps, len(sizes), over_diagonal), views)()


@functools.lru_cache
def _program(
    entries: tuple[Entry, ...], steps: tuple[Step, ...], n: int, over_diagonal: bool
) -> Program:
    graph = Graph()
    counts = {"entries": len(entries), "stays": len(steps), "sizes": n, "residual": n}
    inputs = {name: [graph.input() for _ in range(count)] for name, count in counts.items()}
    values, stays, sizes, residual = ([Term(graph, at) for at in each] for each in inputs.values())
    rows, diagonal = list(map(abs, residual)), {}
    for (offset, row, column), value in zip(entries, map(abs, values), strict=True):
        if row == column and not any(offset):
            diagonal[row] = value
        for step in set(steps) & set(enumerate(offset)):
            value = stays[steps.index(step)].where(value, 0)
        rows[row] += value * sizes[column]
    if over_diagonal:
        rows = [each / diagonal[row] for row, each in enumerate(rows)]
        rows = [each.is_finite().where(each, 0) for each in rows]
    return Program(graph, inputs, {"out": [each.node for each in rows]})
