"""Solve along grid lines: open, periodic, or cut into segments that several ranks hold.

Let T be the lines with their ends cut loose, E the selection of the segments' end points, and C
the couplings that were cut, so that A = T + E C Eᵀ. By the Woodbury identity, A⁻¹ b is
T⁻¹ (b − E s), where

    s = C (I + G C)⁻¹ Eᵀ T⁻¹ b,    G = Eᵀ T⁻¹ E.

With the two ends at each junction taken together, I + G C is block tridiagonal itself, with one
block of twice the size per junction. A periodic line is a segment joined to itself.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from petsctorch.kernels.coefficients import FULL_KIND, added, over_grid, promoted
from petsctorch.kernels.lines._pack import (
    CONDITION,
    FAILED_AT,
    LARGEST,
    ROUNDINGS,
    SMALLEST,
    LinePack,
    Lines,
)
from petsctorch.kernels.lines._protocol import LINES
from petsctorch.kernels.narrow import narrowest_safe, storage_dtypes
from petsctorch.kernels.pivots import SLACK, clear_cancelled, limits_for


class Segments:
    """How the segments of each line meet. Here there is one, so nothing travels."""

    count = 1

    def collect(self, per_line: Tensor) -> Tensor:
        """Turn (own segments, ...) into (lines that this rank joins, count, ...)."""
        return per_line[:, None]

    def spread(self, per_segment: Tensor) -> Tensor:
        """Undo `collect`."""
        return per_segment[:, 0]


class LineSolver:
    """The factors of the lines along `axis` of points shaped `shape`, with blocks of `size`.

    Call `factor`, then `join`, then `solve`. The last two are collective among segments. A solve
    changes nothing here, so threads may share one solver.
    """

    def __init__(
        self,
        shape: Sequence[int],
        axis: int,
        size: int,
        *,
        periodic: bool = False,
        precision: str = "full",
        segments: Segments | None = None,
    ) -> None:
        self.shape, self.size, self._precision = tuple(shape), size, precision
        self.lines = Lines(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
        self._segments = segments or Segments()
        self._periodic = periodic
        self._self_coupled = periodic and shape[axis] == self._segments.count == 1
        self._joined = self._segments.count > 1 or (periodic and not self._self_coupled)
        self._junctions: _Junctions | None = None
        self.packs: list[LinePack] = []
        self._plan: tuple[int, bool, Tensor] | None = None  # what the packs were allocated for

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kernels": None}  # A module cannot be copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _kernels=LINES.pick(state["_like"], state["size"]))

    @property
    def nbytes(self) -> int:
        held = sum(pack.nbytes for pack in self.packs)
        return held + (self._junctions.nbytes if self._junctions else 0)

    def lines_by_storage(self) -> Counter[torch.dtype]:
        """Count this rank's segments in each format."""
        return Counter({pack.inverses.dtype: len(pack.lines.unique()) for pack in self.packs})

    def factor(
        self, lower: Tensor, diagonal: Tensor, upper: Tensor, roundings: Tensor | None = None
    ) -> Tensor:
        """Factor the open segments; return the first point that failed in each line that did.

        The coefficients are as in `coefficients.py`, of one dtype. They are read until
        `join` returns, and not kept. `roundings`, (lines, size), is how many they hold, if not one.
        """
        axes, n, count = len(self.shape), self.size, self.lines.count
        if self._self_coupled:
            sizes = added(added(lower.abs(), diagonal.abs(), axes, n), upper.abs(), axes, n)
            diagonal = added(added(lower, diagonal, axes, n), upper, axes, n)
            clear_cancelled(diagonal, sizes)
        self._like = diagonal.new_empty(0)
        self._kernels = LINES.pick(diagonal, n)
        self._values = [self._by_point(values) for values in (lower, diagonal, upper)]
        self._report = diagonal.new_ones((count, ROUNDINGS + 2 * n), dtype=diagonal.real.dtype)
        if roundings is not None:
            self._report[:, ROUNDINGS : ROUNDINGS + n] = roundings
        self._corners = diagonal.new_empty((count, 4, n, n)) if self._joined else None
        # The formats of the last factorisation will mostly suit this one.
        first_try = torch.zeros(count, dtype=torch.uint8, device=diagonal.device)
        self._fill(self._plan[2] if self._plan else first_try)
        return self._failed_points()

    def join(self) -> Tensor:
        """Finish the factorisation; return the first point of each line that is singular whole."""
        report = self._report
        if self._joined:
            self._junctions = self._junctions or _Junctions(self._periodic)
            outcome = self._junctions.factor(self._segments.collect(self._end_blocks()))
            outcome = self._segments.spread(outcome).real
            report[:, FAILED_AT] = outcome[:, 0] - 1
            report[:, CONDITION] *= outcome[:, 1]
        failed = self._failed_points()
        self.condition = report[:, CONDITION].clone()
        if self._precision != "full" and self._plan and not len(failed):
            largest, smallest = report[:, LARGEST], report[:, SMALLEST]
            extreme = torch.where(largest * smallest > 1, largest, smallest)
            formats = narrowest_safe(
                self._precision, self._values[1].dtype, extreme, self.condition
            )
            if not torch.equal(formats, self._plan[2]):
                self._fill(formats)
        del self._values, self._report, self._corners
        return failed

    def solve(self, b: Tensor, out: Tensor, transpose: bool) -> None:
        """Both are (rows,) or (rows, k), with any strides, and may be one tensor."""
        corrections = None
        if self._junctions:
            ends = b.new_empty((self.lines.count, 2, self.size, math.prod(b.shape[1:])))
            for pack in self.packs:
                self._kernels.solve(pack, b, None, transpose, ends)
            joined = self._junctions.solve(self._segments.collect(ends), transpose)
            corrections = self._segments.spread(joined).contiguous()
        for pack in self.packs:
            self._kernels.solve(pack, b, out, transpose, corrections)

    def in_place(self, rows: Tensor, transpose: bool) -> Callable[[], None]:
        """Return a cheaper `solve(rows, rows, transpose)`, for whole lines and until `factor`.

        It multiplies a ring's ends by an explicit inverse, and threads may not share it.
        """
        solve = self._kernels.solve
        ends = corrections = None
        steps: list[Callable[[], object]] = []
        if self._junctions:
            count, n = self.lines.count, self.size
            units = torch.eye(2 * n, dtype=rows.dtype, device=rows.device).expand(count, -1, -1)
            inverse = self._junctions.solve(units.reshape(count, 1, 2, n, 2 * n), transpose)
            ends, corrections = rows.new_empty((2, count, 2, n, 1))
            steps += [partial(solve, pack, rows, None, transpose, ends) for pack in self.packs]
            factors = (each.reshape(count, 2 * n, -1) for each in (inverse, ends))
            steps.append(partial(torch.bmm, *factors, out=corrections.view(count, 2 * n, 1)))
        steps += [partial(solve, pack, rows, rows, transpose, corrections) for pack in self.packs]

        def run() -> None:
            for step in steps:
                step()

        return run

    def _by_point(self, values: Tensor) -> Tensor:
        axes = len(self.shape)
        block = values.shape[axes:]
        if math.prod(values.shape[:axes]) == 1:
            return values.reshape(1, *block).contiguous().expand(self.lines.points, *block)
        return over_grid(values, self.shape).reshape(self.lines.points, *block).contiguous()

    def _fill(self, formats: Tensor) -> None:
        """Factor each line into the format that `formats` indexes."""
        lower, diagonal, upper = self._values
        kind = max(lower.ndim, upper.ndim) - 1
        constant = lower.stride(0) == upper.stride(0) == 0
        if not (self._plan and self._plan[:2] == (kind, constant) and self._plan[2] is formats):
            self.packs, self._plan = [], None
            for index, stored in enumerate(storage_dtypes(self._precision, diagonal.dtype)):
                if len(lines := (formats == index).nonzero()[:, 0]):
                    pack = LinePack.empty(self.lines, lines, self.size, kind, constant, stored)
                    self.packs.append(pack)
            self._plan = kind, constant, formats
        for pack in self.packs:
            self._kernels.factor(pack, lower, diagonal, upper, self._report, self._corners)

    def _failed_points(self) -> Tensor:
        positions = self._report[:, FAILED_AT]
        lines = (positions >= 0).nonzero()[:, 0]
        return self.lines.first_points(lines) + positions[lines].long() * self.lines.inner

    def _end_blocks(self) -> Tensor:
        """Return (lines, 8, n, n): the inverse's corners, the couplings past both ends, and two
        diagonals: the roundings of the last pivot, and all others of the corners."""
        assert self._corners is not None
        lower, _, upper = self._values
        first = self.lines.first_points(torch.arange(self.lines.count, device=lower.device))
        last = first + (self.lines.length - 1) * self.lines.inner
        cut = [promoted(c, 1, FULL_KIND, self.size)[:, None] for c in (lower[first], upper[last])]
        inherited, carried = self._report[:, None, ROUNDINGS:].chunk(2, 2)
        # The first end has no count of its own. A loose last end's is the length times larger.
        at_first = (carried / self.lines.length).clamp(max=limits_for(carried.dtype).cancellation)
        of_products = self.size * math.sqrt(self.lines.length)
        roundings = torch.cat([carried, inherited + at_first + of_products], 1)
        return torch.cat([self._corners, *cut, roundings.diag_embed()], 1)


