"""What each elementwise ATen operator does to one entry."""

from collections.abc import Callable

from petsctorch.models.tracing.expressions import ONE, ZERO, Expressions

# Takes the graph, then the operator's arguments as nodes, or None where one is left out.
Rule = Callable[..., int]


def _template(text: str) -> Rule:
    return lambda graph, *operands: graph.apply(text, *operands)


def _test(text: str) -> Rule:
    """Truth values are 0.0 and 1.0, as they are once torch multiplies by them."""
    return _template(f"1.0 if {text} else 0.0")


def _times_gradient(text: str) -> Rule:
    return lambda graph, gradient, *rest: graph.multiply(gradient, graph.apply(text, *rest))


def _add(graph: Expressions, a: int, b: int, alpha: int = ONE) -> int:
    return graph.add(a, graph.multiply(alpha, b))


def _subtract(graph: Expressions, a: int, b: int, alpha: int = ONE) -> int:
    return _add(graph, a, graph.negate(b), alpha)


# As in torch, a NaN on either side wins.
_maximum = _template("{0} if {0} > {1} or {0} != {0} else {1}")
_minimum = _template("{0} if {0} < {1} or {0} != {0} else {1}")


def _clamp(graph: Expressions, a: int, low: int | None = None, high: int | None = None) -> int:
    a = a if low is None else _maximum(graph, a, low)
    return a if high is None else _minimum(graph, a, high)


_MATH = "exp expm1 log log1p log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh erf erfc"
_COMPARISONS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_sign = _template("1.0 if {0} > 0.0 else -1.0 if {0} < 0.0 else {0}")
_both = _test("{0} != 0.0 and {1} != 0.0")
_either = _test("{0} != 0.0 or {1} != 0.0")

RULES: dict[str, Rule] = {
    **{name: _template(f"math.{name}({{0}})") for name in _MATH.split()},
    **{name: _test(f"{{0}} {sign} {{1}}") for name, sign in _COMPARISONS.items()},
    "add": _add,
    "sub": _subtract,
    "rsub": lambda graph, a, b, alpha=ONE: _subtract(graph, b, a, alpha),
    "neg": Expressions.negate,
    "mul": Expressions.multiply,
    "div": Expressions.divide,
    "pow": Expressions.power,
    "where": Expressions.choose,
    "reciprocal": lambda graph, a: graph.divide(ONE, a),
    "rsqrt": _template("1.0 / math.sqrt({0})"),
    "exp2": _template("2.0 ** {0}"),
    "atan2": _template("math.atan2({0}, {1})"),
    "abs": _template("abs({0})"),
    "sgn": _sign,
    "sign": _sign,
    "floor": _template("np.floor({0})"),
    "ceil": _template("np.ceil({0})"),
    "remainder": _template("{0} % {1}"),
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda graph, a: _maximum(graph, a, ZERO),
    "sigmoid": _template("1.0 / (1.0 + math.exp(-{0}))"),
    "masked_fill": lambda graph, a, mask, value: graph.choose(mask, value, a),
    "copy": lambda graph, target, source, non_blocking=None: source,
    "fill": lambda graph, target, value: value,
    "zero": lambda graph, target: ZERO,
    "isnan": _test("{0} != {0}"),
    "logical_not": _test("{0} == 0.0"),
    "logical_and": _both,
    "logical_or": _either,
    "tanh_backward": _times_gradient("1.0 - {0} * {0}"),
    "sigmoid_backward": _times_gradient("{0} * (1.0 - {0})"),
    "threshold_backward": _times_gradient("1.0 if {0} > {1} else 0.0"),
}

# These hold for bool tensors alone, on which arithmetic differs.
BOOLEAN_RULES: dict[str, Rule] = {
    "bitwise_and": _both,
    "bitwise_or": _either,
    "bitwise_not": RULES["logical_not"],
    "add": _either,
    "copy": lambda graph, target, source, non_blocking=None: RULES["ne"](graph, source, ZERO),
}
