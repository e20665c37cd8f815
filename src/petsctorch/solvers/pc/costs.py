"""Predict what each preconditioner would cost on a stencil matrix.

Iterations follow Chebyshev's bound on the stiffness that a preconditioner leaves. Times are fitted
to one core of the machine in docs/benchmarks.md, in nanoseconds for a point. Only their ratios
count, and nothing is timed, so a run repeats exactly.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from petsctorch.bridge.scalars import SCALAR
from petsctorch.solvers.mat.stencil.product import Stencil
from petsctorch.solvers.pc.base import Preconditioner
from petsctorch.solvers.pc.block_ilu import BlockILU
from petsctorch.solvers.pc.block_jacobi import BlockJacobi
from petsctorch.solvers.pc.grid import AXES
from petsctorch.solvers.pc.line.preconditioner import Line
from petsctorch.solvers.pc.multigrid.preconditioner import Multigrid
from petsctorch.solvers.survey import Survey

# What Python adds to each iteration, and what a GPU gains on a core.
_CALLS_NS, _GPU_SPEED = 40e3, 30
# At 1, rows that add up to zero would leave a zero pivot.
_MODIFIED, _OVERLAP = 0.99, 4
# Beyond these, Multigrid's kernels take long to compile.
_LARGEST_BLOCK, _LONGEST_REACH = 12, 2


class Candidate(NamedTuple):
    kind: type[Preconditioner]
    settings: tuple[tuple[str, object], ...] = ()

    def __str__(self) -> str:
        settings = (f" -pc_torch_{name} {value}" for name, value in self.settings)
        return f"petsctorch.{self.kind.__name__}{''.join(settings)}"


class Cost(NamedTuple):
    """Nanoseconds for a set-up and for an apply with its product, and the applies of a solve.

    The first set-up takes longer by `building`.
    """

    set_up: float
    apply: float
    applies: float
    building: float = 0


def costs(
    stencil: Stencil,
    survey: Survey,
    rtol: float,
    *,
    must_be_symmetric: bool,
    is_singular: bool,
    is_symmetric: bool,
) -> dict[Candidate, Cost]:
    """Return the preconditioners that suit the matrix. The result is the same on all ranks."""
    layout = stencil.layout
    ranks, is_cpu = math.prod(map(len, layout.splits)), stencil.device.type == "cpu"
    points = math.prod(layout.sizes) / ranks / (1 if is_cpu else _GPU_SPEED)
    digits = -math.log(min(max(rtol, 1e-16), 0.5))
    calls = _CALLS_NS / points
    iteration = calls + 6 * stencil.dof + 0.07 * survey.bytes_per_point
    # Only where rows have no scale of their own do their sizes show a contrast.
    contrast = math.exp(min(survey.spread, 4) ** 2 / 2) if is_symmetric else 1
    found = {}
    for candidate, set_up, apply, left in _one_level(stencil, survey, calls, must_be_symmetric):
        # Where it is nearly exact, a factorisation inherits the matrix's zero pivot.
        if candidate.kind is BlockJacobi or not (is_singular and left < 1):
            left *= min(contrast, 1 + left)
            applies = 1 + 1.3 * digits / math.acosh(1 + 1 / max(left, 1e-30))
            found[candidate] = Cost(points * set_up, points * (iteration + apply), applies)
    if suits_multigrid(stencil, survey):
        n, levels = stencil.dof, math.log2(max(layout.sizes))
        weight = max(survey.offsets / 7, 1)
        set_up = 1.2e6 * levels + points * weight * (17 * n + 18 * n**2)
        apply = 6e4 * levels * n**0.5 + points * (iteration + weight * (12 * n + 9 * n**2))
        applies = 1 + digits * ((0.35 if n == 1 else 0.5) + math.log(contrast) / 10)
        found[Candidate(Multigrid)] = Cost(set_up, apply, applies, building=4e6 * levels * n)
    return found


def suits_multigrid(stencil: Stencil, survey: Survey) -> bool:
    is_small = stencil.dof <= _LARGEST_BLOCK and survey.reach <= _LONGEST_REACH
    return is_small and not (survey.is_indefinite or SCALAR.is_complex)


def _one_level(
    stencil: Stencil, survey: Survey, calls: float, must_be_symmetric: bool
) -> Iterator[tuple[Candidate, float, float, float]]:
    """Yield each with its times for a point, and the stiffness it leaves. `calls` is Python's."""
    n, stiffness = stencil.dof, survey.stiffness
    inverting, total = 1.5 * n**2 + 0.2 * n**3, sum(stiffness)
    yield Candidate(BlockJacobi), 5 + inverting, 0.6 * n**2, total

    cut = [axis for axis, split in enumerate(stencil.layout.splits) if len(split) > 1]
    axis = max(range(len(stiffness)), key=stiffness.__getitem__)
    # Lines hold only the nearest neighbours.
    if survey.reach <= 1:
        passes = 2 if axis in cut or stencil.layout.periodic[axis] else 1
        line, left = Candidate(Line, (("axis", AXES[axis]),)), total - stiffness[axis]
        yield line, passes * (8 + 2 * inverting), passes * (4 * n + 1.2 * n**2), left
    if stencil.device.type != "cpu":
        return

    set_up, apply = 12 + 3 * inverting, 6 + 3 * n + 1.1 * n**2
    if not survey.is_plain_star:
        set_up += survey.offsets * (40 + 6 * n**2)
        apply += survey.offsets * (0.5 + 0.5 * n**2)
    # On an endless grid, the pivot and the dropped fill of ILU(0) are known.
    products = np.outer(stiffness, stiffness) * survey.crossing
    pivot = (1 + total + math.sqrt(max((1 + total) ** 2 - 4 * products.trace(), 0))) / 2
    fill = float(max(products.sum() - products.trace(), 0) / pivot)
    # What couples both ways across the ranks' borders is dropped too.
    lost = sum(2 * s / (20 + math.sqrt(s)) for s in 2 * products.diagonal()[cut] ** 0.5)
    yield Candidate(BlockILU), set_up, apply, 0.6 * fill + lost
    if survey.is_monotone:
        modified = (("modified", _MODIFIED),)
        left = 0.4 * math.sqrt(fill) * fill / (1 + fill) + 0.006 * fill
        yield Candidate(BlockILU, modified), 1.2 * set_up, apply, left + lost
        if cut and not must_be_symmetric:
            widened = Candidate(BlockILU, (*modified, ("overlap", _OVERLAP)))
            set_up, apply = 1.5 * set_up + 50 * calls, 1.2 * apply + 2 * calls
            yield widened, set_up, apply, left + lost / _OVERLAP
