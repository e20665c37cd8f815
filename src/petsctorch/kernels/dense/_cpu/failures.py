"""Check the results of a factorisation, at any size, real or complex.

After a large batch, each further call into torch or NumPy finds the caches cold, and costs more
than these scans do.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Kind, Value, minimum
from petsctorch.kernels.dense._protocol import Part
from petsctorch.kernels.dense._torch import failures as plain
from petsctorch.kernels.results import dense

# Blocks with rows this short are read whole, which the processor prefetches far better.
_SHORT_ROW_BYTES = 192


def flag_non_finite(blocks: Tensor, part: Part, info: Tensor) -> None:
    scan = _scan_for(blocks.shape, blocks.stride(), blocks.dtype, part)
    if scan and info.is_contiguous():
        scan(blocks.data_ptr(), info.data_ptr())
    else:
        plain.flag_non_finite(blocks, part, info)


def any_failed(info: Tensor) -> bool:
    return bool(_any_failed()(info.numel(), info.data_ptr()))


@functools.lru_cache(256)
def _scan_for(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, part: Part
) -> Callable[[int, int], None] | None:
    """Return the scan, which takes two addresses, or None if the blocks have gaps."""
    if strides not in (dense(shape, dtype).strides, dense(shape, dtype, by_columns=True).strides):
        return None
    # Sizes and steps count reals.
    n, count, each = shape[-1], shape[:-2].numel(), 1 + dtype.is_complex
    kind, size = Kind(str(dtype.to_real()).removeprefix("torch."), each), n * n * each
    if part == "all" or n * dtype.itemsize <= _SHORT_ROW_BYTES:
        kind = Kind.native(kind.dtype) if size >= Kind.native(kind.dtype).width else kind
        loads, step = -(-size // kind.width), kind.width
    else:
        loads, step = n, each * (n + 1 if part == "diagonal" else strides[-1])
    work = count * loads * kind.width * kind.itemsize
    return functools.partial(run_split, _flag_non_finite(kind), count, work, size, loads, step)


@traced
def _flag_non_finite(code: Code, kind: Kind) -> None:
    start, stop, size, loads, step = code.integers(5)
    blocks, info = code.pointer(kind.dtype), code.pointer("int32")
    for block in code.loop(start, stop):
        # Zero times a value is NaN exactly when the value is not finite.
        poison = code.variable(0, kind)
        for load in code.loop(0, loads):
            # The last vector overlaps the one before, so as to end with the block.
            place = minimum(load * step, size - kind.width)
            poison.value += blocks.load(block * size + place, kind) * 0
        with code.when(poison.value.differs(0), likely=False), code.when(info[block].equals(0)):
            info[block] = -1


@traced
def _any_failed(code: Code) -> Value:
    count, info, kind = code.integer(), code.pointer("int32"), Kind.native("int32")
    whole, bits = count - count % kind.width, code.variable(0, kind)
    for at in code.loop(0, whole, kind.width):
        bits.value |= info.load(at, kind)
    for at in code.loop(whole, count):
        bits.value |= info[at]
    return bits.value.differs(0).any().to("int64")
