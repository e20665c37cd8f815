"""Turn a formula for one point into a kernel on views of planes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import torch

from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.graph import ZERO, Graph
from petsctorch.codegen.program import FLAG, Program
from petsctorch.codegen.streams import Shifts
from petsctorch.codegen.terms import Term
from petsctorch.kernels.multigrid._planes import HERE, Source, Triple, Window

_Place = tuple[int, Triple]
_Places = dict[str, list[_Place]]
# What a formula gives for each output and plane.
Results = Mapping[tuple[str, int], Term]


class Reader:
    """Gives a formula the planes of its inputs, at its own point or at an offset."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.zero = Term(self.graph, ZERO)
        self.nodes: dict[str, dict[tuple[int, Triple], int]] = defaultdict(dict)

    def __call__(self, name: str, plane: int = 0, at: Triple = HERE) -> Term:
        known = self.nodes[name]
        if (plane, at) not in known:
            known[plane, at] = self.graph.input()
        return Term(self.graph, known[plane, at])

    def total(self, terms: Iterable[Term]) -> Term:
        """Add in pairs, so that the additions need not wait for each other."""
        terms = list(terms)
        while len(terms) > 1:
            terms = [sum(terms[at : at + 2], self.zero) for at in range(0, len(terms), 2)]
        return terms[0] if terms else self.zero


def bind(formula: Callable[..., Results], *constants: Hashable, **sources: Source) -> Boxwise:
    """Return the kernel of `formula(reader, *constants)`, whose arrays come from `sources`.

    Its arithmetic is in float64, unless it writes "out" and all its arrays are in float32.
    """
    program, places = _traced(formula, constants)
    views = {name: _views(sources[name], some) for name, some in places.items()}
    is_narrow = "out" in views and all(each[0].dtype == torch.float32 for each in views.values())
    return Boxwise(program, views, torch.float32 if is_narrow else torch.float64)


def _views(source: Source, places: list[_Place]) -> Shifts | list[torch.Tensor]:
    return source.shifts(places) if isinstance(source, Window) else [source(*at) for at in places]


class Kernels(list[Boxwise]):
    def __call__(self) -> bool:
        """Run them all, and say whether any flagged a point."""
        return sum(kernel() for kernel in self) > 0


def bind_each(
    count: int, formula: Callable[..., Results], *constants: Hashable, **sources: Source
) -> Kernels:
    """Return the kernels of `formula(reader, *constants, i)` for each i.

    Species that diffuse alike share one kernel, however many they are, on different planes.
    """
    first = bind(formula, *constants, 0, **sources)
    kernels = Kernels([first])
    for i in range(1, count):
        if (moves := _moves(formula, constants, i)) is None:
            kernels.append(bind(formula, *constants, i, **sources))
            continue
        distances = {
            name: int(
                sources[name](*after).storage_offset() - sources[name](*before).storage_offset()
            )
            for name, before, after in moves
        }
        kernels.append(first.moved(distances))
    return kernels


@functools.lru_cache(maxsize=4096)
def _moves(
    formula: Callable[..., Results], constants: tuple[Hashable, ...], i: int
) -> list[tuple[str, _Place, _Place]] | None:
    """Return where each array's first place goes, if case i is case 0 on later planes."""
    (first, before), (program, after) = (_traced(formula, (*constants, case)) for case in (0, i))
    if program != first or not torch.equal(program.constants, first.constants):
        return None
    for name, places in before.items():
        later = after[name][0][0] - places[0][0]
        if later < 0 or after[name] != [(plane + later, at) for plane, at in places]:
            return None
    return [(name, places[0], after[name][0]) for name, places in before.items()]


@functools.lru_cache(maxsize=4096)
def _traced(
    formula: Callable[..., Results], constants: tuple[Hashable, ...]
) -> tuple[Program, _Places]:
    read = Reader()
    outputs: dict[str, list[int]] = defaultdict(list)
    places: _Places = defaultdict(list)
    for (name, plane), term in formula(read, *constants).items():
        outputs[name].append(term.node)
        if name != FLAG:
            places[name].append((plane, HERE))
    needed = set(read.graph.needed_by(node for nodes in outputs.values() for node in nodes))
    inputs: dict[str, list[int]] = defaultdict(list)
    for name, nodes in read.nodes.items():
        for place, node in nodes.items():
            if node in needed:
                inputs[name].append(node)
                places[name].append(place)
    return Program(read.graph, inputs, outputs), dict(places)


def copied(read: Reader, count: int) -> Results:
    return {("out", plane): read("source", plane) for plane in range(count)}
