"""Block Jacobi with Chebyshev's weights, for a level whose links are alike along all axes.

A sweep is a few stages x ← x + ω (D⁻¹ (b − L x) − x), for the points' blocks D and the links L.
Each runs on a box that is one reach narrower than the last one's. So a sweep needs one exchange
of deep ghosts, and its stages can follow each other through the cache.
"""

import dataclasses
import math
from collections.abc import Callable

import torch

from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.program import FLAG
from petsctorch.kernels.dense import invert_in_any_units
from petsctorch.kernels.multigrid._formulas import Kernels, Reader, Results, bind, bind_each
from petsctorch.kernels.multigrid._operator import Entries, Operator, Pattern, remainder, residual
from petsctorch.kernels.multigrid._planes import (
    Planes,
    Points,
    Source,
    Step,
    Triple,
    in_planes,
    shape_of,
)
from petsctorch.kernels.pages import allocate

# For each number of stages, the ratio of the largest to the smallest eigenvalue that they damp.
_DAMPED_RANGE = {2: 5.0, 4: 12.0}
# Rounding to float32 counts as much as the root of the condition number, times any cancellation in
# a point's block. At this product it is a few percent of the error.
_MOST_AMPLIFIED, _LARGEST_INVERSE = 1e6, 1e20


class PointFactors:
    """What the sweeps on a level share: the blocks' inverses, and the stages' `weights`."""

    def __init__(self, operator: Operator, *, is_symmetric: bool) -> None:
        self.operator, space, pattern = operator, operator.space, operator.pattern
        # More pay where a cycle would be weak: in 3D, at fourth order, and with cross links.
        is_hard = max(pattern.reach) > 1 or any(key.row != key.column for key in pattern.links)
        self.stages = 4 if is_hard or (len(space.axes), pattern.size) == (3, 1) else 2
        self.pattern = dataclasses.replace(pattern, folded=is_symmetric)
        deep = self.ghosts_for(self.stages)
        self.widths = tuple(
            deep[a] if space.has_neighbours(a) else max(pattern.reach[a], pattern.margins(space)[a])
            for a in range(3)
        )
        n, dtype = pattern.size, operator.links.data.dtype
        # A stiff reaction's slow part would not survive float32.
        self._inverses = space.planes(n * n, self.widths, dtype if n == 1 else torch.float64)
        self._planes = [pattern.link_planes[key] for key in self.pattern.link_planes]
        self._deep_links: Planes | None = None
        if self._inverses.exchanges:
            self._deep_links = space.planes(len(self._planes), self.widths, dtype)
        self.weights = torch.empty(self.stages, dtype=torch.float32, device=space.device)
        self._narrow_inverses: Planes | None = None
        self._write_narrow = Kernels()
        self._write_centres: Boxwise | None = None
        if all(box := space.box):
            ratios = torch.empty((1, *shape_of(box)), dtype=torch.float32, device="meta")
            sources = operator.at(box) | {"links": self._own_links(box)}
            sources |= {"centres": self._inverses.at(box), "ratio": in_planes(ratios)}
            self._write_centres = bind(_centres, self.pattern, **sources)

    @property
    def nbytes(self) -> int:
        return sum(
            each.data.nbytes
            for each in (self._inverses, self._narrow_inverses, self._deep_links)
            if each
        )

    def factor(self, largest: Callable[[float], float]) -> bool:
        """Say whether all blocks have an inverse. Collective: `largest` is over the ranks."""
        n, ratio = self.pattern.size, 0.0
        if self._write_centres:
            ratios = allocate(shape_of(self.operator.space.box), torch.float32, self.weights.device)
            self._write_centres(ratio=ratios)
            ratio = float(ratios.amax())
            blocks = self._inverses.owned.unflatten(0, (n, n)).permute(2, 3, 4, 0, 1)
            if n > 1:
                # Reactions raise the diagonal, but leave what they conserve to the links.
                ratio = max(ratio, 1) if invert_in_any_units(blocks) else math.inf
        ratio = largest(ratio if math.isfinite(ratio) else math.inf)
        if ratio == math.inf:
            return False
        self._inverses.exchange()
        if self._deep_links:
            for copy, plane in zip(self._deep_links.owned, self._planes, strict=True):
                copy.copy_(self.operator.links.owned[plane])
            self._deep_links.exchange()
        # Gershgorin's bounds on the spectrum of D⁻¹ A.
        top = 1 + ratio
        bottom = max(1 - ratio, top / _DAMPED_RANGE[self.stages])
        angles = (math.pi * (at + 0.5) / self.stages for at in range(self.stages))
        roots = ((top + bottom + (top - bottom) * math.cos(angle)) / 2 for angle in angles)
        self.weights.copy_(self.weights.new_tensor([1 / root for root in roots]))
        return True

    def narrow(self) -> bool:
        """Make ready for vectors in float32, and say whether this rank's rows would bear them.

        Collective, after each `factor`.
        """
        space, pattern = self.operator.space, self.pattern
        most = _MOST_AMPLIFIED / max(map(pow, space.sizes, pattern.reach))
        if pattern.size == 1 or most < 1:
            return most >= 1
        if not self._narrow_inverses:
            self._narrow_inverses = space.planes(pattern.size**2, self.widths, torch.float32)
            if all(box := space.box):
                sources = self.operator.at(box) | {"links": self._own_links(box)}
                sources |= {"wide": self._inverses.at(box), "out": self._narrow_inverses.at(box)}
                sources["most"] = in_planes(self.weights.new_tensor([most]))
                self._write_narrow.append(bind(_narrowed, pattern, **sources))
        is_unfit = self._write_narrow()
        self._narrow_inverses.exchange()
        return not is_unfit

    def ghosts_for(self, stages: int) -> Triple:
        """Return the ghosts from which so many stages leave those that coarsening reads."""
        margins = self.pattern.margins(self.operator.space)
        return tuple(
            stages * reach + more for reach, more in zip(self.pattern.reach, margins, strict=True)
        )

    def at(self, points: Points, dtype: torch.dtype) -> dict[str, Source]:
        links = self._deep_links.at(points) if self._deep_links else self._own_links(points)
        inverses = self._inverses if dtype == torch.float64 else self._narrow_inverses
        return {"links": links, "inverses": (inverses or self._inverses).at(points)}

    def _own_links(self, points: Points) -> Source:
        """Of symmetric links only half are read, although the finest level has all."""
        return self.operator.links.at(points).renumbered(lambda n, at: (self._planes[n], at))


