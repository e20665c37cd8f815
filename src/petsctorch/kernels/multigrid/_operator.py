"""A level's matrix: which entries it has, where they are stored, and how a formula reads them.

In place of the entry that couples two unknowns of one point, the sum of all their entries is kept,
always in float64. The *links* to other points can then be rounded to float32 without making a
source of every point, which a jump of 1e8 in the coefficients would not survive.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import torch

from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._formulas import Kernels, Reader, Results, bind, bind_each
from petsctorch.kernels.multigrid._planes import (
    HERE,
    Points,
    Source,
    Space,
    Triple,
    in_planes,
    shape_of,
)
from petsctorch.kernels.pages import allocate

Pair = tuple[int, int]
Made = TypeVar("Made")


class Key(NamedTuple):
    """The entries from unknown `row` of each point to unknown `column` of a neighbour."""

    offset: Triple
    row: int
    column: int

    @property
    def mirrored(self) -> "Key":
        """The same entries, seen in the transpose."""
        return Key(tuple(-steps for steps in self.offset), self.column, self.row)

    def turned(self, order: Triple) -> "Key":
        """Return the same entries on a grid whose axis k is axis `order[k]` of this one."""
        return self._replace(offset=tuple(self.offset[axis] for axis in order))


@dataclass(frozen=True)
class Pattern:
    """The entries of a stencil with `size` unknowns at a point.

    If `folded`, the links are symmetric, and only one of each two is stored. The `passive` unknowns
    have no links to their own kind on the finest level, so any that they have come from coarsening.
    """

    size: int
    links: tuple[Key, ...]
    pairs: tuple[Pair, ...]
    folded: bool
    passive: frozenset[int]

    @classmethod
    def of(cls, size: int, keys: Iterable[Key]) -> Self:
        """Return the pattern of a finest level."""
        keys = set(keys)
        pairs = {key[1:] for key in keys} | {(i, i) for i in range(size)}
        links = sorted((key for key in keys if key.offset != HERE), key=_in_memory_order)
        passive = frozenset(range(size)) - {key.row for key in links if key.row == key.column}
        return cls(size, tuple(links), tuple(sorted(pairs)), False, passive)

    @property
    def keys(self) -> set[Key]:
        return {*self.links, *(Key(HERE, *pair) for pair in self.pairs)}

    @functools.cached_property
    def link_planes(self) -> dict[Key, int]:
        stored = (key for key in self.links if not self.folded or key.offset[::-1] > HERE)
        return {key: plane for plane, key in enumerate(stored)}

    def place_of(self, key: Key, transpose: bool) -> tuple[int, Triple] | None:
        """Return the plane of a link, or of the transpose's, and the offset of its place there."""
        if key in self.link_planes and (self.folded or not transpose):
            return self.link_planes[key], HERE
        if key.mirrored in self.link_planes and (self.folded or transpose):
            return self.link_planes[key.mirrored], key.offset
        return None

    @functools.cached_property
    def sum_planes(self) -> dict[Pair, int]:
        return {pair: plane for plane, pair in enumerate(self.pairs)}

    @functools.cached_property
    def offsets(self) -> dict[Pair, list[Triple]]:
        """The offsets of each pair's links."""
        found: dict[Pair, list[Triple]] = {pair: [] for pair in self.pairs}
        for offset, *pair in self.links:
            found[pair[0], pair[1]].append(offset)
        return found

    @functools.cached_property
    def reach(self) -> Triple:
        return tuple(max((abs(key.offset[a]) for key in self.links), default=0) for a in range(3))

    def margins(self, space: Space) -> Triple:
        """Return how far beyond a box coarsening reads rows: further where it may take a spline."""
        return tuple((axis in space.axes) * (1 + (self.reach[axis] > 1)) for axis in range(3))

    @property
    def is_plain_star(self) -> bool:
        """Whether unknowns are linked only to their own kind, at the nearest points."""
        return all(k.row == k.column and sum(map(abs, k.offset)) == 1 for k in self.links)

    @functools.cached_property
    def local_pairs(self) -> set[Pair]:
        """The pairs of reactions: unknowns that meet only within a point, and each with itself."""
        across = {(i, j) for i, j in self.pairs if i != j and not self.offsets[i, j]}
        return across | {(i, i) for pair in across for i in pair}


def _in_memory_order(key: Key) -> tuple[Triple, int, int]:
    return key.offset[::-1], key.row, key.column


