"""The test of `kernels/pivots.py` on Tiles of any width, with one block in each lane.

Tiles are indexed [row, column], whatever their steps. Results are masks, and false on NaN.
"""

import torch

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, maximum, minimum
from petsctorch.kernels.pivots import MOST_TRACE_ERROR, SLACK, Limits, limits_for


def limits_of(kind: Kind) -> Limits:
    return limits_for(getattr(torch, kind.dtype))


def is_regular(code: Code, inverse: Tile, block: Tile, n: Index) -> Value:
    """Say which n × n blocks pass, if nothing was taken from them."""
    roundings, trace = (code.variable(0, inverse.kind) for _ in range(2))
    for i in code.span(0, n):
        own, diagonal = _diagonal_entry(code, inverse, block, i, n)
        roundings.value += own
        trace.value += diagonal
    return _passes(roundings.value, trace.value, n)


def has_cancelled(code: Code, factors: Tile, n: Index, is_cholesky: bool = False) -> Value:
    """Say which blocks only their inverses can clear, given L and U, or Cholesky's L."""
    upper, most = factors.transposed() if is_cholesky else factors, limits_of(factors.kind)
    worst, compounded = (code.variable(1, factors.kind) for _ in range(2))
    for k in code.span(1, n):
        taken = code.variable(0, factors.kind)
        for i in code.span(0, k):
            taken.value += abs(factors[k, i] * upper[i, k])
        pivot = factors[k, k] * factors[k, k] if is_cholesky else abs(factors[k, k])
        ratio = maximum(taken.value / pivot, 1)
        worst.value, compounded.value = maximum(worst.value, ratio), compounded.value * ratio
    return (worst.value > most.cancellation) | (compounded.value > most.cancellation**2)


def judged(
    code: Code,
    inverse: Tile,
    given: Tile,
    taken: Tile,
    carried: Tile,
    n: Index,
    inherited: Tile | None = None,
) -> Value:
    """Say which n × n pivots `given` − `taken` pass.

    `carried` holds the n roundings of the earlier pivots, and is overwritten with those that this
    one carries on. `inherited` holds the n roundings of the given entries themselves, if not 1.
    """
    limits = limits_of(inverse.kind)
    roundings, trace = (code.variable(0, inverse.kind) for _ in range(2))
    most_passed_on = code.value(limits.kept, inverse.kind)
    for i in code.span(0, n):
        of_given, whole = _diagonal_entry(code, inverse, given, i, n)
        of_taken, part = _diagonal_entry(code, inverse, taken, i, n)
        own = of_given + of_taken if inherited is None else (of_given + of_taken) * inherited[i]
        growth, earlier = abs(part), carried[i]
        roundings.value += own + growth * earlier
        trace.value += whole - part
        passed_on = code.variable(growth)
        with code.when(n > 1):
            passed_on.value = minimum(growth * (SLACK * n), most_passed_on)
        carried[i] = minimum(own + passed_on.value * earlier, limits.carried)
    return _passes(roundings.value, trace.value, n)


def _diagonal_entry(code: Code, a: Tile, b: Tile, i: Index, n: Index) -> tuple[Value, Value]:
    """Return entry (i, i) of |A| |B| and of A B."""
    magnitudes, total = (code.variable(0, a.kind) for _ in range(2))
    for j in code.span(0, n):
        term = a[i, j] * b[j, i]
        magnitudes.value += abs(term)
        total.value += term
    return magnitudes.value, total.value


def _passes(roundings: Value, trace: Value, n: Index) -> Value:
    few = roundings < limits_of(roundings.kind).roundings
    return few & (abs(trace - n) < MOST_TRACE_ERROR)