class PointSmoother:
    """A level's vectors of `dtype`, and the steps that relax `x`. Those are collective.

    After them the first ghosts of `x` or `residual` need no exchange.
    """

    periods = (1, 1)

    def __init__(self, factors: PointFactors, dtype: torch.dtype) -> None:
        self._factors, self._space, self._pattern = factors, factors.operator.space, factors.pattern
        self.x, self.b, self.residual = (
            self._space.planes(self._pattern.size, factors.widths, dtype) for _ in range(3)
        )
        self._fill_x, self._fill_b = self.x.exchanges, self.b.exchanges
        self.x.exchanges = self.residual.exchanges = []
        self._bound: dict[object, Boxwise] = {}

    @property
    def nbytes(self) -> int:
        return 3 * self.x.data.nbytes

    def is_settled(self, point: Triple) -> bool:
        return False

    def before(self, sweeps: int, transpose: bool, *, from_zero: bool) -> list[Step]:
        if not all(self._space.box):
            return []
        if from_zero and sweeps == 1:
            steps = self._fill_b + self._sweep(transpose, from_zero=True, spare=1)
        else:
            steps = self._fill_b + self._sweep(transpose, from_zero=True) if from_zero else []
            steps += self.after(sweeps - from_zero, transpose) + self._fill_x
        points, pattern = self._space.grown(self._factors.ghosts_for(0)), self._pattern
        sources = self._sources_at(points, self.x) | {"out": self.residual.at(points)}
        if pattern.size == 1:
            kernels = Kernels([bind(_scalar_residual, pattern, transpose, **sources)])
        else:
            sources["sums"] = self._factors.operator.sums.at(points)
            kernels = bind_each(pattern.size, residual, pattern, transpose, **sources)
        return [*steps, self._space.layered(kernels, points, pattern.reach)]

    def after(self, sweeps: int, transpose: bool) -> list[Step]:
        if not (sweeps and all(self._space.box)):
            return []
        return (self._fill_x + self._sweep(transpose, from_zero=False)) * sweeps

    def _sweep(self, transpose: bool, *, from_zero: bool, spare: int = 0) -> list[Step]:
        """Leave the ghosts that `spare` more stages need. The two vectors take turns."""
        stages, steps = self._factors.stages, list[Step]()
        for stage in range(stages):
            points = self._space.grown(self._factors.ghosts_for(stages - 1 - stage + spare))
            kernel = self._stage(points, stage % 2, transpose, from_zero and not stage)
            kernel = kernel.moved({"weight": stage})
            steps.append(self._space.layered([kernel], points, self._pattern.reach))
        return steps

    def _stage(self, points: Points, turn: int, transpose: bool, from_zero: bool) -> Boxwise:
        if (key := (points, turn, transpose, from_zero)) not in self._bound:
            old, new = (self.residual, self.x) if turn else (self.x, self.residual)
            sources = self._sources_at(points, old) | {"weight": in_planes(self._factors.weights)}
            self._bound[key] = bind(
                _stage, self._pattern, transpose, from_zero, out=new.at(points), **sources
            )
        return self._bound[key]

    def _sources_at(self, points: Points, x: Planes) -> dict[str, Source]:
        return self._factors.at(points, x.data.dtype) | {"x": x.at(points), "b": self.b.at(points)}