class _Junctions:
    """The system for the ends. Junction j holds segment j's last point, then j + 1's first."""

    def __init__(self, periodic: bool) -> None:
        self._periodic = periodic

    @property
    def nbytes(self) -> int:
        return self._solver.nbytes + self._cut.nbytes

    def factor(self, blocks: Tensor) -> Tensor:
        """Take (lines, segments, 8, n, n); return (lines, segments, 2): failed, and condition."""
        lines, segments, _, n, _ = blocks.shape
        count = segments if self._periodic else segments - 1
        at_last, others = blocks[:, :, 6:].diagonal(dim1=-2, dim2=-1).real.unbind(2)
        blocks = blocks[:, :, :6]
        _, _, last_first, last_last, own_lower, upper = blocks[:, :count].unbind(2)
        first_first, first_last, _, _, lower, next_upper = blocks.roll(-1, 1)[:, :count].unbind(2)
        self._cut, below, middle, above = (
            blocks.new_zeros((lines, count, 2 * n, 2 * n)) for _ in range(4)
        )
        self._cut[..., :n, n:], self._cut[..., n:, :n] = upper, lower
        middle.diagonal(dim1=-2, dim2=-1).fill_(1)
        middle[..., :n, n:], middle[..., n:, :n] = last_last @ upper, first_first @ lower
        below[..., :n, :n], above[..., n:, n:] = last_first @ own_lower, first_last @ next_upper
        # A last pivot's roundings count as far as a value comes back to it across the junction.
        returning = (middle[..., :n, n:] * middle[..., n:, :n].mT).sum(3).abs()
        across = (SLACK * n * returning).clamp(max=1) * at_last[:, :count]
        roundings = (across.amax(1) + others.amax(1)).repeat(1, 2)
        if count == 1:  # Spares the storage of two couplings that lead nowhere else.
            middle += below + above if self._periodic else 0
            clear_cancelled(middle.diagonal(dim1=-2, dim2=-1), 2 * roundings[:, None])
            below = above = blocks.new_zeros(1, 1)

        self._solver = LineSolver((lines, count), 1, 2 * n, periodic=self._periodic and count > 1)
        failed = torch.cat(
            [self._solver.factor(below, middle, above, roundings), self._solver.join()]
        )
        outcome = blocks.new_zeros((lines, segments, 2))
        outcome[failed // count, :, 0] = 1
        outcome[:, :, 1] = self._solver.condition[:, None]
        return outcome

    def solve(self, ends: Tensor, transpose: bool) -> Tensor:
        """Turn the open segments' ends into s; both are (lines, segments, 2, n, k)."""
        lines, segments, _, n, columns = ends.shape
        count = self._cut.shape[1]
        # Moved on by one end, the ends pair up by junction.
        paired = ends.reshape(lines, 2 * segments, n, columns).roll(-1, 1)
        z = paired[:, : 2 * count].reshape(lines, count, 2 * n, columns)
        z = self._cut.mT @ z if transpose else z.contiguous()
        rows = z.view(lines * count * 2 * n, columns)
        self._solver.solve(rows, rows, transpose)
        s = z if transpose else self._cut @ z
        if count == segments:
            return s.view(paired.shape).roll(1, 1).view(ends.shape)
        paired[:, : 2 * count] = s.view(lines, 2 * count, n, columns)
        paired[:, 2 * count :] = 0
        return paired.roll(1, 1).view(ends.shape)
