"""A graph of scalar expressions, simplified as it grows, and its source text."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

ZERO, ONE = 0, 1

_ADD, _MULTIPLY, _DIVIDE, _NEGATE = "{0} + {1}", "{0} * {1}", "{0} / {1}", "-{0}"
_CHOOSE = "{1} if {0} != 0.0 else {2}"


class Expressions:
    """Nodes are numbers: a constant, an input, or a Python template applied to earlier nodes.

    Folding zeros and ones is what makes the Jacobian's seeds, and its empty entries, cost nothing.
    """

    def __init__(self) -> None:
        self._nodes: list[tuple[str, tuple[int, ...]]] = []
        self._numbers: dict[tuple[str, tuple[int, ...]], int] = {}
        self.constants: dict[int, float] = {}
        self.constant(0.0)
        self.constant(1.0)

    def __len__(self) -> int:
        return len(self._nodes)

    def _node(self, template: str, *operands: int) -> int:
        key = (template, operands)
        if key not in self._numbers:
            self._numbers[key] = len(self._nodes)
            self._nodes.append(key)
        return self._numbers[key]

    def constant(self, value: float) -> int:
        number = self._node(repr(float(value) + 0.0))
        self.constants[number] = float(value)
        return number

    def input(self, source: str) -> int:
        return self._node(source)

    def apply(self, template: str, *operands: int) -> int:
        return self._node(template, *operands)

    def _folded(self, template: str, operation: np.ufunc, *operands: int) -> int:
        if all(operand in self.constants for operand in operands):
            with np.errstate(all="ignore"):
                return self.constant(operation(*(self.constants[node] for node in operands)))
        return self._node(template, *operands)

    def add(self, a: int, b: int) -> int:
        return max(a, b) if ZERO in (a, b) else self._folded(_ADD, np.add, *sorted((a, b)))

    def negate(self, a: int) -> int:
        if self._is_masked(a):
            return self._within_mask(lambda branch, _: self.negate(branch), a, a)
        return self._folded(_NEGATE, np.negative, a)

    def multiply(self, a: int, b: int) -> int:
        a, b = sorted((a, b))
        if a in (ZERO, ONE):
            return ZERO if a == ZERO else b
        if self._is_masked(a) or self._is_masked(b):
            return self._within_mask(self.multiply, *((a, b) if self._is_masked(a) else (b, a)))
        return self._folded(_MULTIPLY, np.multiply, a, b)

    def divide(self, a: int, b: int) -> int:
        if a == ZERO or b == ONE:
            return a
        if self._is_masked(a):
            return self._within_mask(self.divide, a, b)
        return self._folded(_DIVIDE, np.divide, a, b)

    def _is_masked(self, node: int) -> bool:
        template, operands = self._nodes[node]
        return template == _CHOOSE and ZERO in operands[1:]

    def _within_mask(self, operation: Callable[[int, int], int], masked: int, other: int) -> int:
        """Keep a masked zero: the branch that `where` leaves out often has a NaN derivative."""
        condition, *branches = self._nodes[masked][1]
        return self.choose(condition, *(operation(branch, other) for branch in branches))

    def finite_or_zero(self, node: int) -> int:
        if math.isfinite(self.constants.get(node, math.nan)):
            return node
        return self._node("{0} if abs({0}) < math.inf else 0.0", node)

    def choose(self, condition: int, a: int, b: int) -> int:
        if condition in self.constants:
            return b if condition == ZERO else a
        return a if a == b else self._node(_CHOOSE, condition, a, b)

    def power(self, base: int, exponent: int) -> int:
        value = self.constants.get(exponent)
        if value == 0.5:
            return self._node("math.sqrt({0})", base)
        if value is None or not value.is_integer() or abs(value) > 8:
            return self._node("{0} ** {1}", base, exponent)
        product = ONE
        for _ in range(int(abs(value))):
            product = self.multiply(product, base)
        return product if value >= 0 else self.divide(ONE, product)

    def needed_by(self, results: Iterable[int]) -> list[int]:
        """Return, in order of evaluation, the nodes that `results` depend on."""
        needed = set(results)
        for number in range(max(needed, default=0), -1, -1):
            if number in needed:
                needed.update(self._nodes[number][1])
        return sorted(needed)

    def depending_on(self, inputs: Iterable[int]) -> set[int]:
        """Return `inputs` and all the nodes that are computed from any of them."""
        found = set(inputs)
        for number, (_, operands) in enumerate(self._nodes):
            if not found.isdisjoint(operands):
                found.add(number)
        return found

    def beyond_polynomial(self, results: Iterable[int], variable: int) -> list[int]:
        """Return the nodes in which, and in `variable`, `results` are polynomials."""
        varying = self.depending_on([variable])
        found = []
        for number in self.needed_by(results):
            template, operands = self._nodes[number]
            # A choice that varies has a condition that does, and that is among those found.
            polynomial = template in (_ADD, _MULTIPLY, _NEGATE, _CHOOSE) or (
                template == _DIVIDE and operands[1] not in varying
            )
            if number in varying and number != variable and not polynomial:
                found.append(number)
        return found

    def statements(self, results: Mapping[str, int], constants: list[float]) -> list[str]:
        """Return Python lines that assign each node in `results` to its key.

        Constants are appended to `constants` and read from there, so that the text, and with it
        the compiled code, serves other values of the user's coefficients too.
        """
        names: dict[int, str] = {}
        lines = []
        for number in self.needed_by(results.values()):
            text, operands = self._nodes[number]
            if number in self.constants and number > ONE:
                text = f"constants[{len(constants)}]"
                constants.append(self.constants[number])
            names[number] = f"v{len(names)}"
            lines.append(f"{names[number]} = {text.format(*(names[node] for node in operands))}")
        return lines + [f"{target} = {names[node]}" for target, node in results.items()]
