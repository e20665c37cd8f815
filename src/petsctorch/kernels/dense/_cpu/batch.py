"""Run a traced kernel on every block of a batch, with one block in each lane and no copies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import Kernel, traced
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Kind
from petsctorch.kernels.dense._cpu.operand import Form
from petsctorch.kernels.dense._cpu.walk import Stack, each_tile, plan_walk

# How a tensor ends: with a block, with any number of columns, a vector or one number per block.
Ending = Literal["block", "columns", "vector", "number"]
_CORE_DIMS = {"block": 2, "columns": 2, "vector": 1, "number": 0}

# Larger blocks don't fit the registers, and unrolling their n³ operations compiles slowly.
_LARGEST_UNROLLED = 8
_FIRST_LEVEL_CACHE_BYTES = 1 << 15

_Description = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class _Plan(NamedTuple):
    kernel: Kernel
    tiles: int
    work: int
    walk: np.ndarray
    walk_address: int


class BatchKernel:
    """Called as `kernel(*tensors, *flags)`; the last tensor has the whole batch's shape.

    `body(code, *operands, *flags)` traces the work on one block. It must read an entry of an input
    before it writes that entry of an output, since they may be the same memory. If it makes the
    kernel return anything but 0, the call raises a ValueError with the words `rejection`.
    """

    def __init__(
        self, body: Callable[..., None], endings: Sequence[Ending], rejection: str
    ) -> None:
        self._endings = endings
        self._rejection = rejection
        self._plan = lru_cache(maxsize=256)(self._make_plan)

        def write(code: Code, kind: Kind, forms: Sequence[Form], dims: int, *flags: bool) -> None:
            for operands in each_tile(code, kind, forms, dims):
                body(code, *operands, *flags)

        # The disk cache knows a kernel by these.
        write.__name__ = write.__qualname__ = body.__name__
        write.__module__ = body.__module__
        self._compiled = traced(write)

    def __call__(self, *arguments: Any) -> None:
        tensors, flags = arguments[: len(self._endings)], arguments[len(self._endings) :]
        self.bind(tensors, flags)(*tensors)

    def bind(self, tensors: Sequence[Tensor], flags: tuple[bool, ...]) -> Callable[..., None]:
        """Return the kernel, without flags, for any tensors that are laid out as these are."""
        return partial(
            self._run, self._plan(tuple([(t.shape, t.stride(), t.dtype) for t in tensors]), flags)
        )

    def _run(self, plan: _Plan, *tensors: Tensor) -> None:
        run_split(self._run_share, plan.tiles, plan.work, plan, *map(Tensor.data_ptr, tensors))

    def _run_share(self, start: int, stop: int, plan: _Plan, *addresses: int) -> None:
        if plan.kernel(start, stop, plan.walk_address, *addresses):
            raise ValueError(self._rejection)

    def _make_plan(self, tensors: tuple[_Description, ...], flags: tuple[bool, ...]) -> _Plan:
        cores = [_CORE_DIMS[ending] for ending in self._endings]
        dims = len(tensors[-1][0]) - cores[-1]
        stacks = [Stack.of(*t, core, dims) for t, core in zip(tensors, cores, strict=True)]
        forms = tuple(s.form(e == "columns") for s, e in zip(stacks, self._endings, strict=True))
        kind = _vector_for(forms[0].dtype, stacks)
        walk = plan_walk(tensors[-1][0][:dims], stacks, kind.width)
        work = walk.tiles * kind.width * sum(stack.block_bytes for stack in stacks)
        kernel, numbers = (
            self._compiled(kind, forms, walk.dims, *flags),
            np.array(walk.numbers, np.int64),
        )
        return _Plan(kernel, walk.tiles, work, numbers, numbers.ctypes.data)


def batch_kernel(
    *endings: Ending, rejection: str = ""
) -> Callable[[Callable[..., None]], BatchKernel]:
    """Decorate a kernel's body, given how each of its tensors ends."""
    return lambda body: BatchKernel(body, endings, rejection)


@contextmanager
def cubic_work(code: Code, n: int) -> Iterator[None]:
    """Write about n³ operations, which are unrolled only for small blocks."""
    before, code.unrolled = code.unrolled, n <= _LARGEST_UNROLLED
    yield
    code.unrolled = before


def _vector_for(dtype: str, stacks: Sequence[Stack]) -> Kind:
    """Choose the lanes. More of them do arithmetic sooner, but are more streams from memory.

    An entry of the first block is used about once for each column of the others. With up to 3
    uses memory is the limit, and 4 lanes are best. With up to 12, half of a 64-byte register is
    still better than all of it. A tile must also fit the first-level cache.
    """
    register, uses = Kind.native(dtype), max(stack.columns for stack in stacks[1:])
    repaid = 4 if uses <= 3 else 32 // register.itemsize if uses <= 12 else register.width
    width = min(register.width, repaid)
    while width * stacks[0].block_bytes > _FIRST_LEVEL_CACHE_BYTES:
        width //= 2
    return Kind(dtype, width)
