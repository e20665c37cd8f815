"""The compiled transposed derivative of a traced rate by the windows of its inputs.

A kernel writes a plane of cells for each entry that the rate reads, and the planes are added to
the windows at their offsets. Boundary values have a kernel of their own, for the outer cells alone.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.derivatives import Derivatives
from petsctorch.codegen.graph import ZERO
from petsctorch.codegen.program import FLAG
from petsctorch.models.gradients.products import (
    cells_in_planes,
    new_planes,
    slopes_of,
    steepness,
)
from petsctorch.models.pde.boxes import Box, Formula, Window, shell, vector_like
from petsctorch.models.pde.discretisation import Discretisation
from petsctorch.models.pde.inputs import Ghosted
from petsctorch.models.pde.setting import SLOPE, STATE, UNITS
from petsctorch.models.pde.traced import Leaf

_FACTORS = "the factors"


class _Run(NamedTuple):
    """A kernel on one box. The sums of its `uniform` planes belong at `places` of the result."""

    kernel: Boxwise
    uniform: Tensor
    places: Tensor
    targets: list[tuple[Tensor, Tensor]]


class RateKernels:
    """The result has the windows of `names`, and then the weights. Only `load` is collective.

    Attributes:
        checks: Whether a slope by the state may fail to be finite.
        slopes: As for a `Product`.
    """

    @torch.inference_mode(False)
    def __init__(self, discretised: Discretisation, names: list[str]) -> None:
        assert discretised.formulas is not None
        self.names, self._traced = names, discretised.formulas.traced
        traced, self._windows = self._traced, discretised.evaluator.windows
        self._grid, self._margin = discretised.inputs.mesh.grid, discretised.formulas.margin
        self._on_faces, species = discretised.inputs.conditions.specs, range(traced.setting.species)
        graph, read, weights = traced.graph, traced.read_by(traced.rates), traced.weights
        w = [traced.leaf(SLOPE, i) * traced.leaf(_FACTORS, i) for i in species]
        wanted = {node: leaf for node, leaf in read.items() if leaf.name in names}
        slopes = Derivatives(graph, finite=False).transposed(
            traced.rates, [each.node for each in w], [*wanted, *weights.nodes]
        )
        self._by_weights = slopes[len(wanted) :]
        pairs = zip(wanted.values(), slopes, strict=False)
        self._by_leaves = {leaf: node for leaf, node in sorted(pairs) if node != ZERO}
        found = dict(zip([*wanted, *weights.nodes], slopes, strict=True))
        own = {name: [node for node in wanted if wanted[node].name == name] for name in names}
        self.slopes = slopes_of(set(graph.needed_by(traced.rates)), own, weights, found)
        state = [node for node, leaf in read.items() if leaf.name == STATE]
        self._flag = steepness(graph, traced.rates, w, state).node
        self.checks = self._flag != ZERO
        self._ghosted: Ghosted | None = None

    @torch.inference_mode(False)
    def load(self, v: Tensor) -> None:
        if self._ghosted is None:
            self._ghosted = Ghosted(self._grid, self._windows.reaches[STATE], v.shape[1], v.device)
            self._runs: list[_Run] | None = None
        self._ghosted.owned.copy_(v.view(self._ghosted.owned.shape))
        self._ghosted.exchange()

    def write(self, w: Tensor, factors: Tensor, out: Tensor) -> bool:
        if self._runs is None:
            self._runs = self._bound()
        self._factors.copy_(factors)
        self._result.zero_()
        is_steep = False
        for kernel, uniform, places, targets in self._runs:
            is_steep |= kernel(v_dot=w)
            if len(places):
                self._result.index_add_(0, places, uniform.sum(dim=1))
            for target, plane in targets:
                target += plane.sum_to_size(target.shape)
        out.copy_(self._result)
        return not is_steep

    @torch.inference_mode(False)
    def _bound(self) -> list[_Run]:
        windows, extents = self._windows, self._grid.shape[::-1]
        sizes = [windows[name].numel() for name in self.names]
        self._starts = dict(zip(self.names, itertools.accumulate([0, *sizes]), strict=False))
        self._factors = torch.ones_like(windows[UNITS])
        self._result = self._factors.new_zeros(sum(sizes) + len(self._by_weights))
        whole = [tuple(map(range, extents))]
        outer, _ = shell(extents, self._margin)
        if any(n < 2 * layers for n, layers in zip(extents, self._margin, strict=True)):
            outer = whole
        in_cells = [leaf for leaf in self._by_leaves if leaf.name not in self._on_faces]
        on_faces = [leaf for leaf in self._by_leaves if leaf.name in self._on_faces]
        by_weights = list(enumerate(self._by_weights, sum(sizes)))
        return [
            *self._runs_for(in_cells, by_weights, self._flag, whole),
            *self._runs_for(on_faces, [], ZERO, outer),
        ]

    def _runs_for(
        self, leaves: list[Leaf], sums: list[tuple[int, int]], flag: int, boxes: Sequence[Box]
    ) -> Iterator[_Run]:
        """`sums` has places in the result, and the nodes whose sums belong there."""
        specs, windows = self._traced.setting.inputs, self._windows
        varying = [leaf for leaf in leaves if specs[leaf.name].axes]
        sums = sums + [
            (self._starts[leaf.name] + leaf.entry, self._by_leaves[leaf])
            for leaf in leaves
            if not specs[leaf.name].axes
        ]
        nodes = [node for _, node in sums] + [self._by_leaves[leaf] for leaf in varying]
        outputs = {"planes": nodes, FLAG: [flag] * (flag != ZERO)}
        boxes = [slab for box in boxes for slab in _slabs(box, cells_in_planes(len(nodes)))]
        if not (boxes and any(outputs.values())):
            return
        formula = Formula(self._traced, {name: each for name, each in outputs.items() if each})
        planes = new_planes(len(nodes), max(map(_count, boxes)), self._result)
        places = torch.tensor([at for at, _ in sums], dtype=torch.int64, device=planes.device)
        read = self._read()
        for box in boxes:
            own = planes[:, : _count(box)]
            views = own.unflatten(1, (*[1] * (3 - len(box)), *map(len, box[::-1]))).unbind()
            targets = []
            for (name, offset, entry), plane in zip(varying, views[len(sums) :], strict=True):
                values = self._result[self._starts[name] :][: windows[name].numel()]
                window = Window(values.view(windows[name].shape), windows.reaches[name])
                view = window.view(box, offset, entry)
                targets.append((view[tuple(slice(None if s else 1) for s in view.stride())], plane))
            kernel = formula.bound(box, read, {"planes": views} if nodes else {})
            yield _Run(kernel, own[: len(sums)], places, targets)

    def _read(self) -> dict[str, Window]:
        assert self._ghosted is not None
        reaches, centre = self._windows.reaches, self._traced.centre
        values = self._windows | {STATE: self._ghosted.whole, _FACTORS: self._factors}
        found = {name: Window(each, reaches.get(name, centre)) for name, each in values.items()}
        return found | {SLOPE: vector_like(self._grid.shape, self._traced.setting.species)}


def _count(box: Box) -> int:
    return math.prod(map(len, box))


def _slabs(box: Box, most: int) -> Iterator[Box]:
    """Cut a box across its last axis into parts of about `most` cells."""
    *others, last = box
    layers = max(most // max(_count(tuple(others)), 1), 1)
    for first in range(0, len(last) if _count(box) else 0, layers):
        yield (*others, last[first : first + layers])
