"""Bind nodes of a traced rate to boxes of a rank's cells."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.factoring import factored
from petsctorch.codegen.program import FLAG, Program
from petsctorch.codegen.terms import Term
from petsctorch.models.pde.setting import SLOPE, STATE, UNITS, Offset
from petsctorch.models.pde.traced import Leaf, Traced

# The cells of a box along x, y and z, counted from the rank's first.
Box = tuple[range, ...]


class Window(NamedTuple):
    """Values, (nz, ny, nx, ...), from `reach` cells before the rank's first; of length 1 along
    axes on which they are constant. What follows the cells is contiguous."""

    values: Tensor
    reach: Offset

    def view(self, box: Box, offset: Offset, entry: int = 0) -> Tensor:
        """Return (z, y, x), with strides that do not depend on the box, nor so its kernel."""
        values, start = self.values, self.values.storage_offset() + entry
        shape, strides = [1, 1, 1], [0, 0, 0]
        for axis, cells in enumerate(box):
            at, shape[2 - axis] = len(box) - 1 - axis, len(cells)
            if values.shape[at] > 1:
                strides[2 - axis] = values.stride(at)
                start += values.stride(at) * (cells.start + self.reach[axis] + offset[axis])
        return values.as_strided(shape, strides, start)


class Formula:
    """A program for some outputs, in which the state is v UNITS. The state's array is "v"."""

    def __init__(self, traced: Traced, outputs: Mapping[str, Sequence[int]]) -> None:
        def in_units(leaf: Leaf) -> Term | None:
            if leaf.name == STATE:
                return traced.leaf(STATE, leaf.entry, leaf.offset) * traced.leaf(UNITS, leaf.entry)
            return None

        results = traced.replaced([n for each in outputs.values() for n in each], in_units)
        read, specs = traced.read_by(results), traced.setting.inputs
        state = [node for node, leaf in read.items() if leaf.name == STATE]
        same = {UNITS, *(name for name, spec in specs.items() if not spec.axes)}
        shared = [node for node, leaf in read.items() if leaf.name in same]
        nodes = iter(factored(traced.graph, results, state, shared))
        scaled = {name: [next(nodes) for _ in each] for name, each in outputs.items()}
        read = traced.read_by(node for each in scaled.values() for node in each)
        self._leaves: dict[str, list[Leaf]] = {}
        names, inputs = {STATE: "v", SLOPE: "v_dot"}, dict[str, list[int]]()
        for node, leaf in sorted(read.items(), key=lambda item: item[1]):
            array = names.setdefault(leaf.name, f"input{len(names)}")
            self._leaves.setdefault(array, []).append(leaf)
            inputs.setdefault(array, []).append(node)
        self.program = Program(traced.graph, inputs, scaled)

    def bound(
        self, box: Box, windows: Mapping[str, Window], outputs: Mapping[str, Sequence[Tensor]]
    ) -> Boxwise:
        """`outputs` has views of the box for all but the FLAG."""
        views = {
            array: [windows[name].view(box, offset, entry) for name, offset, entry in leaves]
            for array, leaves in self._leaves.items()
        }
        return Boxwise(self.program, views | {n: outputs[n] for n in outputs if n != FLAG})


def shell(extents: Sequence[int], thickness: Offset) -> tuple[list[Box], Box]:
    """Return boxes that make up the outer layers of the cells, and the box within them."""
    core, boxes = [range(n) for n in extents], []
    for axis in reversed(range(len(core))):
        n, layers = extents[axis], min(thickness[axis], extents[axis] // 2)
        for part in (range(layers), range(n - layers, n)) if layers else ():
            boxes.append((*core[:axis], part, *core[axis + 1 :]))
        core[axis] = range(layers, n - layers)
    return boxes, tuple(core)


def vector_like(shape: Sequence[int], species: int) -> Window:
    """Return the layout of a Vec, for which each call gives the memory."""
    values = torch.empty((*shape, species), dtype=torch.float64, device="meta")
    return Window(values, (0,) * len(shape))
