"""The limiters, by PyClaw's numbers: functions of the ratio of the upwind wave to this one."""

from collections.abc import Callable

from petsctorch.codegen.terms import Operand, Term


def larger(first: Term, second: Operand) -> Term:
    """The result is `second` if either is NaN, which makes this one instruction."""
    return (first > second).where(first, second)


def smaller(first: Term, second: Operand) -> Term:
    return (first < second).where(first, second)


def _minmod(ratio: Term) -> Term:
    return larger(smaller(ratio, 1), 0)


def _superbee(ratio: Term) -> Term:
    return larger(larger(smaller(2 * ratio, 1), smaller(ratio, 2)), 0)


def _van_leer(ratio: Term) -> Term:
    return (ratio + abs(ratio)) / (1 + abs(ratio))


def _monotonised_central(ratio: Term) -> Term:
    return larger(smaller(smaller((1 + ratio) * 0.5, 2 * ratio), 2), 0)


LIMITERS: dict[int, Callable[[Term], Term]] = {
    0: lambda ratio: ratio.like(1),  # Lax-Wendroff.
    1: _minmod,
    2: _superbee,
    3: _van_leer,
    4: _monotonised_central,
    5: lambda ratio: ratio,  # Beam-Warming.
}
