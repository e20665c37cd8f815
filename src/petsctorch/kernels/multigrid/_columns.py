"""Tell a matrix whose columns add up to a positive number, and not its rows; and transpose it.

Conservative advection is such a matrix wherever the flow converges. Weights from its rows would not
reproduce a smooth solution, but those of its transpose do, and a cycle can be transposed.
"""

import numpy as np

from petsctorch.codegen.program import FLAG
from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Reader, Results, bind_each
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import in_planes, shape_of

# Above the rounding of a column's sum in float32.
_NEGLIGIBLE = 1e-5


def has_negative_rows(operator: Operator) -> bool:
    """Say whether a row of this rank adds up to the opposite sign of its diagonal."""
    return operator.holds_anywhere(is_negative)


def deficits(operator: Operator) -> np.ndarray:
    """Return how negative this rank's rows are, and its columns. The ghosts must be filled."""
    box, size = operator.space.box, operator.pattern.size
    found = operator.sums.data.new_empty((size, 2, *shape_of(box)))
    if all(box):
        sources = operator.at(box) | {"out": in_planes(found.flatten(0, 1))}
        bind_each(size, _deficits, operator.pattern, **sources)()
    return found.sum((0, 2, 3, 4)).cpu().numpy()


def write_transpose(operator: Operator, out: Operator) -> None:
    """`out` has the mirrored pattern. The ghosts of `operator` must be filled."""
    if all(box := operator.space.box):
        sources = operator.at(box) | {f"new {name}": each for name, each in out.at(box).items()}
        bind_each(out.pattern.size, _transposed, operator.pattern, out.pattern, **sources)()


def _deficit(entries: Entries, i: int, total: Term) -> Term:
    centre = entries.centre(i, i)
    share = (-total / centre).call("minimum", 1.0)
    return (share > _NEGLIGIBLE).where(share, 0.0)


def _column_sum(read: Reader, pattern: Pattern, i: int, j: int) -> Term:
    """Return the transpose's sum for the pair."""
    entries = Entries(read, pattern)
    keys = (Key(offset, j, i).mirrored for offset in pattern.offsets[j, i])
    return entries.centre(j, i) + read.total(entries.link(key, transpose=True) for key in keys)


def is_negative(read: Reader, pattern: Pattern, i: int) -> Results:
    entries = Entries(read, pattern)
    return {(FLAG, 0): _deficit(entries, i, entries.sum(i, i))}


def _deficits(read: Reader, pattern: Pattern, i: int) -> Results:
    entries = Entries(read, pattern)
    totals = entries.sum(i, i), _column_sum(read, pattern, i, i)
    return {("out", 2 * i + at): _deficit(entries, i, total) for at, total in enumerate(totals)}


def _transposed(read: Reader, pattern: Pattern, new: Pattern, i: int) -> Results:
    entries = Entries(read, pattern)
    return {
        ("new links", plane): entries.link(key, transpose=True)
        for key, plane in new.link_planes.items()
        if key.row == i
    } | {
        ("new sums", plane): _column_sum(read, pattern, *pair)
        for pair, plane in new.sum_planes.items()
        if pair[0] == i
    }
