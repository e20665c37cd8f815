"""`CompressedKernels` on the CPU, row by row in one thread, and the kernels of star stencils.

Each row waits for the one before, so SIMD runs along a block's columns; see `small/cpu_columns.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.kernels.arguments import TYPE_NAMES, address
from petsctorch.kernels.ilu._cpu.compressed_factor import factor_rows
from petsctorch.kernels.ilu._cpu.compressed_read import copy_values, find_pattern
from petsctorch.kernels.ilu._cpu.compressed_solve import sweep_rows
from petsctorch.kernels.ilu._protocol import Method
from petsctorch.kernels.ilu._rows import BlockRows, Pattern, Segment, starts_from
from petsctorch.kernels.pages import allocate

NEEDS_LEVELS = False


def _names(*tensors: Tensor) -> list[str]:
    return [TYPE_NAMES[tensor.dtype] for tensor in tensors]


def block_pattern(starts: Tensor, columns: Tensor, group: int) -> Pattern:
    count = (len(starts) - 1) // group
    counts = starts.new_empty(2, count)
    # Room for the worst case. Pages that are never touched cost nothing.
    found = allocate((2, len(columns)), columns.dtype, columns.device)
    last_seen_in = columns.new_full((count,), -1)
    find_pattern(TYPE_NAMES[columns.dtype], group)(
        count, len(columns), *map(address, (starts, columns, counts, found, last_seen_in))
    )
    block_starts = starts_from(counts)
    triangles = [part[:total] for part, total in zip(found, counts.sum(1).tolist(), strict=True)]
    return Pattern(block_starts, torch.cat(triangles).to(block_starts.dtype))


def read(starts: Tensor, columns: Tensor, values: Tensor, out: BlockRows) -> bool:
    count, n, _ = out.diagonal.shape
    slots = out.pattern.columns.new_empty(count)
    dtype, index, source_index = _names(values, slots, columns)
    kernel = copy_values(dtype, index, n, out.kind, source_index, values.shape[1])
    tensors = *out.pattern, out.couplings, out.diagonal, slots, starts, columns, values
    return bool(kernel(count, *map(address, tensors)))


def factor(
    rows: BlockRows, edges: Sequence[int], method: Method, careful: bool
) -> tuple[Tensor, Tensor] | None:
    count, n, _ = rows.diagonal.shape
    peak, condition = rows.diagonal.new_zeros(2, count)
    slots = rows.pattern.columns.new_full((count,), -1)
    roundings = allocate((count if careful else 0, n), peak.dtype, peak.device)
    dtype, index = _names(peak, slots)
    kernel = factor_rows(dtype, index, n, rows.kind, careful)
    tensors = *rows.pattern, rows.couplings, rows.diagonal, slots, peak, condition, roundings
    holds = kernel(count, *map(address, tensors), method.eliminates, method.modified)
    return (peak, condition) if holds else None


class _Sweep(NamedTuple):
    """One segment's share of a sweep through one triangle."""

    constants: tuple[str, str, str, int, int]
    arguments: tuple[int, ...]


Plan = tuple[list[_Sweep], list[_Sweep]]


def prepare(
    pattern: Pattern, segments: Sequence[Segment], edges: Sequence[int], dtype: torch.dtype
) -> Plan:
    plan: Plan = ([], [])
    for first, last, inverses, triangles in segments:
        stored, index = _names(inverses, pattern.columns)
        for sweeps, starts, values in zip(plan, pattern.starts, triangles, strict=True):
            constants = TYPE_NAMES[dtype], stored, index, inverses.shape[1], values.ndim - 1
            addresses = map(address, (starts, pattern.columns, values, inverses))
            sweeps.append(_Sweep(constants, (first, last, *addresses)))
    return plan


def solve(plan: Plan, x: Tensor, out: Tensor, transpose: bool) -> None:
    forward, backward = plan[::-1] if transpose else plan
    if transpose:
        out.copy_(x)
    vectors = x.data_ptr(), out.data_ptr()
    for constants, arguments in forward:
        sweep_rows(*constants, transpose)(*arguments, *vectors, False)
    for constants, arguments in reversed(backward):
        sweep_rows(*constants, transpose)(*arguments, *vectors, True)
