"""Run a traced kernel on every block of strided, broadcast tensors, without copying any."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from petsctorch.codegen.cpu.compiler import Kernel, specialised
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.dense._cpu.operand import Form, Operand
from petsctorch.kernels.dense._cpu.tracing import INDEX, VECTOR_BYTES, Code, Value

# How a tensor ends: with a block, with any number of columns, a vector or one number per block.
_CORE_DIMS = {"block": 2, "columns": 2, "vector": 1, "number": 0}

_Description = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class _Plan(NamedTuple):
    kernel: Kernel
    tiles: int
    work: int
    layout: np.ndarray


class BatchKernel:
    """Called as `kernel(*tensors, *flags)`; the last tensor has the whole batch's shape.

    `body(code, *operands, *flags)` traces the work on one block. It must read an entry of an input
    before it writes that entry of an output, since they may be the same memory.
    """

    def __init__(self, body: Callable[..., None], kinds: tuple[str, ...], rejection: str) -> None:
        self._kinds = kinds
        self._rejection = rejection
        self._plan = lru_cache(maxsize=256)(self._make_plan)

        def build(forms: tuple[Form, ...], batch_dims: int, *flags: Any) -> Kernel:
            return _trace(body, forms, batch_dims, flags)

        # The disk cache knows a kernel by these.
        build.__name__, build.__module__ = body.__name__, body.__module__
        self._compiled = specialised(build)

    def __call__(self, *arguments: Any) -> None:
        tensors, flags = arguments[: len(self._kinds)], arguments[len(self._kinds) :]
        self.bind(tensors, flags)(*tensors)

    def bind(self, tensors: Sequence[Tensor], flags: tuple[Any, ...]) -> Callable[..., None]:
        """Return the kernel, without flags, for any tensors that are laid out as these are."""
        return partial(
            self._run, self._plan(tuple([(t.shape, t.stride(), t.dtype) for t in tensors]), flags)
        )

    def _run(self, plan: _Plan, *tensors: Tensor) -> None:
        addresses = tuple(map(Tensor.data_ptr, tensors))
        run_split(self._run_share, plan.tiles, plan.work, plan, addresses)

    def _run_share(self, start: int, stop: int, plan: _Plan, addresses: tuple[int, ...]) -> None:
        if plan.kernel(start, stop, plan.layout, addresses):
            raise ValueError(self._rejection)

    def _make_plan(self, tensors: tuple[_Description, ...], flags: tuple[Any, ...]) -> _Plan:
        """Lay out the numbers that `_trace` reads, in the order in which it reads them."""
        lanes = VECTOR_BYTES // tensors[0][2].itemsize
        batch_dims = len(tensors[-1][0]) - _CORE_DIMS[self._kinds[-1]]
        batch = tensors[-1][0][:batch_dims]
        forms, blocks, steps = [], [], []
        for kind, (shape, strides, dtype) in zip(self._kinds, tensors, strict=True):
            own = len(shape) - _CORE_DIMS[kind]
            rows, columns = (*shape[own:], 1, 1)[:2]
            down, across = (*strides[own:], 0, 0)[:2]
            forms.append(_form(kind, rows, columns, down, across, dtype))
            blocks.append((rows * columns * dtype.itemsize, columns, down, across))
            own_steps = [strides[d] * dtype.itemsize * (shape[d] > 1) for d in range(own)]
            steps.append([0] * (batch_dims - own) + own_steps)
        dims = _merged(batch, steps)
        # The lanes lie along the last dimension that fills them well.
        along = max(range(len(dims)), key=lambda d: (min(dims[d][0], 8 * lanes), d))
        length, lane_steps = dims[along]
        # Each lane walks a stretch of its own: the processor prefetches a few long streams
        # better than any hints do. An odd gap keeps them out of each other's cache sets.
        count = -(-length // lanes) | 1
        gap, advance = count, 1
        if any(0 < step < block[0] for step, block in zip(lane_steps, blocks, strict=True)):
            # Blocks that are interleaved already make a stream for each entry.
            gap, advance, count = 1, lanes, -(-length // lanes)
        dims[along] = (count, [step * advance for step in lane_steps])

        layout = [length, gap]
        for step, (_, *block) in zip(lane_steps, blocks, strict=True):
            layout += [step, *block]
        tiles = 1
        for d, (count, dim_steps) in reversed(list(enumerate(dims))):
            layout += [count, advance * (d == along), *dim_steps]
            tiles *= count
        work = tiles * lanes * sum(block[0] for block in blocks)
        kernel = self._compiled(tuple(forms), len(dims), *flags)
        return _Plan(kernel, tiles, work, np.array(layout, dtype=np.int64))


def batch_kernel(*kinds: str, rejection: str = "") -> Callable[[Callable[..., None]], BatchKernel]:
    """Decorate a kernel's body, given how each of its tensors ends."""
    return lambda body: BatchKernel(body, kinds, rejection)


