"""`norms.column_norms` in one launch. The host joins the few results of its programs."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, or_else, padded, programs_for
from petsctorch.kernels.small.triton_vectors import indices, program

MOST_COLUMNS = _ENTRIES = 512
_MOST_PROGRAMS = 1024


def partial_norms(
    values: Tensor,
    scales: Tensor | None,
    numbers: tuple[float, ...],
    plain: Callable[[], Tensor],
) -> np.ndarray:
    """Return (parts, 3, n). `numbers` are the floors and the factor; `plain` gives (3, n)."""
    rows, n = values.shape
    at_once = _ENTRIES // padded(n)
    programs = min(programs_for(rows, at_once), _MOST_PROGRAMS)
    out, values = values.new_empty((programs, 3, n)), values.contiguous()
    divisors = None, None
    if scales is not None:
        divisors = scales.contiguous(), _uploaded(numbers, values.device)  # type: ignore[assignment]

    def without_triton() -> None:
        out.copy_(plain())[1:, 2] = 0

    @or_else(without_triton)
    def launch() -> None:
        norms_of_columns(
            programs, values, *divisors, out, rows, programs, N=n, W=padded(n), B=at_once
        )

    launch()
    return out.cpu().numpy()


@functools.lru_cache(maxsize=8)
def _uploaded(numbers: tuple[float, ...], device: torch.device) -> Tensor:
    """The host waits for an upload, and the tolerances last for a whole step."""
    return torch.tensor(numbers, dtype=torch.float64, device=device)


@Kernel
def norms_of_columns(
    values: tl.tensor,
    scales: tl.tensor,
    numbers: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
) -> None:
    column, first = indices(W), program() * B
    sums = tl.zeros([B, W], tl.float64)
    # Starting from a row of the array needs no infinite constant, which would be a float32.
    lows = sums + _entries(values, scales, numbers, first, column, column < N, N)[None, :]
    highs = lows
    while first < rows:
        row = first + indices(B)[:, None]
        live = (row < rows) & (column[None, :] < N)
        x = _entries(values, scales, numbers, row, column[None, :], live, N)
        lows, highs = tl.where(live & (x < lows), x, lows), tl.where(live & (x > highs), x, highs)
        sums += tl.where(live, x * x, 0)
        first += programs.to(tl.int64) * B
    out += program() * (3 * N) + column
    tl.store(out, tl.min(lows, 0), column < N)
    tl.store(out + N, tl.max(highs, 0), column < N)
    tl.store(out + 2 * N, tl.sum(sums, 0), column < N)


@triton.jit
def _entries(
    values: tl.tensor,
    scales: tl.tensor,
    numbers: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    x = tl.load(values + row * N + column, live, other=0)
    if scales is not None:
        size = tl.abs(tl.load(scales + row * N + column, live, other=1))
        x /= size * tl.load(numbers + N) + tl.load(numbers + column, column < N, other=1)
    return x
