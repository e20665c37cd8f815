"""A rate as one graph, whose inputs are entries of windows at offsets from a cell.

Each `shift` cuts the function: its argument is one more result, and its value one more input. What
is left is pointwise, and `codegen` traces it. Joining the cuts again moves inputs to their offsets.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.codegen.derivatives import Derivatives
from petsctorch.codegen.graph import COMPARISONS, ONE, ZERO
from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.calls import Untraceable
from petsctorch.codegen.tracing.closure import Closure
from petsctorch.codegen.tracing.trace import MOST_NODES, flat, trace
from petsctorch.models.pde.conditions import ghost, on_face_from
from petsctorch.models.pde.function import Function
from petsctorch.models.pde.neighbours import About, Neighbours
from petsctorch.models.pde.setting import STATE, Entry, Face, Offset, Setting, along


class Leaf(NamedTuple):
    name: str
    offset: Offset
    entry: int


class _Cut(NamedTuple):
    operand: Tensor
    to: Offset | Face


def _cut_name(number: int) -> str:
    return f"the cut {number}"


class _Cutter(Neighbours):
    """Takes the value of each cut from `inputs`, or, while there are none, from its operand."""

    def __init__(self, facts: Sequence[About], inputs: Mapping[str, Tensor]) -> None:
        super().__init__(facts)
        self._inputs = inputs
        self.cuts: list[_Cut] = []
        self._notes.append(self.cuts)

    def shift(self, a: Tensor, offset: Offset) -> Tensor:
        self.cuts.append(_Cut(a.clone(), offset))
        return self._inputs.get(_cut_name(len(self.cuts) - 1), a).clone()

    on_face = shift  # type: ignore[assignment]


def _cut_open(
    function: Function, setting: Setting, facts: Sequence[About], inputs: Mapping[str, Tensor]
) -> list[Tensor]:
    cutter = _Cutter(facts, inputs)
    value, diffusivities = function(setting, inputs, cutter)
    # The offsets are no tensors, but a change in them must show.
    offsets = value.new_tensor([step for cut in cutter.cuts for step in cut.to])
    operands = [cut.operand for cut in cutter.cuts]
    return [value, *operands, *diffusivities.values(), offsets.expand(len(value), -1)]


class Traced:
    """Raises Untraceable or MixesCells, as `trace` does. Not collective.

    Attributes:
        rates: The node of each species' rate. They hold in every cell, and read the state only
            within the domain, as other values are masked by the marks of the boundary's cells.
        leaves: What each input of the graph stands for.
        weights: What the function closes over that requires a gradient.
    """

    def __init__(
        self,
        function: Function,
        setting: Setting,
        examples: Mapping[str, Tensor],
        facts: Sequence[About],
    ) -> None:
        self.setting, self.centre, dry = setting, (0,) * setting.dim, _Cutter(facts, {})
        with torch.no_grad():
            keys = list(function(setting, examples, dry).diffusivities)
        cell = dict(examples) | {_cut_name(n): cut.operand for n, cut in enumerate(dry.cuts)}
        call = partial(_cut_open, function, setting, facts)
        found = trace(call, cell, [name for name, spec in setting.inputs.items() if not spec.axes])
        self._closure = None if function.is_constant else Closure(call, cell, function.rate)
        self.graph = graph = found.graph
        self.weights = found.weights
        self.leaves = {
            node: Leaf(name, self.centre, entry)
            for name in setting.inputs
            for entry, node in enumerate(flat([found.inputs[name]]))
        }
        self._nodes = {leaf: node for node, leaf in self.leaves.items()}
        self._marks = {face.input("cells") for face in setting.conditions}
        value, *others, _ = (flat([each]) for each in found.results)

        joined: dict[int, int] = {}
        local = {node: ZERO for node, leaf in self.leaves.items() if leaf.name in self._marks}
        reals = {n for n, leaf in self.leaves.items() if self._is_real(leaf.name)}
        for number, (cut, operands) in enumerate(zip(dry.cuts, others, strict=False)):
            inputs = flat([found.inputs[_cut_name(number)]])
            if isinstance(cut.to, Face):
                results = self._on_face(operands, cut.to, joined, reals)
            else:
                results = self._shifted(graph.substituted(operands, joined), cut.to)
            joined |= zip(inputs, results, strict=True)
            reals.update(inputs if cut.operand.is_floating_point() else ())
            if keys:
                local |= zip(inputs, graph.substituted(operands, local), strict=True)
        diffusivities = graph.substituted((k for (k,) in others[len(dry.cuts) :]), local)
        self._diffusivities = dict(zip(keys, diffusivities, strict=True))
        self.rates = self._with_ghosts(graph.substituted(value, joined), 0)
        if len(graph.needed_by(self.rates)) > MOST_NODES // 4:
            raise Untraceable(f"it has over {MOST_NODES // 4:,} operations")

    def has_changed(self) -> bool:
        """Say whether something that the function closes over has."""
        try:
            return self._closure is not None and self._closure.has_changed()
        except Exception:  # It may call other operators now. A new trace shows any real fault.
            return True

    def leaf(self, name: str, entry: int = 0, offset: Offset | None = None) -> Term:
        """Return an input. One that the setting does not list lies in the cell itself."""
        axes = self.setting.inputs[name].axes if name in self.setting.inputs else ()
        key = Leaf(name, tuple(n * (a in axes) for a, n in enumerate(offset or self.centre)), entry)
        if key not in self._nodes:
            self._nodes[key] = self.graph.input()
            self.leaves[self._nodes[key]] = key
        return Term(self.graph, self._nodes[key])

    def read_by(self, results: Iterable[int]) -> dict[int, Leaf]:
        return {n: self.leaves[n] for n in self.graph.needed_by(results) if n in self.leaves}

    def replaced(self, results: Sequence[int], new: Callable[[Leaf], Term | None]) -> list[int]:
        """Return `results` with the inputs for which `new` has something else."""
        found = {node: new(leaf) for node, leaf in self.read_by(results).items()}
        changes = {node: term.node for node, term in found.items() if term is not None}
        return self.graph.substituted(results, changes)

    def inside(self, results: Sequence[int]) -> list[int]:
        """Return what `results` are in cells far from the boundary."""
        zero = Term(self.graph, ZERO)
        return self.replaced(results, lambda leaf: zero if leaf.name in self._marks else None)

    @cached_property
    def jacobian(self) -> dict[Entry, int]:
        """The derivatives of the rates by the state that are not always zero.

        Where one reaches beyond the boundary it has no meaning, and is left as on the inside.
        """
        graph, state = self.graph, self._state_read_by(self.rates)
        seeds = {node: {leaf: ONE} for node, leaf in state.items()}
        rows = Derivatives(graph, finite=True).forward(self.rates, seeds)
        by_offset: dict[Offset, dict[Entry, int]] = {}
        for row, slopes in enumerate(rows):
            for (_, offset, column), node in slopes.items():
                by_offset.setdefault(offset, {})[offset, row, column] = node
        found: dict[Entry, int] = {}
        for offset, entries in by_offset.items():
            passed = {
                self.leaf(face.input("cells"), 0, _along(offset, face.axis, face.side * n)).node: 0
                for face in self.setting.conditions
                for n in range(face.side * offset[face.axis])
            }
            found |= zip(entries, graph.substituted(entries.values(), passed), strict=True)
        return {entry: node for entry, node in sorted(found.items()) if node != ZERO}

    @cached_property
    def jumps(self) -> set[Entry]:
        """The entries in the cell itself through which a rate may jump, whatever its slope."""
        nodes, found = self.graph.nodes, set()
        for row, rate in enumerate(self.rates):
            needed = self.graph.needed_by([rate])
            steps = [n for n in needed if nodes[n].operation in (*COMPARISONS, "floor")]
            own = (leaf for leaf in self._state_read_by(steps).values() if not any(leaf.offset))
            found |= {(self.centre, row, leaf.entry) for leaf in own}
        return found

    def _state_read_by(self, results: Iterable[int]) -> dict[int, Leaf]:
        return {node: leaf for node, leaf in self.read_by(results).items() if leaf.name == STATE}

    def _is_real(self, name: str) -> bool:
        return self.setting.inputs[name].dtype.is_floating_point

    def _shifted(self, results: Sequence[int], by: Offset) -> list[int]:
        return self.replaced(
            results, lambda leaf: self.leaf(leaf.name, leaf.entry, _added(leaf.offset, by))
        )

    def _on_face(
        self, operands: Sequence[int], face: Face, joined: Mapping[int, int], reals: set[int]
    ) -> list[int]:
        graph = self.graph
        read = [node for node in graph.needed_by(operands) if node in reals]
        here = [joined.get(node, node) for node in read]
        there = self._shifted(here, face.offset(self.setting.dim))
        means = {
            node: a if a == b else ((Term(graph, a) + Term(graph, b)) * 0.5).node
            for node, a, b in zip(read, here, there, strict=True)
        }
        inwards = Face(face.axis, -face.side).offset(self.setting.dim)
        for node in read:
            name, _, entry = self.leaves.get(node, Leaf("", self.centre, 0))
            if name in self.setting.parameters and face.axis in self.setting.inputs[name].axes:
                means[node] = on_face_from(Term(graph, node), self.leaf(name, entry, inwards)).node
        mark = self.leaf(face.input("cells")).node
        return graph.substituted(operands, {**joined, **means, mark: ZERO})

    def _with_ghosts(self, results: Sequence[int], first_axis: int) -> list[int]:
        return self.replaced(
            results, lambda leaf: self._ghosted(leaf, first_axis) if leaf.name == STATE else None
        )

    def _ghosted(self, leaf: Leaf, axis: int) -> Term:
        """Return the state, or its ghost if it lies beyond a face along this axis or a later."""
        _, offset, species = leaf
        if axis == self.setting.dim:
            return self.leaf(STATE, species, offset)
        value, steps = self._ghosted(leaf, axis + 1), abs(offset[axis])
        face = Face(axis, 1 if offset[axis] > 0 else -1)

        def at(step: int) -> Offset:
            return _along(offset, axis, face.side * step)

        def given(image: Offset, what: str) -> Term:
            if what != "diffusivity":
                return self.leaf(face.input(what), species, offset)
            k = self._shifted([self._diffusivities.get((face, species), ONE)], image)
            return Term(self.graph, self._with_ghosts(k, axis + 1)[0])

        for last in range(steps if face in self.setting.conditions else 0):
            image = 2 * last + 1 - steps
            widths = [self.leaf(along("width", axis), 0, at(n)) for n in range(image, last + 1)]
            beyond = ghost(
                self.setting.conditions[face][species],
                self._ghosted(Leaf(STATE, at(image), species), axis + 1),
                sum((2 * width for width in widths[1:]), widths[0]),
                partial(given, at(image)),
                Term.where,
            )
            value = self.leaf(face.input("cells"), 0, at(last)).where(beyond, value)
        return value


def _added(first: Offset, second: Offset) -> Offset:
    return tuple(map(operator.add, first, second))


def _along(offset: Offset, axis: int, step: int) -> Offset:
    return (*offset[:axis], step, *offset[axis + 1 :])