class Operator:
    """A matrix on a rank's box, all zero at first, with the ghosts that coarsening reads."""

    def __init__(self, space: Space, pattern: Pattern, dtype: torch.dtype) -> None:
        self.space, self.pattern = space, pattern
        # A link may be read at its other end.
        beyond = pattern.margins(space)
        widths = tuple(more + reach for more, reach in zip(beyond, pattern.reach, strict=True))
        self.links = space.planes(len(pattern.link_planes), widths, dtype)
        self.sums = space.planes(len(pattern.pairs), beyond, torch.float64)
        self._made: dict[Hashable, Any] = {}

    @property
    def nbytes(self) -> int:
        return self.links.data.nbytes + self.sums.data.nbytes

    def fits(self, space: Space, pattern: Pattern, dtype: torch.dtype) -> bool:
        return self.space is space and (self.pattern, self.links.data.dtype) == (pattern, dtype)

    def remembered(self, make: Callable[..., Made], *constants: Hashable) -> Made:
        """Return `make(self, *constants)`, which is called once. It must not keep the operator."""
        if (make, constants) not in self._made:
            self._made[make, constants] = make(self, *constants)
        return self._made[make, constants]

    def holds_anywhere(self, formula: Callable[..., Results], *constants: Hashable) -> bool:
        """Say whether the FLAG of `formula(reader, pattern, *constants, unknown)` ever holds."""
        return all(self.space.box) and self.remembered(_on_own_rows, formula, *constants)()

    def exchange(self) -> None:
        self.links.exchange()
        self.sums.exchange()

    def at(self, points: Points) -> dict[str, Source]:
        """Return the sources that `Entries` reads."""
        return {"links": self.links.at(points), "sums": self.sums.at(points)}

    def coefficients(self) -> dict[Triple, torch.Tensor]:
        """Return float64 copies of the box's blocks by offset, as in `kernels/coefficients.py`."""
        pattern, shape = self.pattern, shape_of(self.space.box)
        is_full = any(key.row != key.column for key in pattern.links)
        blocks = {key.offset: (pattern.size,) * (1 + is_full) for key in pattern.links}
        found = {
            offset: allocate((*shape, *block), torch.float64, self.space.device)
            for offset, block in (blocks | {HERE: (pattern.size,) * 2}).items()
        }
        for offset, values in found.items():
            out, is_block = in_planes(values.flatten(3).unbind(-1)), values.ndim == 5
            bind(_block, pattern, offset, is_block, out=out, **self.at(self.space.box))()
        return found


def _on_own_rows(
    operator: Operator, formula: Callable[..., Results], *constants: Hashable
) -> Kernels:
    sources = operator.at(operator.space.box)
    return bind_each(operator.pattern.size, formula, operator.pattern, *constants, **sources)


class Entries:
    """An Operator in a formula. `at` is the offset of the row's point from the formula's."""

    def __init__(self, read: Reader, pattern: Pattern) -> None:
        self._read, self._pattern = read, pattern

    def link(self, key: Key, at: Triple = HERE, *, transpose: bool = False) -> Term:
        if (place := self._pattern.place_of(key, transpose)) is None:
            return self._read.zero
        return self._read("links", place[0], tuple(map(sum, zip(at, place[1], strict=True))))

    def links(self, row: int, column: int, at: Triple = HERE) -> dict[Triple, Term]:
        offsets = self._pattern.offsets.get((row, column), ())
        return {offset: self.link(Key(offset, row, column), at) for offset in offsets}

    def sum(self, row: int, column: int, at: Triple = HERE) -> Term:
        plane = self._pattern.sum_planes.get((row, column))
        return self._read.zero if plane is None else self._read("sums", plane, at)

    def centre(self, row: int, column: int) -> Term:
        return self.sum(row, column) - self._read.total(self.links(row, column).values())


def remainder(read: Reader, pattern: Pattern, transpose: bool, i: int) -> Term:
    """Return b − L x, for the links L."""
    keys = (key.mirrored for key in pattern.links) if transpose else pattern.links
    link = Entries(read, pattern).link
    return read("b", i) - read.total(
        link(key, transpose=transpose) * read("x", key.column, key.offset)
        for key in keys
        if key.row == i
    )


def residual(read: Reader, pattern: Pattern, transpose: bool, i: int) -> Results:
    entries = Entries(read, pattern)
    own = read.total(
        (entries.centre(j, i) if transpose else entries.centre(i, j)) * read("x", j)
        for j in range(pattern.size)
    )
    return {("out", i): remainder(read, pattern, transpose, i) - own}


def _block(read: Reader, pattern: Pattern, offset: Triple, is_full: bool) -> Results:
    entries, each = Entries(read, pattern), range(pattern.size)
    pairs = [(i, j) for i in each for j in each if is_full or i == j]
    return {
        ("out", at): entries.link(Key(offset, *pair)) if any(offset) else entries.centre(*pair)
        for at, pair in enumerate(pairs)
    }
