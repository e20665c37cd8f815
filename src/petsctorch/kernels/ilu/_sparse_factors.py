"""Block ILU(0) and symmetric block Gauss-Seidel, factored once and applied often.

Both are M = (D + L) D⁻¹ (D + U). Gauss-Seidel takes the matrix's own blocks. ILU(0) changes D, and
changes L and U only where three rows are all coupled to each other. A star stencil has no such
rows, so couplings that are diagonal, as diffusion's are, stay diagonal and are stored as such.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from petsctorch.kernels.coefficients import FULL_KIND, SCALAR_KIND, Term
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.ilu._protocol import SWEEPS
from petsctorch.kernels.ilu._row_order import RowOrder
from petsctorch.kernels.ilu._split_rows import (
    Pattern,
    Segment,
    SplitRows,
    add_to_diagonal,
    split_stencil,
    unfilled,
)
from petsctorch.kernels.narrow import ADAPTIVE_TOLERANCE, narrowest_safe, storage_dtypes
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.pivots import limits_for

# Rows choose their storage in groups. Each change of dtype costs a sweep another call.
_MOST_GROUPS = 64
_LEAST_GROUP_ROWS = 16


class SparseFactors:
    """The factors of matrices that share one pattern of blocks of `size`.

    `modified` is the share of the dropped entries that ILU(0) adds to their row's diagonal block.
    An update raises SingularBlockError for the first block row that is singular, even if only to
    rounding, or not finite.
    """

    def __init__(
        self,
        size: int,
        like: Tensor,
        *,
        incomplete: bool,
        colours: bool,
        precision: str,
        modified: float = 0,
    ) -> None:
        self.size = size
        self.kind = SCALAR_KIND
        self._incomplete, self._colours, self._precision = incomplete, colours, precision
        self._modified = modified
        self._kernels = SWEEPS.pick(like, size)
        self._careful = False  # Well-conditioned rows are spared the test of `_pivots.py`.
        self._pattern: Pattern | None = None
        self._order: RowOrder | None = None
        self._wide: SplitRows | None = None  # Kept only while the factors lie in it.
        self._segments: list[Segment] = []
        self._plan: Any = None
        self._work = like.new_empty(0)

    def update_from_rows(
        self, starts: Tensor, columns: Tensor, values: Tensor, outside: Sequence[Tensor] = ()
    ) -> None:
        """Factor compressed rows of (count, s, s) blocks stored by columns; s divides `size`.

        `outside` is three such arrays for other ranks' columns, which only `modified` uses.
        """

        def read(kind: int, spare: SplitRows | None) -> SplitRows:
            if self._pattern is None:
                self._pattern = self._kernels.block_pattern(
                    starts, columns, self.size // values.shape[1]
                )
            # A kind that does not hold is mostly found out in the first rows.
            while True:
                rows = unfilled(self._pattern, self.size, kind, values, spare)
                if self._kernels.split(starts, columns, values, rows):
                    break
                kind += 1
            if outside and self._modified:
                add_to_diagonal(rows.diagonal, outside, self._modified)
            return rows

        self._update(read)

    def update_from_terms(self, terms: Sequence[Term], shape: tuple[int, ...]) -> None:
        """Factor the stencil of terms on a (z, y, x) array of blocks, which is their source 0."""
        terms = [
            Term(self._modified * t.coefficient, t.target, 0, t.target) if t.source else t
            for t in terms
            if self._modified or not t.source
        ]
        self._update(lambda kind, spare: split_stencil(terms, shape, self.size, kind, spare))

    def _update(self, read: Callable[[int, SplitRows | None], SplitRows]) -> None:
        spare, self._wide, self._plan, self._segments = self._wide, None, None, []
        rows = self._ordered(read(self.kind, spare))
        sizes = self._factor(rows)
        if sizes is None:  # The elimination reaches the couplings, and fills them.
            rows = self._ordered(read(FULL_KIND, None))
            sizes = self._factor(rows)
        self.kind = rows.kind
        peak, condition = sizes
        worst = float(condition.max()) if len(condition) else 0
        was_careful, self._careful = self._careful, not worst < limits_for(peak.dtype).cancellation
        if self._careful and not was_careful:
            self._wide = rows if self._order is None else None
            self._update(read)
            return
        if not worst < math.inf:
            first = int(condition.isfinite().logical_not_().byte().argmax())
            raise SingularBlockError(
                [first if self._order is None else int(self._order.order[first])]
            )
        self._store(rows, peak, condition)

    def _factor(self, rows: SplitRows) -> Any:
        method = self._incomplete, self._modified, self._careful
        return self._kernels.factor(rows, self._edges, *method)

    @property
    def _edges(self) -> list[int] | None:
        return None if self._order is None else self._order.edges

    def _ordered(self, rows: SplitRows) -> SplitRows:
        self._pattern = rows.pattern
        if self._order is None and (self._colours or self._kernels.NEEDS_LEVELS):
            self._order = RowOrder(rows.pattern, colours=self._colours)
            self._work = rows.diagonal.new_empty(2, len(rows.diagonal), self.size)
        return rows if self._order is None else self._order.renumbered(rows)

    def _store(self, rows: SplitRows, peak: Tensor, condition: Tensor) -> None:
        wide = [_segment(rows, 0, len(peak))]
        plan = self._kernels.prepare(rows.pattern, wide, self._edges, rows.diagonal.dtype)
        if segments := self._narrowed(rows, peak, condition):
            narrow = self._kernels.prepare(rows.pattern, segments, self._edges, rows.diagonal.dtype)
            if rounding_is_harmless(
                self._precision, self._kernels.solve, narrow, plan, rows.diagonal
            ):
                self._segments, self._plan = segments, narrow
                return
        self._segments, self._plan = wide, plan
        self._wide = rows if self._order is None else None

    def _narrowed(self, rows: SplitRows, peak: Tensor, condition: Tensor) -> list[Segment]:
        """Return copies of the factors, narrow where that is safe; none if it is safe nowhere."""
        dtype, count = rows.diagonal.dtype, len(peak)
        narrow = storage_dtypes("single", dtype)[0]
        if self._precision == "full" or not count:
            return []
        unsafe = must_stay_wide(self._precision, dtype, peak, condition)
        step = max(_LEAST_GROUP_ROWS, -(-count // _MOST_GROUPS))
        stays_wide = torch.nn.functional.pad(unsafe, (0, -count % step)).view(-1, step).any(1)
        if stays_wide.all():
            return []
        segments, first = [], 0
        for wide, run in itertools.groupby(stays_wide.tolist()):
            last = min(count, first + step * len(list(run)))
            view = _segment(rows, first, last)
            inverses, lower, upper = (
                allocate(part.shape, dtype if wide else narrow, part.device).copy_(part)
                for part in (view.inverses, *view.triangles)
            )
            segments.append(Segment(first, last, inverses, (lower, upper)))
            first = last
        return segments

    def solve(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        """Write M⁻¹ x, or M⁻ᵀ x, into `out`. Both are flat and contiguous, and may be one."""
        if self._order is None:
            self._kernels.solve(self._plan, x, out, transpose)
            return
        given, solved = self._work
        torch.index_select(x.view(given.shape), 0, self._order.order, out=given)
        self._kernels.solve(self._plan, given.view(-1), solved.view(-1), transpose)
        out.view(solved.shape).index_copy_(0, self._order.order, solved)

    @property
    def steps(self) -> int | None:
        """The number of levels or colours, or None for sweeps row by row in natural order."""
        return None if self._order is None else len(self._order.edges) - 1

    def rows_by_storage(self) -> Counter[torch.dtype]:
        """Return how many block rows are stored in each dtype."""
        return sum(
            (Counter({s.inverses.dtype: s.last - s.first}) for s in self._segments), Counter()
        )

    @property
    def nbytes(self) -> int:
        parts: list[Any] = [self._pattern, self._order, self._work]
        parts += [part for s in self._segments for part in (s.inverses, *s.triangles)]
        return sum(part.nbytes for part in parts if part is not None)


def must_stay_wide(precision: str, dtype: torch.dtype, peak: Tensor, condition: Tensor) -> Tensor:
    """Say where single precision is unsafe. Errors pass from row to row, so 16 bits always are."""
    widest = len(storage_dtypes(precision, dtype)) - 1
    is_single = storage_dtypes("single", dtype)[0] == dtype
    return (narrowest_safe(precision, dtype, peak, condition) == widest) | is_single


def rounding_is_harmless(
    precision: str, solve: Callable[..., None], narrow: Any, wide: Any, blocks: Tensor
) -> bool:
    """Under "adaptive", try two plans on a smooth vector, on which errors add up along a sweep."""
    if precision != "adaptive":
        return True
    x, rounded, exact = allocate((3, len(blocks) * blocks.shape[1]), blocks.dtype, blocks.device)
    solve(narrow, x.fill_(1), rounded, False)
    solve(wide, x, exact, False)
    return bool(rounded.sub_(exact).norm() <= ADAPTIVE_TOLERANCE * exact.norm())


def _segment(rows: SplitRows, first: int, last: int) -> Segment:
    below, above = (slice(*span) for span in rows.pattern.starts[:, [first, last]].tolist())
    return Segment(
        first, last, rows.diagonal[first:last], (rows.couplings[below], rows.couplings[above])
    )
