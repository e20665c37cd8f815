"""Address the items of broadcast stacks with any strides, without a copy."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import padded, programs_for
from petsctorch.kernels.small.triton_matrices import shape_for

Steps = tuple[int, ...]


def layout(tensors: Sequence[Tensor], cores: Sequence[int]) -> tuple[Any, ...]:
    """Return the number of items, their shape, and each tensor's strides, for `offset`.

    Each tensor ends in `cores` dimensions of its own, whose strides come first. The others
    broadcast to the last tensor's, and are merged where they can be and listed fastest first.
    """
    return _layout(*[(t.shape, t.stride(), core) for t, core in zip(tensors, cores, strict=True)])


@functools.lru_cache(256)
def _layout(*described: tuple[Steps, Steps, int]) -> tuple[Any, ...]:
    def step(shape: Steps, strides: Steps, core: int, back: int) -> int:
        d = len(shape) - core - back
        return strides[d] if d >= 0 and shape[d] > 1 else 0

    shape, _, core = described[-1]
    lengths: list[int] = []
    steps: list[list[int]] = []
    for back, length in enumerate(reversed(shape[: len(shape) - core]), 1):
        own = [step(*tensor, back) for tensor in described]
        if lengths and own == [inner * lengths[-1] for inner in steps[-1]]:
            lengths[-1] *= length
        elif length != 1:
            lengths.append(length)
            steps.append(own)
    lengths, steps = lengths or [1], steps or [[0] * len(described)]
    strides = [
        (*own[len(own) - core :], *batch)
        for (_, own, core), batch in zip(described, zip(*steps, strict=True), strict=True)
    ]
    # The slowest length is never used. Fixing it spares a compilation for each kind of count.
    return math.prod(lengths), (*lengths[:-1], 1), *strides


@triton.jit
def offset(item: tl.tensor, lengths: tl.tuple, steps: tl.tuple) -> tl.tensor:
    """Return where 64-bit `item` numbers begin in a tensor with these steps."""
    CORE: tl.constexpr = len(steps) - len(lengths)
    total = tl.zeros_like(item)
    for d in tl.static_range(len(lengths) - 1):
        total += item % lengths[d] * steps[CORE + d]
        item = item // lengths[d]
    return total + item * steps[len(steps) - 1]


def launch_on_blocks(
    kernel: Any, tensors: Sequence[Tensor], cores: Sequence[int], **constants: Any
) -> None:
    """Launch a kernel that holds whole matrices, as `matrices.py` does."""
    described, shape = layout(tensors, cores), shape_for(tensors[0].shape[-1])
    kernel(programs_for(described[0], shape["B"]), *tensors, *described, **shape, **constants)


def launch_on_columns(
    kernel: Any, factors: Sequence[Tensor], b: Tensor, out: Tensor, **constants: Any
) -> None:
    """Launch a solve, whose items are the columns of `out`. `factors` may end with pivots."""
    cores = [2, 1][: len(factors)]
    shared = [factor.unsqueeze(-1 - core) for factor, core in zip(factors, cores, strict=True)]
    described = layout([*shared, b.mT, out.mT], [*cores, 1, 1])
    size = out.shape[-2]
    each = 256 // padded(size)
    programs = programs_for(described[0], each)
    kernel(programs, *factors, b, out, *described, N=size, W=padded(size), B=each, **constants)


def reading(a: Tensor) -> str:
    """Return the direction in which neighbouring threads should read blocks."""
    return "rows" if a.stride(-1) < a.stride(-2) else "columns"
