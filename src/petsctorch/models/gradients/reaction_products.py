"""The `Product` of a reaction, which couples no cells."""

import math
import weakref
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.derivatives import Derivatives
from petsctorch.codegen.graph import ZERO
from petsctorch.codegen.program import FLAG, Program
from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.weights import Weights
from petsctorch.models.gradients.following import Following
from petsctorch.models.gradients.products import (
    Product,
    Slopes,
    Source,
    cells_in_planes,
    new_planes,
    slopes_of,
    steepness,
)
from petsctorch.models.mechanism import Mechanism
from petsctorch.models.reaction import Reaction

_kept: weakref.WeakKeyDictionary[Mechanism, "_Kernels"] = weakref.WeakKeyDictionary()


def reaction_product(
    reaction: Reaction, weights: Weights, names: Collection[str], shape: tuple[int, ...]
) -> Product:
    """Return the product by `weights` and by the inputs among `names`, on cells of this `shape`."""
    own = [name for name in reaction.inputs if name in names]
    if reaction.mechanism is None or weights.obstacle:
        return _Eager(reaction, weights, own, shape)
    return _Compiled(reaction, reaction.mechanism, own, shape)


class _Kernels:
    """They write `rows`, a cell's slopes by its inputs, and `planes` of those by the weights."""

    def __init__(self, mechanism: Mechanism, names: list[str]) -> None:
        graph, state, time, inputs, rates = mechanism.nodes
        v, units, w, factors = ([Term(graph, graph.input()) for _ in state] for _ in range(4))
        by_rate = [a * b for a, b in zip(w, factors, strict=True)]
        wanted, weights = [node for name in names for node in inputs[name]], mechanism.weights
        slopes = Derivatives(graph, finite=False).transposed(
            rates, [each.node for each in by_rate], [*wanted, *weights.nodes]
        )
        rows, by_weights = slopes[: len(wanted)], slopes[len(wanted) :]
        found = dict(zip([*wanted, *weights.nodes], slopes, strict=True))
        own = {name: inputs[name] for name in names}
        self.slopes = slopes_of(set(graph.needed_by(rates)), own, weights, found)
        flag = steepness(graph, rates, by_rate, state).node
        outputs = {"rows": rows, "planes": by_weights, FLAG: [flag] * (flag != ZERO)}
        in_units = {y: (a * b).node for y, a, b in zip(state, v, units, strict=True)}
        given = {"v": v, "units": units, "w": w, "factors": factors}
        self._program = Program(
            graph,
            {name: [term.node for term in terms] for name, terms in given.items()}
            | {"t": [time], "inputs": [node for nodes in inputs.values() for node in nodes]},
            {name: graph.substituted(nodes, in_units) for name, nodes in outputs.items() if nodes},
        )
        self.names, self.is_needed = names, bool(self._program.outputs)
        self._bound: dict[tuple[int, torch.device], tuple[Boxwise, Tensor]] = {}

    def bound(self, cells: int, like: Tensor) -> tuple[Boxwise, Tensor]:
        """Return the kernel for so many cells, and its planes."""
        if (cells, like.device) not in self._bound:
            lengths = self._program.inputs | self._program.outputs
            views = {
                name: torch.empty(
                    (n,) if name in ("units", "factors") else (cells, n),
                    dtype=torch.float64,
                    device="meta",
                ).unbind(-1)
                for name, n in lengths.items()
                if name not in ("t", "planes", FLAG)
            }
            planes = new_planes(lengths.get("planes", 0), cells, like)
            kernel = Boxwise(self._program, views | {"planes": planes.unbind()})
            self._bound[cells, like.device] = kernel, planes
        return self._bound[cells, like.device]


class _OfReaction:
    """The result is a row for each cell, and then the weights' entries."""

    def __init__(
        self, reaction: Reaction, weights: Weights, names: list[str], shape: tuple[int, ...]
    ) -> None:
        self._reaction, self._weights, self._shape = reaction, weights, shape
        self._inputs = {name: reaction.inputs[name] for name in names}
        self._widths = [math.prod(values.shape[1:]) for values in self._inputs.values()]
        self._slopes: Slopes = {}
        self._in_rows = math.prod(shape) * sum(self._widths)
        self.size = self._in_rows + sum(tensor.numel() for tensor in weights.tensors)

    def gradients(self, total: Tensor) -> Iterator[tuple[Source, Tensor]]:
        rows, by_weights = self._split(total)
        for (name, values), part in zip(self._inputs.items(), rows.split(self._widths, 1)):  # noqa: B905
            yield name, part.reshape(*self._shape, *values.shape[1:])
        yield from zip(self._weights.tensors, self._weights.split(by_weights), strict=True)

    def _split(self, result: Tensor) -> tuple[Tensor, Tensor]:
        rows = result[: self._in_rows].view(math.prod(self._shape), sum(self._widths))
        return rows, result[self._in_rows :]


class _Compiled(_OfReaction):
    is_eager = False

    def __init__(
        self, reaction: Reaction, mechanism: Mechanism, names: list[str], shape: tuple[int, ...]
    ) -> None:
        super().__init__(reaction, mechanism.weights, names, shape)
        if mechanism not in _kept or _kept[mechanism].names != names:
            _kept[mechanism] = _Kernels(mechanism, names)
        self._kernels = _kept[mechanism]
        self.is_needed = self._kernels.is_needed

    def move_to(self, time: float, v: Tensor, units: Tensor) -> None:
        self._at = time, v, units

    def write(self, w: Tensor, factors: Tensor, out: Tensor) -> bool:
        (time, v, units), (rows, by_weights) = self._at, self._split(out)
        most = cells_in_planes(len(by_weights)) if len(by_weights) else len(v)
        by_weights.zero_()
        arrays, is_steep = {"v": v, "w": w, "inputs": self._reaction.columns, "rows": rows}, False
        for first in range(0, len(v), most):
            kernel, planes = self._kernels.bound(min(most, len(v) - first), v)
            own = {name: values[first : first + most] for name, values in arrays.items()}
            is_steep |= kernel(t=time, units=units, factors=factors, **own)
            if len(by_weights):
                by_weights += planes.sum(dim=1)
        return not is_steep

    def slopes(self) -> Slopes:
        return self._kernels.slopes


class _Eager(_OfReaction):
    is_needed = is_eager = True
    _following: Following | None = None

    def move_to(self, time: float, v: Tensor, units: Tensor) -> None:
        self._time, self._y, self._following = time, v * units, None

    def write(self, w: Tensor, factors: Tensor, out: Tensor) -> bool:
        if self._following is None:
            self._following = Following(self._rates, self._inputs, self._weights.tensors)
            self._following.note(self._slopes)
        is_finite, by_inputs, by_weights = self._following.pulled(w * factors)
        rows, rest = self._split(out)
        if by_inputs:
            rows.copy_(torch.cat([each.reshape(len(w), -1) for each in by_inputs], dim=1))
        rest.copy_(by_weights)
        return is_finite

    def slopes(self) -> Slopes:
        return self._slopes

    def _rates(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        y, reaction = self._y.clone().requires_grad_(), self._reaction
        t = y.new_full((len(y),), self._time)
        return y, reaction.function.rates(y, t, reaction.inputs | inputs)
