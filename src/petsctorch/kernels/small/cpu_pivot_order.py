"""Inverses and factors with the pivots of `kernels/pivot_order.py`, with one block in each lane.

The conventions of `cpu_factors` hold. Only the elimination down the diagonal is written in line.
"""

from collections.abc import Iterator
from typing import NamedTuple

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, where
from petsctorch.kernels.pivot_order import MOST_GROWTH, MOST_GUIDE_ERROR, MOST_PASSES
from petsctorch.kernels.small import cpu_factors
from petsctorch.kernels.small.cpu_pivoting import exchange_for_largest, exchange_rows
from petsctorch.kernels.small.cpu_pivots import has_cancelled, is_regular, limits_of
from petsctorch.kernels.small.cpu_products import dot

# Larger blocks seldom repay the time to compile their guided eliminations unrolled.
_LARGEST_UNROLLED = 4


class Workspace(NamedTuple):
    """The block as it was `given`, and room to eliminate it again. Make it outside any loop."""

    given: Tile
    result: Tile
    guide: Tile
    weights: Tile
    pivots: Tile

    @classmethod
    def of(cls, code: Code, kind: Kind, n: Index) -> "Workspace":
        given, result, guide, weights = (code.tile(kind, n, n) for _ in range(4))
        return cls(given, result, guide, weights, code.tile(kind, n))


class Diagonal:
    """Watches an elimination of `a` that exchanges no rows, and tells where that `is_safe`."""

    def __init__(self, code: Code, a: Tile, n: Index, given: Tile) -> None:
        self._code, self._a, self._n, self._given = code, a, n, given
        self._safe = code.variable(True, a.kind.of("bool"))

    def before_step(self, k: Index) -> None:
        a, reciprocal = self._a, 1 / self._a[k, k]
        for i in self._code.span(k + 1, self._n):
            taken = a[i, k] * reciprocal * a[k, i]
            self._safe.value &= abs(taken) <= abs(self._given[i, i]) * MOST_GROWTH
        self._safe.value &= reciprocal.is_finite()

    @property
    def is_safe(self) -> Value:
        return self._safe.value


def invert(code: Code, a: Tile, n: Index, work: Workspace) -> Value:
    """Overwrite A with its inverse, and leave A in `work.given`.

    Returns 0, or NaN where a pivot or its reciprocal is not finite.
    """
    _copy(code, a, work.given, n)
    diagonal = Diagonal(code, a, n, work.given)
    trouble = code.variable(cpu_factors.invert(code, a, n, diagonal.before_step))
    with code.when(~diagonal.is_safe, likely=False):
        _copy(code, a, work.result, n)
        again = invert_again(code, n, work)
        trouble.value = where(diagonal.is_safe, trouble.value, again)
        _blend(code, a, work.result, n, kept=diagonal.is_safe)
    return trouble.value


def invert_again(code: Code, n: Index, work: Workspace, spared: int = 0) -> Value:
    """Improve the inverse of `work.given` that is in `work.result`, and return as `invert` does.

    The last `spared` passes are left to the caller, but never the first.
    """
    return code.call(_improve, _size(code, n), work, spared, returns=work.result.kind)


def invert_keeping_symmetry(code: Code, a: Tile, n: Index, work: Workspace) -> Value:
    """`invert`, but a symmetric block's inverse is exactly symmetric, as CG needs it to be."""
    symmetric = code.variable(True, a.kind.of("bool"))
    for i in code.span(1, n):
        for j in code.span(0, i):
            symmetric.value &= a[i, j].equals(a[j, i])
    trouble = invert(code, a, n, work)
    with code.when(symmetric.value):
        for i in code.span(1, n):
            for j in code.span(0, i):
                below, above = a[i, j], a[j, i]
                mean = below * 0.5 + above * 0.5
                a[i, j] = where(symmetric.value, mean, below)
                a[j, i] = where(symmetric.value, mean, above)
    return trouble


