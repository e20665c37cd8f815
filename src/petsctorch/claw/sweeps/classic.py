"""The wave-propagation method, split or unsplit.

See LeVeque, J. Comput. Phys. 131 (1997), and for 3D Langseth and LeVeque, J. Comput. Phys. 165
(2000). Steps in 1D and split sweeps also round as Clawpack's do.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from petsctorch.claw.riemann.contract import Role
from petsctorch.claw.sweeps.limiters import LIMITERS
from petsctorch.claw.sweeps.methods import Classic
from petsctorch.claw.sweeps.problem import Problem, combined
from petsctorch.claw.sweeps.stencil import HERE, Offset, Terms, along, moved
from petsctorch.codegen.terms import Term


class _Face(NamedTuple):
    """One of a cell's two faces along an axis: the states there, and what crosses it."""

    left: Terms
    right: Terms
    # The fluctuation that enters the cell.
    entering: Terms
    # The flux of second order.
    correction: Terms


def split_sweep(problem: Problem, method: Classic, axis: int) -> Terms:
    """Return q after a step along one axis."""
    q, plain = problem.q, problem.dt / problem.delta[axis]
    ratio = _ratio(problem, axis)
    lower, upper = _faces(problem, method, axis, lines=0)
    difference = upper.correction - lower.correction
    if problem.num_dim == 1:
        return q - lower.entering * ratio - upper.entering * ratio - difference * ratio
    first_order = q - (lower.entering * ratio + upper.entering * ratio)
    return first_order - difference * plain / problem.capacity


def unsplit_step(problem: Problem, method: Classic) -> Terms:
    """Return q after a step along all axes at once."""
    stencil, gains = problem.stencil, []
    for axis in range(problem.num_dim):
        lower, upper = faces = _faces(problem, method, axis, lines=1)
        loss = lower.entering + upper.entering + (upper.correction - lower.correction)
        # What the waves that enter this cell add to the content of each cell round it.
        given = {HERE: -loss * (problem.dt / problem.delta[axis])}
        for offset, gain in _transverse_gains(problem, method, axis, faces):
            given[offset] = given.get(offset, 0) + gain
        # Gathered along one axis at a time, fewer of them are stored for long.
        for other in (each for each in range(problem.num_dim) if each != axis):
            stored, given = zip(given, stencil.stored(*given.values()), strict=True), {}
            for offset, gain in list(stored):
                rest = moved(offset, along(other, -offset[other]))
                given[rest] = given.get(rest, 0) + stencil.shifted(gain, other, -offset[other])
        gains.append(given[HERE])
    return problem.q + sum(gains) / problem.capacity


def _ratio(problem: Problem, axis: int) -> Term:
    """Return dt over the cell's width and capacity."""
    if problem.num_dim == 1:
        return problem.dt / (problem.delta[axis] * problem.capacity)
    return problem.dt / problem.delta[axis] / problem.capacity


def _faces(problem: Problem, method: Classic, axis: int, lines: int) -> tuple[_Face, _Face]:
    """Return the lower and upper faces. The Courant number takes in `lines` of ghosts too."""
    stencil, q, ratio = problem.stencil, problem.q, _ratio(problem, axis)
    below, above = (stencil.shifted(q, axis, by) for by in (-1, 1))
    solution = problem.solve(axis, below, q, stencil.shifted(problem.aux, axis, -1))
    if method.order == 1:
        peak = problem.courant_number(solution.speeds, ratio, axis, lines)
        leftward, rightward = stencil.stored(solution.leftward, solution.rightward, peak=peak)
        correction = q * 0
    else:
        waves, speeds, leftward, rightward = stencil.stored(*solution)
        mean_ratio = 0.5 * (problem.below(ratio, axis) + ratio)
        weights = [
            # Unlike `speed < 0`, this gives -0.0 its sign, as Clawpack does.
            ((1 / speed < 0).where(-1, 1) if method.fwave else abs(speed))
            * (1 - abs(speed) * mean_ratio)
            for speed in speeds
        ]
        flux = combined(_limited(problem, method, axis, waves, speeds), weights) * 0.5
        peak = problem.courant_number(speeds, ratio, axis, lines)
        (correction,) = stencil.stored(flux, peak=peak)
    at_upper = (stencil.shifted(each, axis, 1) for each in (leftward, correction))
    return _Face(below, q, rightward, correction), _Face(q, above, *at_upper)


