"""Solve with s I - J, where the blocks J in all lanes share a pattern that is known in advance.

Pivots are taken from the diagonal, in an order that keeps the fill small (Markowitz's rule). Row by
row in that order, with w the row of s I - J and k running over the earlier rows that it touches,

    l[i, k] = w[k] / u[k, k],    w[j] -= l[i, k] u[k, j],    and then u[i, j] = w[j].

A lane in which that makes a pivot grow too much is factored densely instead, with row exchanges.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, where
from petsctorch.kernels.small.cpu_factors import lu, lu_solve

# The columns of each row's entries.
Pattern = tuple[tuple[int, ...], ...]

# A pivot may exceed its own diagonal entry by this factor, in any units of the unknowns.
_MOST_GROWTH = 1e4
# More operations than this run as loops over tables, which take no longer to compile as they grow.
_MOST_UNROLLED = 1000


class Rows:
    """A pattern in a kernel, whose entries are numbered row after row."""

    def __init__(self, code: Code, pattern: Pattern, unrolled: bool) -> None:
        self._code, self._unrolled, self._count = code, unrolled, len(pattern)
        self._starts = self.table(list(itertools.accumulate(map(len, pattern), initial=0)))
        self._columns = self.table([column for row in pattern for column in row])

    def table(self, numbers: Sequence[int]) -> Any:
        """Return integers that can be indexed by what `each` and `entries` yield."""
        return numbers if self._unrolled else self._code.table(numbers, "int32")

    def each(self, backwards: bool = False) -> Iterator[Index]:
        ends = (self._count - 1, -1, -1) if backwards else (0, self._count, 1)
        yield from range(*ends) if self._unrolled else self._code.loop(*ends)

    def entries(self, row: Index) -> Iterator[tuple[Index, Index]]:
        """Yield the number and the column of each entry of a row."""
        ends = self._starts[row], self._starts[row + 1]
        for entry in range(*ends) if self._unrolled else self._code.loop(*ends):
            yield entry, self._columns[entry]


def rows_of(code: Code, pattern: Pattern) -> Rows:
    """Return a pattern for work that visits each entry once."""
    return Rows(code, pattern, sum(map(len, pattern)) <= _MOST_UNROLLED // 4)


class _Elimination:
    """The order of the pivots, and the patterns of L and U with their rows in that order."""

    def __init__(self, pattern: Pattern) -> None:
        n = len(pattern)
        filled, left = np.eye(n, dtype=bool), list(range(n))
        for row, columns in enumerate(pattern):
            filled[row, list(columns)] = True
        self.order: list[int] = []
        self.operations = 0
        while left:
            rest = filled[np.ix_(left, left)]
            costs = (rest.sum(0) - 1) * (rest.sum(1) - 1)
            pivot = left.pop(costs.argmin())
            self.order.append(pivot)
            self.operations += costs.min()
            filled[np.ix_(left, left)] |= np.outer(filled[left, pivot], filled[pivot, left])
        self.places = np.argsort(self.order).tolist()
        self.lower, self.upper = (
            tuple(
                tuple(column for column in side(at) if filled[row, column])
                for at, row in enumerate(self.order)
            )
            for side in (lambda at: self.order[:at], lambda at: self.order[:at:-1])
        )
        self.entries = int(filled.sum())


class ShiftedSolver:
    """The factors of s I - J. Make it outside any loop."""

    def __init__(self, code: Code, pattern: Pattern, kind: Kind) -> None:
        self._code, self._pattern, self._n = code, pattern, len(pattern)
        self._steps = steps = _Elimination(pattern)
        sizes = sum(map(len, steps.lower)), self._n, sum(map(len, steps.upper))
        self._factors = tuple(code.tile(kind, size) for size in sizes)
        self._work, self._pivots = code.tile(kind, self._n), code.tile(kind, self._n)
        self._dense = code.tile(kind, self._n, self._n)
        self._is_dense = code.variable(False, kind.of("bool"))

    def factor(self, jacobian: Tile, shift: Value, wanted: Value) -> None:
        """`jacobian` is a vector of the pattern's entries. Lanes not `wanted` may get anything."""
        code, n, dense = self._code, self._n, self._dense
        self._is_dense.value = self._eliminate(jacobian, shift) & wanted
        with code.when(self._is_dense.value, likely=False):
            rows = Rows(code, self._pattern, unrolled=False)
            for i in rows.each():
                for column in code.loop(0, n):
                    dense[i, column] = 0
                for entry, j in rows.entries(i):
                    dense[i, j] = -jacobian[entry]
                dense[i, i] += shift
            lu(code, dense, code.value(n), self._pivots)

    def _eliminate(self, jacobian: Tile, shift: Value) -> Value:
        code, steps, (lower, reciprocals, upper) = self._code, self._steps, self._factors
        unrolled = steps.operations + steps.entries <= _MOST_UNROLLED
        given, below, above = (
            Rows(code, each, unrolled) for each in (self._pattern, steps.lower, steps.upper)
        )
        order, places = given.table(steps.order), given.table(steps.places)
        w = code.tile(shift.kind, self._n) if unrolled and self._n < 200 else self._work
        has_grown = code.variable(False, shift.kind.of("bool"))
        for j in given.each():
            w[j] = 0
        for at in given.each():
            i = order[at]
            for entry, j in given.entries(i):
                w[j] = -jacobian[entry]
            allowed = (abs(w[i]) + shift) * _MOST_GROWTH
            w[i] += shift
            for entry, k in below.entries(at):
                lower[entry] = multiplier = w[k] * reciprocals[k]
                w[k] = 0
                for other, j in above.entries(places[k]):
                    w[j] -= multiplier * upper[other]
            has_grown.value |= ~(abs(w[i]) <= allowed)
            reciprocals[i], w[i] = 1 / w[i], 0
            for entry, j in above.entries(at):
                upper[entry], w[j] = w[j], 0
        return has_grown.value

    def solve(self, x: Tile, transposed: bool = False) -> None:
        """Overwrite the vector x with (s I - J)⁻¹ x, or (s I - J)⁻ᵀ x."""
        code, is_dense = self._code, self._is_dense.value
        dense = self._dense, self._pivots, self._work
        with code.when(is_dense, likely=False):
            code.call(self._solve_densely, x, *dense, transposed)
        code.call(
            self._substitute_transposed if transposed else self._substitute, x, *self._factors
        )
        with code.when(is_dense, likely=False):
            for i in code.loop(0, self._n):
                x[i] = where(is_dense, self._work[i], x[i])

    def _solve_densely(
        self, code: Code, b: Tile, factors: Tile, pivots: Tile, x: Tile, transposed: bool
    ) -> None:
        for i in code.loop(0, self._n):
            x[i] = b[i]
        lu_solve(code, factors, code.value(self._n), pivots, x, transposed=transposed)

    def _substitute(self, code: Code, x: Tile, lower: Tile, reciprocals: Tile, upper: Tile) -> None:
        steps = self._steps
        for pattern, entries, is_upper in ((steps.lower, lower, False), (steps.upper, upper, True)):
            rows = Rows(code, pattern, steps.entries <= _MOST_UNROLLED)
            order = rows.table(steps.order)
            for at in rows.each(backwards=is_upper):
                i = order[at]
                rest = code.variable(x[i])
                for entry, j in rows.entries(at):
                    rest.value -= entries[entry] * x[j]
                x[i] = rest.value * reciprocals[i] if is_upper else rest.value

    def _substitute_transposed(
        self, code: Code, x: Tile, lower: Tile, reciprocals: Tile, upper: Tile
    ) -> None:
        steps = self._steps
        for pattern, entries, is_upper in ((steps.upper, upper, True), (steps.lower, lower, False)):
            rows = Rows(code, pattern, steps.entries <= _MOST_UNROLLED)
            order = rows.table(steps.order)
            for at in rows.each(backwards=not is_upper):
                i = order[at]
                x[i] = known = x[i] * reciprocals[i] if is_upper else x[i]
                for entry, j in rows.entries(at):
                    x[j] -= entries[entry] * known
