"""Products of a rate's transposed derivative by its inputs with a vector, and what they share."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from petsctorch.codegen.derivatives import Derivatives
from petsctorch.codegen.graph import ZERO, Graph
from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.weights import Weights

# An input in cells, by its name, or a tensor that a function closes over.
Source = str | Tensor
# By that name, or the tensor's id.
Slopes = dict[str | int, bool]

# A kernel has no sums over cells. It writes a plane for each, as many as stay in the cache.
_IN_PLANES = 1 << 18
# Planes that are a power of two apart would compete for the same lines of the cache.
_PADDING = 8
# These can have a finite value where their slope is infinite.
_STEEP = {"sqrt", "pow", "asin", "acos", "acosh", "atan2"}


class Product(Protocol):
    """wᵀ ∂f/∂p for some of the inputs p of a rate f, on a rank's cells.

    Attributes:
        size: The entries of the result, whose order is the product's own. Results may be added.
        is_needed: Whether it has a result, or slopes to check.
        is_eager: Whether it calls the user's function, which may have changed by then.
    """

    size: int
    is_needed: bool
    is_eager: bool

    def move_to(self, time: float, v: Tensor, units: Tensor) -> None:
        """Take the state `v` `units`. Collective, and it raises nothing."""

    def write(self, w: Tensor, factors: Tensor, out: Tensor) -> bool:
        """Write the result for (cells, species) `w` times (species,) `factors`.

        Return False if that meets a slope by the state that is not finite.
        """

    def gradients(self, total: Tensor) -> Iterator[tuple[Source, Tensor]]:
        """Yield what a result means for each source, in a shape that sums to its. Collective."""

    def slopes(self) -> Slopes:
        """Say for each source that it has read whether the rate has a slope by it anywhere."""


def steepness(graph: Graph, rates: Sequence[int], w: Sequence[Term], state: Sequence[int]) -> Term:
    """Return a flag for cells in which `w` meets a slope that the solver's Jacobian replaces."""
    varying, flag = graph.depending_on(state), Term(graph, ZERO)
    if any(graph.nodes[n].operation in _STEEP for n in varying & {*graph.needed_by(rates)}):
        rows = Derivatives(graph, finite=False).jacobian(rates, state)
        for weight, row in zip(w, rows, strict=True):
            total = sum((Term(graph, node) for node in row.values()), Term(graph, ZERO))
            flag = weight.where(total.is_finite().where(flag, 1), flag)
    return flag


def slopes_of(
    read: set[int], inputs: Mapping[str, Sequence[int]], weights: Weights, found: Mapping[int, int]
) -> Slopes:
    """`read` has the nodes that the rates need, and `found` the derivative by each."""
    entries, nodes = iter(weights.nodes), dict[str | int, Sequence[int]](inputs.items())
    nodes |= {id(each): list(itertools.islice(entries, each.numel())) for each in weights.tensors}
    return {
        key: any(found[node] != ZERO for node in own)
        for key, own in nodes.items()
        if read.intersection(own)
    }


def cells_in_planes(count: int) -> int:
    """Return for how many cells at a time a kernel should write `count` planes."""
    return max(_IN_PLANES // max(count, 1), 256)


def new_planes(count: int, cells: int, like: Tensor) -> Tensor:
    return like.new_empty((count, cells + _PADDING))[:, :cells]