def _limited(problem: Problem, method: Classic, axis: int, waves: Terms, speeds: Terms) -> Terms:
    """Scale each wave by how much of it is in the same family's wave upwind."""
    numbers = method.limiters * (len(waves) if len(method.limiters) == 1 else 1)
    if len(numbers) != len(waves):
        raise ValueError(f"there are {len(waves)} waves, but the limiters are {method.limiters}")
    below, above = ((problem.stencil.shifted(waves, axis, by) * waves).sum(1) for by in (-1, 1))
    factors = []
    for family, (number, square) in enumerate(zip(numbers, (waves * waves).sum(1), strict=True)):
        upwind = (speeds[family] > 0).where(below[family], above[family])
        factors.append(square.equals(0).where(1, LIMITERS[number](upwind / square)))
    return waves * np.array(factors)[:, None]


def _transverse_gains(
    problem: Problem, method: Classic, normal: int, faces: tuple[_Face, _Face]
) -> Iterator[tuple[Offset, Terms]]:
    """Yield what cells gain as the waves that enter this one move on across `normal`.

    At level 1 the fluctuations move, and at level 2 the corrections too.
    """
    level = method.transverse_waves
    single, double = divmod(level, 10) if problem.num_dim == 3 else (level, 0)
    others = [each for each in range(problem.num_dim) if each != normal]
    ratio, rates = _ratio(problem, normal), [problem.dt / width for width in problem.delta]

    def split(
        side: int, fluctuation: Terms, axis: int, moved_by: tuple[int, int] | None = None
    ) -> list[Terms]:
        face, aux = faces[1 - side], problem.aux
        aux = problem.stencil.shifted(aux, *moved_by) if moved_by else aux
        below, above = (problem.stencil.shifted(aux, axis, by) for by in (-1, 1))
        arrays = {"left": face.left, "right": face.right, "fluctuation": fluctuation}
        arrays |= {"aux_below": below, "aux": aux, "aux_above": above}
        role: Role = "double_transverse" if moved_by else "transverse"
        return problem.call(role, arrays, axis=axis, normal_axis=normal, side=side)

    def entering(side: int, corrections: int) -> Terms:
        face = faces[1 - side]
        return face.entering + face.correction * (corrections * (1 - 2 * side))

    def carried(parts: Terms, axis: int, start: Offset) -> Iterator[tuple[Offset, Terms]]:
        """Move amounts through the lower and upper faces of a cell, both counted upwards."""
        down, up = parts
        yield moved(start, along(axis, -1)), -down
        yield start, down - up
        yield moved(start, along(axis, 1)), up

    # The factors 1/2 and 1/6 are those of the cross terms in the Taylor series of a step.
    for axis in others if single else ():
        parts = np.sum([split(side, entering(side, 2 * (single - 1)), axis) for side in (0, 1)], 0)
        yield from carried(parts * (-0.5 * ratio * rates[axis]), axis, HERE)
    for first, second in itertools.permutations(others, 2) if double else ():
        once = [split(side, entering(side, 3 * (double - 1)), first) for side in (0, 1)]
        for way, by in enumerate((-1, 1)):
            parts = np.sum(
                [split(side, once[side][way], second, (first, by)) for side in (0, 1)], 0
            )
            parts = parts * (ratio * (rates[first] * rates[second] * (by / 6)))
            yield from carried(parts, second, HERE)
            yield from carried(-parts, second, along(first, by))
