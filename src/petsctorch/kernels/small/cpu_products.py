"""Sums of products on Tiles in the CPU's language, with one block in each lane.

A Tile of one lane holds one large block. If its length is known only at run time and its entries
are neighbours, the vectors run along it instead.
"""

from collections.abc import Iterator, Sequence

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, joined

_AT_ONCE = 2


def dot(code: Code, a: Tile, b: Tile, n: Index, sums: int = 1) -> Value:
    """Return Σ a[j] b[j] over j < n.

    Several lanes add in order, and so round alike whether or not n is known, unless they may keep
    more partial `sums`.
    """
    widths = _widths(n, sums, a, b)
    total = code.value(0, Kind(a.kind.dtype, a.kind.width * widths[0]))
    for start, stop, width in stretches(n, widths):
        left, right = _widened(a, width), _widened(b, width)
        partial = code.variable(_folded(total, left.kind.width))
        for j in code.span(start, stop, width):
            partial.value += left[j] * right[j]
        total = partial.value
    return total


def add_multiple(code: Code, y: Tile, factor: Value, x: Tile, n: Index) -> None:
    """Add `factor` times the vector x to the vector y."""
    for j, (target, source) in entrywise(code, n, y, x):
        target[j] += _repeated(factor, target) * source[j]


def scale_by(code: Code, y: Tile, factor: Value, n: Index) -> None:
    """Multiply the vector y by `factor`."""
    for j, (target,) in entrywise(code, n, y):
        target[j] *= _repeated(factor, target)


def copy(code: Code, source: Tile, target: Tile, n: Index) -> None:
    """Copy the first n entries of a vector."""
    for j, (old, new) in entrywise(code, n, source, target):
        new[j] = old[j]


def fill(code: Code, target: Tile, number: float, n: Index) -> None:
    """Set the first n entries of a vector."""
    for j, (entries,) in entrywise(code, n, target):
        entries[j] = number


def entrywise(code: Code, n: Index, *vectors: Tile) -> Iterator[tuple[Index, list[Tile]]]:
    """Loop over n entries. Yield an index, and views of `vectors` that may take several at once."""
    for start, stop, width in stretches(n, _widths(n, _AT_ONCE, *vectors)):
        for j in code.span(start, stop, width):
            yield j, [_widened(vector, width) for vector in vectors]


def stretches(n: Index, widths: Sequence[int]) -> Iterator[tuple[Index, Index, int]]:
    """Cover range(n) by ranges with these steps, which are falling powers of two that end at 1."""
    start: Index = 0
    for width in widths:
        stop = n // width * width
        yield start, stop, width
        start = stop


def flat(matrix: Tile) -> Tile:
    """Return the entries of a dense matrix as one vector, sharing memory."""
    return Tile(matrix.pointer, matrix.kind)


def tail(tile: Tile, first: Index | tuple[Index, Index]) -> Tile:
    """Return a vector or a matrix from this entry on, sharing memory."""
    return Tile(tile.pointer + tile.offset(first), tile.kind, steps=tile.steps)


def _widths(n: Index, at_once: int, *vectors: Tile) -> tuple[int, ...]:
    """Return how many entries a loop takes at a time, and then each loop over the remainder."""
    kind, steps = vectors[0].kind, [vector.steps[0] for vector in vectors]
    if isinstance(n, int) or not all(isinstance(s, int) and s == kind.width for s in steps):
        return (1,)
    if kind.width > 1:
        return (at_once, 1) if at_once > 1 else (1,)
    # Two registers at a time hide the latency of a sum.
    return 2 * Kind.native(kind.dtype).width, 4, 1


def _widened(vector: Tile, width: int) -> Tile:
    kind = Kind(vector.kind.dtype, vector.kind.width * width)
    return Tile(vector.pointer, kind, steps=vector.steps)


def _repeated(factor: Value, widened: Tile) -> Value:
    lanes = factor.kind.width
    return factor if lanes == 1 else joined([factor] * (widened.kind.width // lanes))


def _folded(value: Value, width: int) -> Value:
    """Add the halves of `value` until `width` lanes are left."""
    while (half := value.kind.width // 2) >= width:
        value = value.shuffled(range(half)) + value.shuffled(range(half, 2 * half))
    return value