def _form(kind: str, rows: int, columns: int, down: int, across: int, dtype: torch.dtype) -> Form:
    """Compile dense layouts in. All others share one kernel, which reads the strides."""
    strides: tuple[int | None, int | None] = (None, None)
    if kind == "columns":
        strides = (1 if down == 1 or rows == 1 else None, None)
    elif (down == 1 or rows == 1) and (across == rows or columns == 1):
        strides = (1, rows)
    elif (down == columns or rows == 1) and across == 1:
        strides = (columns, 1)
    known_columns = None if kind == "columns" and columns > 1 else columns
    return Form(rows, known_columns, *strides, dtype.itemsize, not dtype.is_floating_point)


def _merged(batch: tuple[int, ...], steps: list[list[int]]) -> list[tuple[int, list[int]]]:
    """Return each batch dimension's length and steps, with neighbours merged where they can be."""
    dims: list[tuple[int, list[int]]] = []
    for d, length in enumerate(batch):
        here = [operand[d] for operand in steps]
        if dims and dims[-1][1] == [step * length for step in here]:
            dims[-1] = (dims[-1][0] * length, here)
        elif length > 1:
            dims.append((length, here))
    return dims or [(1, [0] * len(steps))]


def _trace(
    body: Callable[..., None], forms: tuple[Form, ...], batch_dims: int, flags: tuple[Any, ...]
) -> Kernel:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, stop, layout, addresses = arguments
        size = max(max(form.rows, form.columns or 1) for form in forms)
        code = Code(builder, forms[0].itemsize, size)
        data = context.make_array(signature.args[2])(context, builder, layout).data
        count = 2 + 4 * len(forms) + batch_dims * (2 + len(forms))
        numbers = [
            Value(builder, builder.load(builder.gep(data, [INDEX(i)]))) for i in range(count)
        ]
        bases = [Value(builder, builder.extract_value(addresses, i)) for i in range(len(forms))]
        for tile in code.loop(Value(builder, start), Value(builder, stop)):
            body(code, *_operands(code, forms, batch_dims, iter(numbers), bases, tile), *flags)
        return builder.load(code.rejected)

    @intrinsic
    def traced(typing: Any, start: Any, stop: Any, layout: Any, addresses: Any) -> Any:
        return types.boolean(start, stop, layout, addresses), emit

    def kernel(start: int, stop: int, layout: np.ndarray, addresses: tuple[int, ...]) -> bool:
        return traced(start, stop, layout, addresses)  # type: ignore[call-arg]

    return kernel


def _operands(
    code: Code,
    forms: tuple[Form, ...],
    batch_dims: int,
    layout: Iterator[Value],
    bases: list[Value],
    tile: Value,
) -> Iterator[Operand]:
    length, gap = next(layout), next(layout)
    blocks = [[next(layout) for _ in range(4)] for _ in forms]
    position = code.index(0)
    for d in range(batch_dims):
        count = next(layout)
        tile, index = divmod(tile, count) if d < batch_dims - 1 else (tile, tile)
        position += index * next(layout)
        bases = [base + index * next(layout) for base in bases]
    # Lanes past the end repeat the first, and so store the same result twice.
    left, first = length - position, code.index(0)
    lanes = [first, *((left > gap * i).choose(gap * i, first) for i in range(1, code.lanes))]
    for form, base, (step, columns, down, across) in zip(forms, bases, blocks, strict=True):
        starts = [base + lane * step for lane in lanes]
        strides = (form.row_stride or down, form.column_stride or across)
        yield Operand(code, form, starts, form.columns or columns, strides)
