"""A node of a graph with Python's operators, so that a rule can be written as a formula."""

import math

from petsctorch.codegen.graph import Graph


class Term:
    """Comparisons give terms too, which are 0 or 1, and 0 on NaN."""

    __slots__ = ("graph", "node")

    def __init__(self, graph: Graph, node: int) -> None:
        self.graph, self.node = graph, node

    def __bool__(self) -> bool:
        raise TypeError("a Term has no value yet; use where")

    @property
    def constant(self) -> float | None:
        return self.graph.constants.get(self.node)

    def like(self, number: "Operand") -> "Term":
        """Return a number as a term of the same graph."""
        return number if isinstance(number, Term) else Term(self.graph, self.graph.constant(number))

    def call(self, operation: str, *others: "Operand") -> "Term":
        """Apply one of the graph's operations, with this as its first operand."""
        nodes = (self.like(other).node for other in others)
        return Term(self.graph, self.graph.apply(operation, self.node, *nodes))

    def where(self, chosen: "Operand", other: "Operand") -> "Term":
        """Return `chosen` if this term is not zero, and `other` if it is."""
        return self.call("where", chosen, other)

    def __add__(self, other: "Operand") -> "Term":
        return self.call("add", other)

    def __mul__(self, other: "Operand") -> "Term":
        return self.call("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Term":
        return self.call("neg")

    def __sub__(self, other: "Operand") -> "Term":
        return self + -other

    def __rsub__(self, other: float) -> "Term":
        return -self + other

    def __truediv__(self, other: "Operand") -> "Term":
        return self.call("div", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.like(other) / self

    def __pow__(self, other: "Operand") -> "Term":
        return self.call("pow", other)

    def __abs__(self) -> "Term":
        return self.call("abs")

    def __gt__(self, other: "Operand") -> "Term":
        return self.call("gt", other)

    def __ge__(self, other: "Operand") -> "Term":
        return self.call("ge", other)

    def __lt__(self, other: "Operand") -> "Term":
        return self.like(other) > self

    def __le__(self, other: "Operand") -> "Term":
        return self.like(other) >= self

    def equals(self, other: "Operand") -> "Term":
        return self.call("eq", other)

    def is_finite(self) -> "Term":
        return abs(self) < math.inf

    def sign(self) -> "Term":
        return (self > 0) - (self < 0)

    def exp(self) -> "Term":
        return self.call("exp")

    def log(self) -> "Term":
        return self.call("log")

    def sqrt(self) -> "Term":
        return self.call("sqrt")


Operand = Term | float
