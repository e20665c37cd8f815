"""Formulas for one cell that may read its neighbours, in stages whose results are stored.

A value at an interface belongs to the cell above it. Offsets are in (x, y, z) order.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from petsctorch.claw.riemann.calling import Data
from petsctorch.codegen.graph import Graph
from petsctorch.codegen.terms import Term

# An object array of Terms. In a product with one Term, the array must come first.
Terms = np.ndarray
Offset = tuple[int, ...]
# From (entries, n) to (entries, n).
Eager = Callable[[torch.Tensor, Data], torch.Tensor]

HERE: Offset = (0, 0, 0)
SOURCES = Q, AUX = "q", "aux"
RESULT = "result"


def along(axis: int, by: int) -> Offset:
    return tuple(by * (each == axis) for each in range(3))


def moved(offset: Offset, by: Offset, sign: int = 1) -> Offset:
    return tuple(a + sign * b for a, b in zip(offset, by, strict=True))


class Margins(NamedTuple):
    """How far a box's first and last cells lie from those of the result's box."""

    lower: Offset = HERE
    upper: Offset = HERE

    def shifted(self, by: Offset) -> "Margins":
        return Margins(moved(self.lower, by), moved(self.upper, by))

    def widths(self) -> Offset:
        """Return the cells that the box has beyond the result's, along each axis."""
        return moved(self.upper, self.lower, -1)


def hull(boxes: Iterable[Margins]) -> Margins:
    lower, upper = zip(*boxes, strict=True)
    return Margins(*(tuple(map(f, *ends, ends[0])) for f, ends in ((min, lower), (max, upper))))


class Read(NamedTuple):
    field: str
    entry: int
    offset: Offset


class Peak(NamedTuple):
    """A value that is never negative or NaN, and the box over which its maximum is wanted."""

    node: int
    margins: Margins


class Field(NamedTuple):
    """What one stage stores: its `nodes`, or the `size` results of a `function` of them."""

    nodes: Sequence[int]
    peak: Peak | None = None
    function: Eager | None = None
    size: int = 0


class Stencil:
    """A graph whose inputs are `numbers`, the same in all cells, and `reads` of stored fields."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.numbers: list[int] = []
        self.reads: dict[int, Read] = {}
        self.fields: dict[str, Field] = {}
        self._nodes: dict[Read, int] = {}

    def terms(self, nodes: Iterable[int], shape: Sequence[int] = (-1,)) -> Terms:
        return np.array([Term(self.graph, node) for node in nodes], object).reshape(shape)

    def number(self) -> Term:
        self.numbers.append(self.graph.input())
        return Term(self.graph, self.numbers[-1])

    def node_of(self, read: Read) -> int:
        if read not in self._nodes:
            self._nodes[read] = self.graph.input()
            self.reads[self._nodes[read]] = read
        return self._nodes[read]

    def entries(self, field: str, count: int) -> Terms:
        return self.terms(self.node_of(Read(field, entry, HERE)) for entry in range(count))

    def reads_of(self, nodes: Iterable[int]) -> dict[int, Read]:
        return {n: self.reads[n] for n in self.graph.needed_by(nodes) if n in self.reads}

    def shifted_nodes(self, nodes: Sequence[int], by: Offset) -> list[int]:
        replacements = {
            node: self.node_of(read._replace(offset=moved(read.offset, by)))
            for node, read in self.reads_of(nodes).items()
        }
        return self.graph.substituted(nodes, replacements)

    def shifted(self, terms: Terms, axis: int, by: int) -> Terms:
        """Return the terms of a neighbour. Those that are not stored are computed again."""
        return self.terms(self.shifted_nodes(nodes_of(terms), along(axis, by)), terms.shape)

    def stored(self, *arrays: Terms, peak: Peak | None = None) -> list[Terms]:
        """End a stage, and return the same values as reads of what it stores."""
        name, varying = f"field{len(self.fields)}", self.graph.depending_on(self.reads)
        nodes = dict.fromkeys(node for terms in arrays for node in nodes_of(terms))
        kept = [node for node in nodes if node in varying and node not in self.reads]
        self.fields[name] = Field(kept, peak)
        reads = dict(zip(kept, nodes_of(self.entries(name, len(kept))), strict=True))
        return [self.terms((reads.get(n, n) for n in nodes_of(a)), a.shape) for a in arrays]

    def called(self, function: Eager, arguments: Terms, count: int) -> Terms:
        """Return the results of a function that has no graph."""
        given, name = (f"field{len(self.fields) + each}" for each in range(2))
        self.fields[given] = Field(nodes_of(arguments))
        self.fields[name] = Field(
            nodes_of(self.entries(given, arguments.size)), None, function, count
        )
        return self.entries(name, count)

    def finish(self, result: Terms) -> None:
        self.fields[RESULT] = Field(nodes_of(result))


def nodes_of(terms: Terms) -> list[int]:
    return [term.node for term in terms.flat]