def lu(code: Code, a: Tile, n: Index, pivots: Tile, work: Workspace) -> tuple[Value, Value]:
    """Do what `cpu_factors.lu` does, with these pivots.

    The second result says which blocks may be singular but for rounding.
    """
    _copy(code, a, work.given, n)
    diagonal = Diagonal(code, a, n, work.given)
    info = code.variable(cpu_factors.eliminate(code, a, n, diagonal.before_step))
    for k in code.span(0, n):
        pivots[k] = k
    kept, doubtful = diagonal.is_safe, code.variable(has_cancelled(code, a, n))
    with code.when(~kept, likely=False):
        regular = code.call(_find_guide, _size(code, n), work, returns=a.kind.of("bool"))
        doubtful.value = (kept & doubtful.value) | ~(kept | regular)
        again = code.call(_lu_guided, _size(code, n), work, returns=a.kind)
        info.value = where(kept, info.value, again)
        _blend(code, a, work.result, n, kept)
        for k in code.span(0, n):
            pivots[k] = where(kept, pivots[k], work.pivots[k])
    return info.value, doubtful.value


def _find_guide(code: Code, n: Index, work: Workspace) -> Value:
    _copy(code, work.given, work.result, n)
    cpu_factors.invert(code, work.result, n, lambda _: None)
    invert_again(code, n, work, spared=1)
    return is_regular(code, work.result, work.given, n)


def _lu_guided(code: Code, n: Index, work: Workspace) -> Value:
    _begin_guided(code, n, work, work.result, is_first=code.value(False))
    return cpu_factors.lu(code, work.result, n, work.pivots, work.weights)


def _improve(code: Code, n: Index, work: Workspace, spared: int) -> Value:
    """A lane whose result agrees with its guide keeps that guide, and so that result."""
    a, pivots = work.result, work.pivots
    trouble, settled = code.variable(0, a.kind), code.variable(False, a.kind.of("bool"))
    for done in code.loop(0, where(code.value(n) > 2, MOST_PASSES - spared, 1)):
        _blend(code, work.guide, a, n, kept=settled.value)
        is_guide = _begin_guided(code, n, work, work.guide, is_first=done.equals(0))
        trouble.value = cpu_factors.invert(
            code, a, n, lambda k: exchange_for_largest(code, a, n, k, pivots, work.weights)
        )
        for k in code.span(n - 2, -1, -1):
            exchange_rows(code, a.transposed(), n, k, pivots[k], n)
        change = code.variable(0, a.kind)
        for i, j in _places(code, n):
            change.value += abs((a[i, j] - work.guide[i, j]) * work.given[j, i])
        settled.value = is_guide & (change.value < limits_of(a.kind).roundings ** -0.5)
        code.loops[-1].break_if(~(~settled.value).any())
    return trouble.value


def _begin_guided(code: Code, n: Index, work: Workspace, guide: Tile, is_first: Value) -> Value:
    """Set the weights, put the given block in `work.result`, and say where `guide` was of use."""
    is_guide = code.variable(True, work.result.kind.of("bool"))
    for k in code.span(0, n):
        total = dot(code, guide.row(k), work.given.transposed().row(k), n)
        is_guide.value &= abs(total - 1) < MOST_GUIDE_ERROR
    for i in code.span(0, n):
        reciprocal = 1 / work.given[i, i]
        for k in code.span(0, n):
            estimate = where(is_first, work.given[k, i] * reciprocal, 1)
            work.weights[i, k] = where(is_guide.value, guide[k, i], estimate)
    _copy(code, work.given, work.result, n)
    return is_guide.value


def _blend(code: Code, a: Tile, new: Tile, n: Index, kept: Value) -> None:
    """Lanes that are `kept` stay as they are, so that no block depends on its neighbours."""
    for place in _places(code, n):
        a[place] = where(kept, a[place], new[place])


def _size(code: Code, n: Index) -> Index:
    return n if isinstance(n, int) and n <= _LARGEST_UNROLLED else code.value(n)


def _copy(code: Code, source: Tile, target: Tile, n: Index) -> None:
    for place in _places(code, n):
        target[place] = source[place]


def _places(code: Code, n: Index) -> Iterator[tuple[Index, Index]]:
    for i in code.span(0, n):
        for j in code.span(0, n):
            yield i, j
