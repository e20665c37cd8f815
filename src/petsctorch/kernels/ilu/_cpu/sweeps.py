"""Sparse block triangular factors and sweeps on the CPU, row by row.

`_torch/sweeps.py` documents the functions. Rows run in their order, so `edges` is not needed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from petsctorch.kernels.arguments import TYPE_NAMES, address
from petsctorch.kernels.ilu._cpu.sweep_factor import factor_rows
from petsctorch.kernels.ilu._cpu.sweep_solve import sweep, sweep_transposed
from petsctorch.kernels.ilu._cpu.sweep_split import copy_values, find_pattern
from petsctorch.kernels.ilu._split_rows import Pattern, Segment, SplitRows, starts_from
from petsctorch.kernels.pages import allocate
from petsctorch.kernels.pivots import limits_for

NEEDS_LEVELS = False

_Sweep = tuple[tuple[Any, ...], tuple[int, ...]]  # A kernel's constants, and its first arguments.


def _unrolled_size(size: int, rows: int) -> int:
    """Return the size to compile for, or 0 for the kernel that takes any size."""
    return size if size <= 32 and rows * size * size >= 1 << 14 else 0


def _names(*tensors: Tensor) -> list[str]:
    return [TYPE_NAMES[tensor.dtype] for tensor in tensors]


def block_pattern(starts: Tensor, columns: Tensor, group: int) -> Pattern:
    count = (len(starts) - 1) // group
    counts = starts.new_empty(2, count)
    # Room for the worst case. Pages that are never touched cost nothing.
    found = allocate((2, len(columns)), columns.dtype, columns.device)
    last_seen_in = torch.full((count,), -1, device="cpu")
    find_pattern(*_names(columns), _unrolled_size(group, count))(
        count, group, len(columns), *map(address, (starts, columns, counts, found, last_seen_in))
    )
    block_starts = starts_from(counts)
    triangles = [part[:total] for part, total in zip(found, counts.sum(1).tolist(), strict=True)]
    return Pattern(block_starts, torch.cat(triangles).to(block_starts.dtype))


def split(starts: Tensor, columns: Tensor, values: Tensor, out: SplitRows) -> bool:
    count, size, _ = out.diagonal.shape
    unrolled, inner = _unrolled_size(size, count), values.shape[1]
    types = _names(values, columns, out.pattern.columns)
    slots = out.pattern.columns.new_empty(count)
    return copy_values(*types, unrolled, inner if unrolled else 0)(
        count,
        size,
        inner,
        out.kind,
        *map(address, (starts, columns, values, *out.pattern, out.couplings, out.diagonal, slots)),
    )


def factor(
    rows: SplitRows, edges: Any, incomplete: bool, modified: float, careful: bool
) -> tuple[Tensor, Tensor] | None:
    count, size, _ = rows.diagonal.shape
    peak, condition = rows.diagonal.new_zeros(2, count)
    slots = rows.pattern.columns.new_full((count,), -1)
    work, limits = rows.diagonal.new_zeros(3 * size + 3, size), limits_for(rows.diagonal.dtype)
    roundings = allocate((count if careful else 0, size), work.dtype, work.device)
    unrolled = _unrolled_size(size, count)
    tensors = *rows.pattern, rows.couplings, rows.diagonal, slots, work, peak, condition, roundings
    holds = factor_rows(*_names(work, slots), unrolled, rows.kind, careful)(
        count,
        size,
        incomplete,
        float(modified),
        (limits.roundings, limits.carried, limits.kept),
        *map(address, tensors),
    )
    return (peak, condition) if holds else None


def prepare(
    pattern: Pattern, segments: Sequence[Segment], edges: Any, dtype: torch.dtype
) -> tuple[list[_Sweep], list[_Sweep]]:
    """The plan holds addresses, so the caller keeps the pattern and the segments alive."""
    sweeps: tuple[list[_Sweep], list[_Sweep]] = ([], [])
    for first, last, inverses, triangles in segments:
        size = inverses.shape[1]
        unrolled = _unrolled_size(size, pattern.starts.shape[1] - 1)
        for calls, starts, values in zip(sweeps, pattern.starts, triangles, strict=True):
            constants = TYPE_NAMES[dtype], *_names(inverses, starts), unrolled, values.ndim - 1
            addresses = map(address, (starts, pattern.columns, values, inverses))
            calls.append((constants, (first, last, size, *addresses)))
    return sweeps


def solve(plan: tuple[list[_Sweep], list[_Sweep]], x: Tensor, out: Tensor, transpose: bool) -> None:
    forward, backward = plan[::-1] if transpose else plan
    build = sweep_transposed if transpose else sweep
    if transpose:
        out.copy_(x)
    for constants, arguments in forward:
        build(*constants)(*arguments, False, x.data_ptr(), out.data_ptr())
    for constants, arguments in reversed(backward):
        build(*constants)(*arguments, True, x.data_ptr(), out.data_ptr())
