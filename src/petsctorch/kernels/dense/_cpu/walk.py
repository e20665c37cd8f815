"""Walk through the blocks of strided, broadcast tensors, a tile of one block per lane at a time.

Each lane has a stretch of the batch to itself, and so reads a stream of its own from each tensor.
The processor prefetches a few long streams better than any hints do, but one better still. So if
adjacent blocks are nearly all that is read, the lanes take neighbours, which are first read in
order.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer
from petsctorch.codegen.cpu.values import Kind, minimum, where
from petsctorch.kernels.dense._cpu.operand import Form, Operand
from petsctorch.kernels.small.cpu_runs import read_through

# The blocks must be this many times as large as any other operand's.
_LEAST_DOMINANCE = 4
# Less is likely to be in a near cache already.
_LEAST_BYTES_READ_IN_ORDER = 1 << 22


class Stack(NamedTuple):
    """A tensor as a batch of matrices. Its `steps` along the batch are in bytes."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    dtype: torch.dtype
    steps: list[int]

    @classmethod
    def of(
        cls, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, core: int, dims: int
    ) -> Self:
        """Take the last `core` dimensions as the matrix, and broadcast the others to `dims`."""
        own = len(shape) - core
        rows, columns = (*shape[own:], 1, 1)[:2]
        down, across = (*strides[own:], 0, 0)[:2]
        steps = [strides[d] * dtype.itemsize * (shape[d] > 1) for d in range(own)]
        return cls(rows, columns, down, across, dtype, [0] * (dims - own) + steps)

    @property
    def block_bytes(self) -> int:
        return self.rows * self.columns * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return (self.row_stride, self.column_stride) in ((1, self.rows), (self.columns, 1))

    def form(self, any_columns: bool) -> Form:
        """Compile dense layouts in. All others share one kernel, which reads the strides."""
        rows, columns, down, across = self[:4]
        strides: tuple[int | None, int | None] = (None, None)
        if any_columns:
            strides = (1 if down == 1 or rows == 1 else None, None)
        elif (down == 1 or rows == 1) and (across == rows or columns == 1):
            strides = (1, rows)
        elif (down == columns or rows == 1) and across == 1:
            strides = (columns, 1)
        known_columns = None if any_columns and columns > 1 else columns
        return Form(rows, known_columns, *strides, str(self.dtype).removeprefix("torch."))


class Walk(NamedTuple):
    """`numbers` are what `each_tile` reads, in its order."""

    tiles: int
    dims: int
    numbers: list[int]


def plan_walk(batch: Sequence[int], stacks: Sequence[Stack], lanes: int) -> Walk:
    dims = _merged(batch, [stack.steps for stack in stacks])
    # The lanes lie along the last dimension that fills them well.
    along = max(range(len(dims)), key=lambda d: (min(dims[d][0], 8 * lanes), d))
    length, lane_steps = dims[along]
    count = -(-length // lanes)
    first = stacks[0]
    others = max(stack.block_bytes for stack in stacks[1:])
    in_order = first.is_dense and lane_steps[0] == first.block_bytes >= _LEAST_DOMINANCE * others
    in_order &= length * first.block_bytes >= _LEAST_BYTES_READ_IN_ORDER
    # Blocks that are interleaved already make a stream for each entry.
    if in_order or any(0 < n < s.block_bytes for n, s in zip(lane_steps, stacks, strict=True)):
        gap, advance = 1, lanes
    else:
        # An odd gap keeps the streams out of each other's cache sets.
        count |= 1
        gap, advance = count, 1
    dims[along] = (count, [step * advance for step in lane_steps])

    tiles, numbers = 1, [length, gap, in_order * first.rows * first.columns]
    for step, stack in zip(lane_steps, stacks, strict=True):
        numbers += [step, stack.columns, stack.row_stride, stack.column_stride]
    for d, (count, steps) in reversed(list(enumerate(dims))):
        numbers += [count, advance * (d == along), *steps]
        tiles *= count
    return Walk(tiles, len(dims), numbers)


def each_tile(code: Code, kind: Kind, forms: Sequence[Form], dims: int) -> Iterator[list[Operand]]:
    """Write the loop. It takes a range of tiles, a Walk's numbers, and each tensor's address."""
    start, stop, walk = code.integer(), code.integer(), code.pointer("int64")
    addresses = code.integers(len(forms))
    numbers = (walk[i] for i in itertools.count())
    length, gap, entries_in_order = (next(numbers) for _ in range(3))
    layouts = [[next(numbers) for _ in range(4)] for _ in forms]
    dimensions = [[next(numbers) for _ in range(2 + len(forms))] for _ in range(dims)]
    for tile in code.loop(start, stop):
        position, bases = code.value(0), addresses
        for d, (count, advance, *steps) in enumerate(dimensions):
            index, tile = (tile % count, tile // count) if d < dims - 1 else (tile, tile)
            position += index * advance
            bases = [base + index * step for base, step in zip(bases, steps, strict=True)]
        blocks = minimum(length - position, kind.width)
        read_through(Pointer.at(bases[0], forms[0].dtype), blocks * entries_in_order)
        # Lanes past the end repeat the first, and so store the same result twice.
        lanes = [where(length - position > gap * i, gap * i, 0) for i in range(kind.width)]
        yield [
            Operand(
                code,
                kind,
                [Pointer.at(base + lane * step, form.dtype) for lane in lanes],
                (form.rows, form.columns or columns),
                (form.row_stride or down, form.column_stride or across),
            )
            for form, base, (step, columns, down, across) in zip(forms, bases, layouts, strict=True)
        ]


def _merged(batch: Sequence[int], steps: list[list[int]]) -> list[tuple[int, list[int]]]:
    """Return each batch dimension's length and steps, with neighbours merged where they can be."""
    dims: list[tuple[int, list[int]]] = []
    for d, length in enumerate(batch):
        here = [operand[d] for operand in steps]
        if dims and dims[-1][1] == [step * length for step in here]:
            dims[-1] = (dims[-1][0] * length, here)
        elif length > 1:
            dims.append((length, here))
    return dims or [(1, [0] * len(steps))]
