"""Derivatives of a graph, as more nodes of it.

The chain rule runs on each operation's own slopes, forwards or transposed, and skips what is known
to be zero. At a kink the slope is torch's. A slope that is not finite, as of √y at 0, never spoils
another term: times a zero it is zero, and with `finite` it counts as zero itself.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from petsctorch.codegen.graph import COMPARISONS, ONE, ZERO, Graph
from petsctorch.codegen.terms import Operand, Term

Direction = TypeVar("Direction", bound=Hashable)


def _flat(out: Term, a: Term, b: Term) -> tuple[Operand, ...]:
    return 0, 0


def _erf_slope(x: Term) -> Term:
    return 2 / math.sqrt(math.pi) * (-(x * x)).exp()


def _power_slopes(out: Term, base: Term, exponent: Term) -> tuple[Operand, ...]:
    by_base = exponent * base ** (exponent - 1)
    if exponent.constant is not None:
        return by_base, 0
    at_zero = base.equals(0) * (exponent >= 0)
    return exponent.equals(0).where(0, by_base), at_zero.where(0, out * base.log())


def _share_of_larger(a: Term, b: Term) -> tuple[Operand, ...]:
    share = a.equals(b).where(0.5, a > b)
    return share, 1 - share


# From the result and the operands to the slope by each operand.
_SLOPES: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "gt": _flat,
    "ge": _flat,
    "eq": _flat,
    "add": lambda out, a, b: (1, 1),
    "mul": lambda out, a, b: (b, a),
    "div": lambda out, a, b: (1 / b, -(out * (1 / b))),
    "neg": lambda out, x: (-1,),
    "abs": lambda out, x: (x.sign(),),
    "floor": lambda out, x: (0,),
    "sqrt": lambda out, x: (0.5 / out,),
    "exp": lambda out, x: (out,),
    "expm1": lambda out, x: (out + 1,),
    "log": lambda out, x: (1 / x,),
    "log1p": lambda out, x: (1 / (1 + x),),
    "erf": lambda out, x: (_erf_slope(x),),
    "erfc": lambda out, x: (-_erf_slope(x),),
    "sin": lambda out, x: (x.call("cos"),),
    "cos": lambda out, x: (-x.call("sin"),),
    "tan": lambda out, x: (1 + out * out,),
    "asin": lambda out, x: (1 / (1 - x * x).sqrt(),),
    "acos": lambda out, x: (-1 / (1 - x * x).sqrt(),),
    "atan": lambda out, x: (1 / (1 + x * x),),
    "sinh": lambda out, x: (x.call("cosh"),),
    "cosh": lambda out, x: (x.call("sinh"),),
    "tanh": lambda out, x: (1 - out * out,),
    "asinh": lambda out, x: (1 / (x * x + 1).sqrt(),),
    "acosh": lambda out, x: (1 / (x * x - 1).sqrt(),),
    "atanh": lambda out, x: (1 / (1 - x * x),),
    "pow": _power_slopes,
    "atan2": lambda out, y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    "fmod": lambda out, a, b: (1, -((a - out) / b + 0.5).call("floor")),
    "maximum": lambda out, a, b: _share_of_larger(a, b),
    "minimum": lambda out, a, b: _share_of_larger(b, a),
}
# Short of overflow, these give finite results for finite operands.
_TAME = {
    *("input", "add", "mul", "neg", "where", "abs", "floor", "maximum", "minimum"),
    *("sin", "cos", "atan", "tanh", "erf", "erfc"),
}


class Derivatives:
    """Adds derivatives to a graph whose inputs and weights are finite.

    Args:
        stand_in: With `finite`, a node that such a slope counts as, in place of zero. A derivative
            that changes with it is not the true one. Nothing else is replaced then.
    """

    def __init__(self, graph: Graph, *, finite: bool, stand_in: int = ZERO) -> None:
        self._graph, self._finite, self._stand_in = graph, finite, stand_in
        self._known_finite: list[bool] = []

    def forward(
        self, results: Sequence[int], seeds: Mapping[int, Mapping[Direction, int]]
    ) -> list[dict[Direction, int]]:
        """Return each result's derivatives that are not always zero, in any named directions.

        `seeds` gives those of some inputs; all other inputs are held fixed.
        """
        graph, found = self._graph, {node: dict(seed) for node, seed in seeds.items()}
        for number in graph.needed_by(results):
            operation, operands = graph.nodes[number]
            if not any(map(found.get, operands)):
                continue
            if operation == "where":
                first, second = (found.get(branch, {}) for branch in operands[1:])
                found[number] = {
                    way: graph.apply("where", operands[0], first.get(way, 0), second.get(way, 0))
                    for way in first | second
                }
                continue
            own = found[number] = {}
            for operand, slope in zip(operands, self._slopes(number), strict=True):
                for way, change in found.get(operand, {}).items() if slope != ZERO else ():
                    own[way] = graph.add(own.get(way, ZERO), self._times(slope, change))
        return [
            {way: self._result(node) for way, node in found.get(result, {}).items() if node}
            for result in results
        ]

    def jacobian(self, results: Sequence[int], inputs: Sequence[int]) -> list[dict[int, int]]:
        """Return for each result its row of the Jacobian, by column and without the zeros."""
        rows = self.forward(results, {node: {column: ONE} for column, node in enumerate(inputs)})
        return [dict(sorted(row.items())) for row in rows]

    def transposed(
        self, results: Sequence[int], weights: Sequence[int], inputs: Sequence[int]
    ) -> list[int]:
        """Return the derivative of Σ weights[i] results[i] by each input, at fixed weights."""
        graph, varying = self._graph, self._graph.depending_on(inputs)
        found: dict[int, int] = {}

        def add(number: int, change: int) -> None:
            found[number] = graph.add(found.get(number, ZERO), change)

        for result, weight in zip(results, weights, strict=True):
            add(result, weight)
        for number in reversed(graph.needed_by(results)):
            (operation, operands), weight = graph.nodes[number], found.get(number, ZERO)
            if weight == ZERO or number not in varying or not operands:
                continue
            if operation == "where":
                add(operands[1], graph.apply("where", operands[0], weight, ZERO))
                add(operands[2], graph.apply("where", operands[0], ZERO, weight))
                continue
            for operand, slope in zip(operands, self._slopes(number), strict=True):
                if operand in varying:
                    add(operand, self._times(slope, weight))
        return [self._result(found.get(node, ZERO)) for node in inputs]

    def _slopes(self, number: int) -> list[int]:
        graph = self._graph
        out, (operation, operands) = Term(graph, number), graph.nodes[number]
        if operation in ("add", "mul"):  # The commonest by far.
            return [ONE, ONE] if operation == "add" else [operands[1], operands[0]]
        slopes = _SLOPES[operation](out, *(Term(graph, operand) for operand in operands))
        return [out.like(slope).node for slope in slopes]

    def _times(self, slope: int, change: int) -> int:
        graph = self._graph
        if self._finite:
            return graph.multiply(self._checked(slope), change)
        product = graph.multiply(slope, change)
        for factor, other in ((slope, change), (change, slope)):
            if not self._is_finite(other) and factor not in graph.constants:
                product = graph.apply("where", factor, product, ZERO)
        return product

    def _result(self, number: int) -> int:
        return self._checked(number) if self._stand_in == ZERO else number

    def _checked(self, number: int) -> int:
        if not self._finite or self._is_finite(number):
            return number
        term = Term(self._graph, number)
        checked = term.is_finite().where(term, Term(self._graph, self._stand_in)).node
        self._is_finite(checked)
        self._known_finite[checked] = True
        return checked

    def _is_finite(self, number: int) -> bool:
        graph, known = self._graph, self._known_finite
        while len(known) <= number:
            operation, operands = graph.nodes[len(known)]
            if operation == "constant":
                known.append(math.isfinite(graph.constants.get(len(known), 0)))
            elif operation == "div":
                known.append(known[operands[0]] and bool(graph.constants.get(operands[1])))
            else:
                is_tame = operation in _TAME and all(known[operand] for operand in operands)
                known.append(is_tame or operation in COMPARISONS)
        return known[number]
