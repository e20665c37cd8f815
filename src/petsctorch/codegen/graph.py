"""A graph of operations on the real numbers of one cell, simplified as it grows.

Zeros and ones fold away, so an entry that is zero for every input is known to be, and costs
nothing. Truth values are 0 and 1, as they are once torch multiplies by them.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

ZERO, ONE = 0, 1

# What torch's functions of these names do. Each needs its slopes in `derivatives`, and a form
# in both emitters.
FUNCTIONS = (
    *("abs", "floor", "sqrt", "exp", "expm1", "log", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "pow", "atan2", "fmod", "maximum", "minimum"),
)
COMPARISONS = ("gt", "ge", "eq")
OPERATIONS = ("add", "mul", "div", "neg", "where", *COMPARISONS, *FUNCTIONS)

_LARGEST_PRODUCT = 8
_STEPPED = "gt", "ge", "floor", "fmod", "atan2"


class Node(NamedTuple):
    """One of OPERATIONS on earlier nodes, or a "constant" or an "input"."""

    operation: str
    operands: tuple[int, ...] = ()


class Graph:
    """Nodes are known by their numbers, and equal operations on equal nodes share one.

    Attributes:
        constants, weights: The values of the "constant" nodes. Nothing folds into a weight, so
            it can be differentiated by, and its value never changes the graph's form.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[int, float] = {}
        self.weights: dict[int, float] = {}
        self._numbers: dict[object, int] = {}
        self.constant(0.0)
        self.constant(1.0)

    def constant(self, value: float) -> int:
        key = "nan" if math.isnan(value) else float(value)
        if key not in self._numbers:
            self._numbers[key] = len(self.nodes)
            self.constants[len(self.nodes)] = float(value)
            self.nodes.append(Node("constant"))
        return self._numbers[key]

    def weight(self, value: float) -> int:
        self.weights[len(self.nodes)] = float(value)
        self.nodes.append(Node("constant"))
        return len(self.nodes) - 1

    def value(self, constant: int) -> float:
        return (self.weights if constant in self.weights else self.constants)[constant]

    def input(self) -> int:
        self.nodes.append(Node("input"))
        return len(self.nodes) - 1

    def apply(self, operation: str, *operands: int) -> int:
        """Return the node of an operation, or a simpler one that equals it."""
        simplify = _SIMPLIFIERS.get(operation)
        return simplify(self, *operands) if simplify else self._node(operation, *operands)

    def _node(self, operation: str, *operands: int) -> int:
        number = self._numbers.get((operation, operands))
        if number is None:
            number = self._numbers[operation, operands] = len(self.nodes)
            self.nodes.append(Node(operation, operands))
        return number

    def add(self, a: int, b: int) -> int:
        a, b = (a, b) if a < b else (b, a)
        if a == ZERO:
            return b
        if a in self.constants and b in self.constants:
            return self.constant(self.constants[a] + self.constants[b])
        return self._node("add", a, b)

    def multiply(self, a: int, b: int) -> int:
        a, b = (a, b) if a < b else (b, a)
        if a in (ZERO, ONE):
            return ZERO if a == ZERO else b
        first, second = self.constants.get(a), self.constants.get(b)
        if first is not None and second is not None:
            return self.constant(first * second)
        if -1 in (first, second):
            return self._negate(b if first == -1 else a)
        return self._node("mul", a, b)

    def _negate(self, a: int) -> int:
        if a in self.constants:
            return self.constant(-self.constants[a])
        operation, operands = self.nodes[a]
        return operands[0] if operation == "neg" else self._node("neg", a)

    def _divide(self, a: int, b: int) -> int:
        if b == ONE or (a == ZERO and b != ZERO):
            return a
        if a in self.constants and self.constants.get(b):
            return self.constant(self.constants[a] / self.constants[b])
        return self._node("div", a, b)

    def _choose(self, condition: int, a: int, b: int) -> int:
        if condition in self.constants:
            return b if condition == ZERO else a
        return a if a == b else self._node("where", condition, a, b)

    def _power(self, base: int, exponent: int) -> int:
        value = self.constants.get(exponent)
        if value is not None and abs(value) == 0.5:
            product = self._node("sqrt", base)
        elif value is not None and value.is_integer() and abs(value) <= _LARGEST_PRODUCT:
            product = ONE
            for _ in range(int(abs(value))):
                product = self.multiply(product, base)
        else:
            return self._node("pow", base, exponent)
        return product if value >= 0 else self._divide(ONE, product)

    def needed_by(self, results: Iterable[int]) -> list[int]:
        """Return, in an order of evaluation, `results` and all that they are computed from."""
        needed = set(results)
        for number in range(max(needed, default=0), -1, -1):
            if number in needed:
                needed.update(self.nodes[number].operands)
        return sorted(needed)

    def depending_on(self, inputs: Iterable[int]) -> set[int]:
        """Return `inputs` and all the nodes that are computed from any of them."""
        found = set(inputs)
        for number, (_, operands) in enumerate(self.nodes):
            if not found.isdisjoint(operands):
                found.add(number)
        return found

    def thresholds(self, results: Iterable[int], inputs: Iterable[int]) -> set[int]:
        """Return the nodes at which `results` may jump as `inputs` change."""
        varying = self.depending_on(inputs).intersection(self.needed_by(results))
        return {node for node in varying if self.nodes[node].operation in _STEPPED}

    def substituted(self, results: Iterable[int], replacements: Mapping[int, int]) -> list[int]:
        """Return what `results` become if some nodes are replaced by others."""
        results, new = list(results), dict(replacements)
        for number in self.needed_by(results):
            operation, operands = self.nodes[number]
            if number not in new and not new.keys().isdisjoint(operands):
                new[number] = self.apply(operation, *(new.get(each, each) for each in operands))
        return [new.get(number, number) for number in results]

    def beyond_polynomial(self, results: Iterable[int], variable: int) -> list[int]:
        """Return the nodes in which, and in `variable`, `results` are polynomials."""
        varying = self.depending_on([variable])
        found = []
        for number in self.needed_by(results):
            operation, operands = self.nodes[number]
            # A choice that varies has a condition that does, and that is among those found.
            polynomial = operation in ("add", "mul", "neg", "where") or (
                operation == "div" and operands[1] not in varying
            )
            if number in varying and number != variable and not polynomial:
                found.append(number)
        return found


_SIMPLIFIERS: dict[str, Callable[..., int]] = {
    "add": Graph.add,
    "mul": Graph.multiply,
    "neg": Graph._negate,
    "div": Graph._divide,
    "where": Graph._choose,
    "pow": Graph._power,
}
