"""The factors as compressed rows: any pattern, on any device."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from petsctorch.kernels.coefficients import FULL_KIND, SCALAR_KIND, Term
from petsctorch.kernels.errors import SingularBlockError
from petsctorch.kernels.ilu._narrowing import must_stay_wide, rounding_is_harmless
from petsctorch.kernels.ilu._order import RowOrder
from petsctorch.kernels.ilu._protocol import ILU, Method
from petsctorch.kernels.ilu._rows import (
    BlockRows,
    Pattern,
    Segment,
    add_to_diagonal,
    rows_of_stencil,
    unfilled,
)
from petsctorch.kernels.narrow import storage_dtypes
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.pivots import limits_for

# Rows choose their storage in groups. Each change of dtype costs a sweep another call.
_MOST_GROUPS = 64
_LEAST_GROUP_ROWS = 16


class CompressedFactors:
    """`BlockFactors` documents the members."""

    def __init__(self, size: int, like: Tensor, method: Method) -> None:
        self._size, self._method = size, method
        self.kind = SCALAR_KIND
        self._kernels = ILU.pick(like, size)
        self._careful = False  # Well-conditioned rows are spared the test of `kernels/pivots.py`.
        self._pattern: Pattern | None = None
        self._order: RowOrder | None = None
        self._wide: BlockRows | None = None  # Kept only while the factors lie in it.
        self._segments: list[Segment] = []
        self._plan: object = None
        self._work = like.new_empty(0)

    def update_from_rows(
        self, starts: Tensor, columns: Tensor, values: Tensor, outside: Sequence[Tensor]
    ) -> None:
        def read(kind: int, spare: BlockRows | None) -> BlockRows:
            if self._pattern is None:
                self._pattern = self._kernels.block_pattern(
                    starts, columns, self._size // values.shape[1]
                )
            # A kind that does not hold is mostly found out in the first rows.
            while True:
                rows = unfilled(self._pattern, self._size, kind, values, spare)
                if self._kernels.read(starts, columns, values, rows):
                    break
                kind += 1
            if outside and self._method.modified:
                add_to_diagonal(rows.diagonal, outside, self._method.modified)
            return rows

        self._update(read)

    def update_from_terms(self, terms: Sequence[Term], shape: tuple[int, ...]) -> None:
        terms = [
            Term(self._method.modified * t.coefficient, t.target, 0, t.target) if t.source else t
            for t in terms
            if self._method.modified or not t.source
        ]
        self._update(lambda kind, spare: rows_of_stencil(terms, shape, self._size, kind, spare))

    def _update(self, read: Callable[[int, BlockRows | None], BlockRows]) -> None:
        spare, self._wide, self._plan, self._segments = self._wide, None, None, []
        rows = self._ordered(read(self.kind, spare))
        while not (sizes := self._kernels.factor(rows, self._edges, self._method, self._careful)):
            # The elimination reaches the couplings, and fills them.
            rows = self._ordered(read(FULL_KIND, None))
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

    @property
    def _edges(self) -> Sequence[int]:
        return () if self._order is None else self._order.edges

    def _ordered(self, rows: BlockRows) -> BlockRows:
        self._pattern = rows.pattern
        if self._order is None and (self._method.colours or self._kernels.NEEDS_LEVELS):
            self._order = RowOrder(rows.pattern, colours=self._method.colours)
            self._work = rows.diagonal.new_empty(2, len(rows.diagonal), self._size)
        return rows if self._order is None else self._order.renumbered(rows)

    def _store(self, rows: BlockRows, peak: Tensor, condition: Tensor) -> None:
        wide = [_segment(rows, 0, len(peak))]
        plan = self._kernels.prepare(rows.pattern, wide, self._edges, rows.diagonal.dtype)
        if segments := self._narrowed(rows, peak, condition):
            narrow = self._kernels.prepare(rows.pattern, segments, self._edges, rows.diagonal.dtype)
            if rounding_is_harmless(
                self._method.precision, self._kernels.solve, narrow, plan, rows.diagonal
            ):
                self._segments, self._plan = segments, narrow
                return
        self._segments, self._plan = wide, plan
        self._wide = rows if self._order is None else None

    def _narrowed(self, rows: BlockRows, peak: Tensor, condition: Tensor) -> list[Segment]:
        """Return copies of the factors, narrow where that is safe; none if it is safe nowhere."""
        dtype, count = rows.diagonal.dtype, len(peak)
        narrow = storage_dtypes("single", dtype)[0]
        if self._method.precision == "full" or not count:
            return []
        unsafe = must_stay_wide(self._method.precision, dtype, peak, condition)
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
        if self._order is None:
            self._kernels.solve(self._plan, x, out, transpose)
            return
        given, solved = self._work
        torch.index_select(x.view(given.shape), 0, self._order.order, out=given)
        self._kernels.solve(self._plan, given.view(-1), solved.view(-1), transpose)
        out.view(solved.shape).index_copy_(0, self._order.order, solved)

    @property
    def steps(self) -> int:
        return len(self._edges[1:])

    def rows_by_storage(self) -> Counter[torch.dtype]:
        return sum(
            (Counter({s.inverses.dtype: s.last - s.first}) for s in self._segments), Counter()
        )

    @property
    def nbytes(self) -> int:
        parts: list[Pattern | RowOrder | Tensor | None] = [self._pattern, self._order, self._work]
        parts += [part for s in self._segments for part in (s.inverses, *s.triangles)]
        return sum(part.nbytes for part in parts if part is not None)


def _segment(rows: BlockRows, first: int, last: int) -> Segment:
    below, above = (slice(*span) for span in rows.pattern.starts[:, [first, last]].tolist())
    return Segment(
        first, last, rows.diagonal[first:last], (rows.couplings[below], rows.couplings[above])
    )
