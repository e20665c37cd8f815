"""What the ATen operators that combine entries do: reductions, products and normalisations.

A rule takes the operator's own arguments, with an object array of Terms for each tensor, and so
is written in NumPy. The result may have any shape with the right entries in order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from petsctorch.codegen.graph import ZERO
from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.elementwise import RULES

Terms = np.ndarray
Axes = int | Sequence[int] | None


def _each(name: str, *arrays: Any) -> Terms:
    return np.frompyfunc(RULES[name], len(arrays), 1)(*arrays)


def _folded(name: str, x: Terms, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x = np.atleast_1d(x)
    axes = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    for axis in axes:
        x = np.frompyfunc(RULES[name], 2, 1).reduce(x, axis, keepdims=True)
    return x


_sum, _largest = functools.partial(_folded, "add"), functools.partial(_folded, "maximum")


def _mean(x: Terms, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Terms:
    total = _sum(x, dim)
    return total / (x.size // total.size)


def _variance(x: Terms, dim: Axes = None, correction: float = 1, keepdim: bool = False) -> Terms:
    total = _sum((x - _mean(x, dim)) ** 2, dim)
    return total / (x.size // total.size - correction)


def _norm(x: Terms, order: float = 2, dim: Axes = None, keepdim: bool = False) -> Terms:
    if order == math.inf:
        return _largest(abs(x), dim)
    if not 0 < order < math.inf:
        raise TypeError(f"a norm of order {order}")
    return _sum((x if order == 2 else abs(x)) ** order, dim) ** (1 / order)


def _log_sum_exp(x: Terms, dim: Axes, keepdim: bool = False) -> Terms:
    # Any shift near the largest serves, and one that is piecewise constant has no derivative.
    shift = _each("nan_to_num", _each("floor", _largest(x, dim)))
    return shift + _each("log", _sum(_each("exp", x - shift), dim))


def _softmax(x: Terms, dim: int, half_to_float: bool) -> Terms:
    weights = _each("exp", x - _each("floor", _largest(x, dim)))
    return weights / _sum(weights, dim)


def _layer_norm(
    x: Terms, shape: Sequence[int], weight: Terms | None, bias: Terms | None, eps: float
) -> Terms:
    axes = range(-len(shape), 0)
    normal = (x - _mean(x, axes)) * (_variance(x, axes, 0) + eps) ** -0.5
    return normal * (1 if weight is None else weight) + (0 if bias is None else bias)


def _batch_norm(
    x: Terms, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
) -> Terms:
    others = [0, *range(2, x.ndim)]
    if training:
        mean, variance = _mean(x, others).ravel(), _variance(x, others, 0).ravel()
    normal = (np.moveaxis(x, 1, -1) - mean) * (variance + eps) ** -0.5
    scaled = normal * (1 if weight is None else weight) + (0 if bias is None else bias)
    return np.moveaxis(scaled, -1, 1)


def _glu(x: Terms, dim: int = -1) -> Terms:
    value, gate = np.split(x, 2, dim)
    return value * _each("sigmoid", gate)


def _cross(a: Terms, b: Terms, dim: int = -1) -> Terms:
    def turned(x: Terms, by: int) -> Terms:
        return np.roll(x, -by, dim)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


def _dot(row: Terms, column: Terms) -> Term:
    """The bulk of a network or a mechanism, and so on bare nodes."""
    graph, total = row[0].graph, ZERO
    for a, b in zip(row, column, strict=True):
        if a.node and b.node:
            total = graph.add(total, graph.multiply(a.node, b.node))
    return Term(graph, total)


def _product(left: Terms, right: Terms) -> Terms:
    rows, columns = np.atleast_2d(left), right.swapaxes(-1, -2) if right.ndim > 1 else right[None]
    dots = np.vectorize(_dot, [object], signature="(k),(k)->()")
    return dots(rows[..., :, None, :], columns[..., None, :, :])


def _added_product(x: Terms, left: Terms, right: Terms, beta: float = 1, alpha: float = 1) -> Terms:
    product = _product(left, right)
    return x * beta + (product if right.ndim > 1 else product[:, 0]) * alpha


def _padded(x: Terms, pad: Sequence[int], value: float = 0) -> Terms:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    return np.pad(x, widths, constant_values=x.flat[0].like(value))


ARRAY_RULES: dict[str, Callable[..., Terms]] = {
    "sum": _sum,
    "prod": functools.partial(_folded, "mul"),
    **dict.fromkeys(("max", "amax"), _largest),
    **dict.fromkeys(("min", "amin"), functools.partial(_folded, "minimum")),
    "any": lambda x, *axes: _folded("logical_or", _each("ne", x, 0), *axes),
    "all": lambda x, *axes: _folded("logical_and", _each("ne", x, 0), *axes),
    "mean": _mean,
    "var": _variance,
    "std": lambda *arguments, **options: _variance(*arguments, **options) ** 0.5,
    "linalg_vector_norm": _norm,
    "logsumexp": _log_sum_exp,
    "cumsum": lambda x, dim, dtype=None: np.add.accumulate(x, dim),
    "cumprod": lambda x, dim, dtype=None: np.multiply.accumulate(x, dim),
    "_softmax": _softmax,
    "_log_softmax": lambda x, dim, half_to_float: x - _log_sum_exp(x, dim),
    "native_layer_norm": _layer_norm,
    "native_batch_norm": _batch_norm,
    "glu": _glu,
    "linalg_cross": _cross,
    "constant_pad_nd": _padded,
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_sparse_mm"), _product),
    **dict.fromkeys(("addmm", "addmv", "baddbmm", "_sparse_addmm"), _added_product),
}
