"""What each elementwise ATen operator does to one entry.

A rule takes the operator's own arguments, with a Term for each tensor or number. Where torch has a
kink, the branch that is taken on it gives torch's slope.
"""

import math
import sys
from collections.abc import Callable

from petsctorch.codegen.graph import FUNCTIONS
from petsctorch.codegen.terms import Operand, Term

Rule = Callable[..., Operand]

_LARGEST = sys.float_info.max


def _named(operation: str) -> Rule:
    return lambda first, *others: first.call(operation, *others)


def _is_true(x: Term) -> Term:
    return 1 - x.equals(0)


def _is_nan(x: Term) -> Term:
    return 1 - x.equals(x)


def _either(a: Term, b: Term) -> Term:
    return a.where(1, _is_true(b))


def _truncated(x: Term) -> Term:
    return (x < 0).where(-(-x).call("floor"), x.call("floor"))


def _rounded(x: Term) -> Term:
    """To the nearest integer, and to the even one on a tie."""
    below = x.call("floor")
    tie = below + abs(below.call("fmod", 2))
    return (x - below).equals(0.5).where(tie, below + (x - below > 0.5))


def _remainder(a: Term, b: Term) -> Term:
    rest = a.call("fmod", b)
    return (rest.sign() * b < 0).where(rest + b, rest)


def _divide(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return ((a - _remainder(a, b)) / b + 0.5).call("floor")
    return _truncated(a / b) if rounding_mode else a / b


def _at_least(x: Term, low: Term) -> Term:
    if low.constant is None:  # A NaN on either side wins.
        return (x >= low).where(x, x.call("maximum", low))
    return (x < low).where(low, x)


def _clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = x if low is None else _at_least(x, low)
    return x if high is None else -_at_least(-x, -high)


def _hardtanh(x: Term, low: Operand = -1, high: Operand = 1) -> Term:
    return (x <= low).where(low, (x >= high).where(high, x))


def _minus_magnitude(x: Term) -> Term:
    """-|x|, with a slope at 0 that suits the branch for x ≥ 0."""
    return (x >= 0).where(-x, x)


def _sigmoid(x: Term) -> Term:
    small = _minus_magnitude(x).exp()
    return (x >= 0).where(1, small) / (1 + small)


def _log1p_exp(x: Term) -> Term:
    return (x >= 0).where(x, 0) + _minus_magnitude(x).exp().call("log1p")


def _log_add_exp(a: Term, b: Term) -> Term:
    gap = a.equals(b).where(0, abs(a - b))  # Both may be the logarithm of zero.
    return a.call("maximum", b) + (-gap).exp().call("log1p")


def _softplus(x: Term, beta: Operand = 1, threshold: Operand = 20) -> Term:
    return (x * beta > threshold).where(x, _log1p_exp(x * beta) / beta)


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).call("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).call("erf"))


def _elu(x: Term, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Term:
    return (x > 0).where(x, (x * input_scale).call("expm1") * alpha) * scale


def _leaky_relu(x: Term, slope: Operand = 0.01) -> Term:
    return (x > 0).where(x, x * slope)


def _hardsigmoid(x: Term) -> Term:
    return _hardtanh(x + 3, 0, 6) / 6


def _logit(x: Term, eps: Term | None = None) -> Term:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return (x / (1 - x)).log()


def _nan_to_num(
    x: Term, nan: Term | None = None, posinf: Term | None = None, neginf: Term | None = None
) -> Term:
    above, below = _LARGEST if posinf is None else posinf, -_LARGEST if neginf is None else neginf
    replaced = (x > 0).where(above, (x < 0).where(below, 0 if nan is None else nan))
    return x.is_finite().where(x, replaced)


def _ignoring_nan(operation: str) -> Rule:
    return lambda a, b: _is_nan(a).where(b, _is_nan(b).where(a, a.call(operation, b)))


def wrapping(rule: Rule, least: int, count: int) -> Rule:
    """Return the rule for an integer type of `count` values, which overflows as in torch."""

    def wrapped(*operands: Term, **options: Term) -> Operand:
        x = rule(*operands, **options)
        return x - ((x - least) / count).call("floor") * count if isinstance(x, Term) else x

    return wrapped


RULES: dict[str, Rule] = {
    **{name: _named(name) for name in (*FUNCTIONS, "mul", "neg", "where", "gt", "ge", "eq")},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _remainder,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "exp2": lambda x: x.like(2) ** x,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "logaddexp": _log_add_exp,
    "xlogy": lambda a, b: (a.equals(0) * (b <= 0)).where(0, a * b.log()),
    "logit": _logit,
    "sgn": Term.sign,
    "sign": Term.sign,
    "heaviside": lambda x, at_zero: x.equals(0).where(at_zero, x > 0),
    "ceil": lambda x: -(-x).call("floor"),
    "trunc": _truncated,
    "frac": lambda x: x - _truncated(x),
    "round": _rounded,
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "nan_to_num": _nan_to_num,
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "copy": lambda target, source, non_blocking=None: source,
    "fill": lambda target, value: value,
    "zero": lambda target: 0,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "ne": lambda a, b: 1 - a.equals(b),
    "isnan": _is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda a, b: a.where(_is_true(b), 0),
    "logical_or": _either,
    "logical_xor": lambda a, b: a.where(b.equals(0), _is_true(b)),
    # Activations.
    "relu": lambda x: (x <= 0).where(0, x),
    "threshold": lambda x, threshold, value: (x <= threshold).where(value, x),
    "leaky_relu": _leaky_relu,
    "_prelu_kernel": _leaky_relu,
    "hardtanh": _hardtanh,
    "sigmoid": _sigmoid,
    "log_sigmoid_forward": lambda x: -_log1p_exp(-x),
    "hardsigmoid": _hardsigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "hardswish": lambda x: x * _hardsigmoid(x),
    "softplus": _softplus,
    "mish": lambda x: x * _log1p_exp(x).call("tanh"),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softshrink": lambda x, width=0.5: (abs(x) <= width).where(0, x - x.sign() * width),
    "hardshrink": lambda x, width=0.5: (abs(x) <= width).where(0, x),
    # For a function that takes a gradient itself, as of a potential.
    "tanh_backward": lambda gradient, out: gradient * (1 - out * out),
    "sigmoid_backward": lambda gradient, out: gradient * out * (1 - out),
    "threshold_backward": lambda gradient, x, threshold: (x <= threshold).where(0, gradient),
}

# Where the result is bool, or an integer from reals, these hold instead.
TO_BOOL: dict[str, Rule] = {
    **{f"bitwise_{name}": RULES[f"logical_{name}"] for name in ("and", "or", "xor", "not")},
    "add": _either,
    "copy": lambda target, source, non_blocking=None: _is_true(source),
}
TO_INTEGER: dict[str, Rule] = {"copy": lambda target, source, non_blocking=None: _truncated(source)}