def _centres(read: Reader, pattern: Pattern) -> Results:
    """Return the blocks, or a scalar's inverse, and the largest share of links to the diagonal."""
    entries, n, ratio = Entries(read, pattern), pattern.size, read.zero
    for i in range(n):
        share = read.total(map(abs, entries.links(i, i).values())) / abs(entries.centre(i, i))
        ratio = share.call("maximum", ratio) if pattern.offsets[i, i] else ratio
    if n == 1:
        return {("centres", 0): 1 / entries.centre(0, 0), ("ratio", 0): ratio}
    blocks = {("centres", i * n + j): entries.centre(i, j) for i in range(n) for j in range(n)}
    return blocks | {("ratio", 0): ratio}


def _narrowed(read: Reader, pattern: Pattern) -> Results:
    entries, n = Entries(read, pattern), pattern.size
    inverses = {("out", at): read("wide", at) for at in range(n * n)}
    faults = [abs(read("wide", i * n + i) * entries.centre(i, i)) > read("most") for i in range(n)]
    faults.append(read.total(map(abs, inverses.values())) > _LARGEST_INVERSE)
    return inverses | {(FLAG, 0): read.total(faults)}


def _stage(read: Reader, pattern: Pattern, transpose: bool, from_zero: bool) -> Results:
    n, results = pattern.size, {}
    sides = [
        read("b", i) if from_zero else remainder(read, pattern, transpose, i) for i in range(n)
    ]
    for i in range(n):
        row = (read("inverses", j * n + i if transpose else i * n + j) for j in range(n))
        solved = read.total(entry * side for entry, side in zip(row, sides, strict=True))
        old = read.zero if from_zero else read("x", i)
        results["out", i] = old + read("weight") * (solved - old)
    return results


def _scalar_residual(read: Reader, pattern: Pattern, transpose: bool) -> Results:
    """The diagonal is the one that the stages invert, or the cycle would not be symmetric."""
    return {("out", 0): remainder(read, pattern, transpose, 0) - read("x") / read("inverses")}
