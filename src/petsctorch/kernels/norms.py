"""The extremes and the sum of squares of each column of a tall array, in one pass."""

import functools

import numpy as np
import torch
from torch import Tensor

from petsctorch.codegen.backends import backend_for
from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.values import Kind, maximum, minimum, where

# So many rows are taken as one long row, whose sums do not wait for each other.
_ROWS = 64


def column_norms(
    values: Tensor,
    scales: Tensor | None = None,
    factor: float = 1.0,
    floors: np.ndarray | None = None,
) -> np.ndarray:
    """Return (3, n) for (rows, n) `values`: the lowest, the highest, and the sum of squares.

    With `scales` of the same shape, the values are divided by `factor` |`scales`| + `floors`, which
    are (n,). A NaN in a column is one in its sum.
    """
    rows, n = values.shape
    floors = np.zeros(n) if floors is None else np.ascontiguousarray(floors, float)
    backend = backend_for(values) if values.dtype == torch.float64 else "torch"
    plain = functools.partial(_in_torch, values, scales, factor, floors)
    if backend == "triton":
        from petsctorch.kernels.norms_triton import MOST_COLUMNS, partial_norms

        if rows and n <= MOST_COLUMNS:
            parts = partial_norms(values, scales, (*floors.tolist(), factor), plain)
            return np.stack([parts[:, 0].min(0), parts[:, 1].max(0), parts[:, 2].sum(0)])
    if backend != "cpu":
        return plain().cpu().numpy()
    out, values = np.empty((3, n)), values.contiguous()
    divisors = values if scales is None else scales.contiguous()
    addresses = values.data_ptr(), divisors.data_ptr(), floors.ctypes.data, out.ctypes.data
    _column_norms(scales is not None)(rows, n, *addresses, factor)
    return out


def _in_torch(values: Tensor, scales: Tensor | None, factor: float, floors: np.ndarray) -> Tensor:
    if scales is not None:
        values = values / (factor * scales.abs() + torch.tensor(floors, device=values.device))
    return torch.stack([values.amin(0), values.amax(0), values.square().sum(0)])


@traced
def _column_norms(code: Code, is_scaled: bool) -> None:
    rows, n = code.integers(2)
    values, scales, floors, out = (code.pointer("float64") for _ in range(4))
    factor, kind = code.real(), Kind.native("float64")
    length, total = minimum(rows + 7 >> 3 << 3, _ROWS) * n, rows * n
    lows, highs, sums, added = (code.scratch(length, "float64") for _ in range(4))
    for at in code.loop(0, length):
        lows[at], highs[at], sums[at], added[at] = np.inf, -np.inf, 0.0, floors[at % n]
    for start in code.loop(0, (total + length - 1) // length):
        left = total - start * length
        for at in code.loop(0, minimum(left, length), kind.width):
            for is_whole in code.either(at + kind.width <= left):
                live = None if is_whole else code.lane_numbers(kind.width) < left - at
                x = values.load(start * length + at, kind, live)
                if is_scaled:
                    size = abs(scales.load(start * length + at, kind, live))
                    x = x / (size * factor + added.load(at, kind))
                lows.store(at, minimum(lows.load(at, kind), x), live)
                highs.store(at, maximum(highs.load(at, kind), x), live)
                sums.store(at, sums.load(at, kind) + x * x, live)
    for at in code.loop(0, length):
        column, is_first = at % n, at < n
        out[column] = where(is_first, lows[at], minimum(out[column], lows[at]))
        out[n + column] = where(is_first, highs[at], maximum(out[n + column], highs[at]))
        out[2 * n + column] = where(is_first, sums[at], out[2 * n + column] + sums[at])
