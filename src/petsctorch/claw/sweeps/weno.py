"""Fifth-order WENO: a cell's values at its two faces, from the averages of five cells.

See Jiang and Shu, J. Comput. Phys. 126 (1996). SharpClaw has two forms of it. Where q is nearly
flat the weights of the first are rounding error, so the order of its operations is part of it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from petsctorch.codegen.terms import Term

# SharpClaw's guard against dividing by zero is a float32.
_EPSILON = float(np.float32(1e-36))


def _expanded(cells: Sequence[Term]) -> tuple[Term, Term]:
    """With the smoothness of each parabola as a quadratic form in the averages."""
    far_below, below, own, above, far_above = cells

    def roughness(near: Term, far: Term) -> Term:
        own_terms = 10 / 3 * own**2 - 31 / 3 * own * near + 11 / 3 * own * far
        return own_terms + 25 / 3 * near**2 - 19 / 3 * near * far + 4 / 3 * far**2

    central = 13 / 3 * own**2 - 13 / 3 * own * above - 13 / 3 * own * below
    central = central + 4 / 3 * above**2 + 5 / 3 * above * below + 4 / 3 * below**2
    # From here on the upper parabola is first, and the lower one last.
    rough = roughness(above, far_above), central, roughness(below, far_below)

    def blended(shares: Sequence[float], values: Sequence[Term]) -> Term:
        a, b, c = (share / (_EPSILON + r) ** 2 for share, r in zip(shares, rough, strict=True))
        return (values[0] * a + values[1] * b + values[2] * c) / (a + b + c)

    def towards(near: Term, far: Term) -> Term:
        return 1 / 3 * own + 5 / 6 * near - 1 / 6 * far

    def away_from(near: Term, far: Term) -> Term:
        return 11 / 6 * own - 7 / 6 * near + 1 / 3 * far

    middle = 5 / 6 * own - 1 / 6 * above + 1 / 3 * below
    lower = away_from(above, far_above), middle, towards(below, far_below)
    middle = 5 / 6 * own + 1 / 3 * above - 1 / 6 * below
    upper = towards(above, far_above), middle, away_from(below, far_below)
    return blended((0.1, 0.6, 0.3), lower), blended((0.3, 0.6, 0.1), upper)


def _by_differences(cells: Sequence[Term]) -> tuple[Term, Term]:
    """As the central value of fourth order, and a correction in the jumps between cells."""

    def at_face(row: Sequence[Term], central: Sequence[Term]) -> Term:
        a, b, c, d = (row[at + 1] - row[at] for at in range(4))
        bends, slopes = (a - b, b - c, c - d), (a - 3 * b, b + c, 3 * c - d)
        first, second, third = (
            (_EPSILON + (13 * bend**2 + 3 * slope**2)) ** 2
            for bend, slope in zip(bends, slopes, strict=True)
        )
        weights = second * third, 6 * first * third, 3 * first * second
        scale = 1 / (weights[0] + weights[1] + weights[2])
        correction = weights[0] * scale * (bends[1] - bends[0])
        correction += (0.5 * (weights[2] * scale) - 0.25) * (bends[2] - bends[1])
        return correction / 3 + (7 * (central[1] + central[2]) - central[0] - central[3]) / 12

    return at_face(cells[::-1], cells[:4]), at_face(cells, cells[1:])


# By PyClaw's `lim_type`.
RECONSTRUCTIONS: dict[int, Callable[[Sequence[Term]], tuple[Term, Term]]] = {
    2: _expanded,
    3: _by_differences,
}
