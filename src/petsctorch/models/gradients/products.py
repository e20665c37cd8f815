"""Products of a rate's transposed derivative by its inputs with a vector, and what they share."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from petsctorch.codegen.derivatives import Derivatives
from petsctorch.codegen.graph import ZERO, Graph
from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.weights import Weights

# An input in cells, by its name, or a tensor that a function closes over.
Source = str | Tensor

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

    def without_slope(self) -> list[Source]:
        """Return the sources that are read only by steps and comparisons, as far as is known."""


def steepness(graph: Graph, rates: Sequence[int], w: Sequence[Term], state: Sequence[int]) -> Term:
    """Return a flag for cells in which `w` meets a slope that the solver's Jacobian replaces."""
    varying, flag = graph.depending_on(state), Term(graph, ZERO)
    if any(graph.nodes[n].operation in _STEEP for n in varying & {*graph.needed_by(rates)}):
        rows = Derivatives(graph, finite=False).jacobian(rates, state)
        for weight, row in zip(w, rows, strict=True):
            total = sum((Term(graph, node) for node in row.values()), Term(graph, ZERO))
            flag = weight.where(total.is_finite().where(flag, 1), flag)
    return flag


def flat_weights(
    graph: Graph, rates: Sequence[int], weights: Weights, slopes: Sequence[int]
) -> list[Source]:
    """Return the weights that the `rates` read, though none of their entries has a slope."""
    read, entries = set(graph.needed_by(rates)), zip(weights.nodes, slopes, strict=True)
    found: list[Source] = []
    for tensor in weights.tensors if weights.nodes else ():
        own = [next(entries) for _ in range(tensor.numel())]
        if any(node in read for node, _ in own) and all(slope == ZERO for _, slope in own):
            found.append(tensor)
    return found


def cells_in_planes(count: int) -> int:
    """Return for how many cells at a time a kernel should write `count` planes."""
    return max(_IN_PLANES // max(count, 1), 256)


def new_planes(count: int, cells: int, like: Tensor) -> Tensor:
    return like.new_empty((count, cells + _PADDING))[:, :cells]
