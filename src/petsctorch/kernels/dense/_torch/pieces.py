"""Call torch's batched routines without letting them copy a whole stack.

Torch expands a broadcast factor to the full batch, and copies operands whose layout BLAS cannot
take. Here such a call goes piece by piece, and right-hand sides that share a factor become the
columns of one solve.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, ParamSpec

import torch
from torch import Tensor

# On the host pieces are small, since glibc keeps several freed ones before it reuses any for
# torch's aligned requests. A device needs larger ones to repay their launch.
_HOST_PIECE_BYTES = 3 << 17
_DEVICE_PIECE_BYTES = 1 << 26
# A call into torch between two pieces finds the caches cold.
_PIECES_CUT_AT_ONCE = 32
_REMEMBERED_LAYOUTS = 256

# What a routine takes without a copy: any strides, blocks dense by rows or by columns, blocks
# dense by columns, or contiguous vectors or numbers.
_CORE_DIMS = {"any": 2, "dense": 2, "by columns": 2, "vector": 1, "number": 0}


Arguments = ParamSpec("Arguments")
Flags = tuple[bool, ...]


class Piecewise(Generic[Arguments]):
    """Called as `routine(*inputs, *outputs, *flags)`; the last tensor has the batch's shape."""

    def __init__(
        self,
        function: Callable[Arguments, None],
        layouts: tuple[str, ...],
        factors: int,
        workspace: int,
    ) -> None:
        self._function: Callable[..., None] = function
        self._layouts = layouts
        self._cores = [_CORE_DIMS[layout] for layout in layouts]
        self._factors = factors
        self._workspace = workspace
        self._solves = factors == len(layouts) - 2
        # Planning takes longer than a small call.
        self._taken_whole: set[Any] = set()

    def __call__(self, *given: Arguments.args, **_: Arguments.kwargs) -> None:
        arguments: tuple[Any, ...] = given
        tensors, flags = arguments[: len(self._cores)], arguments[len(self._cores) :]
        self.bind(tensors, flags)(*tensors)

    def bind(self, tensors: Sequence[Tensor], flags: Flags) -> Callable[..., None]:
        """Return the routine, without flags, for any tensors that are laid out as these are."""
        layout = tuple([(t.shape, t.stride(), t.dtype) for t in tensors])
        if layout not in self._taken_whole:
            compact = self._unexpanded(tensors)
            blocks = self._piece_blocks(compact)
            expanded = any(c.numel() != t.numel() for c, t in zip(compact, tensors, strict=True))
            batches = self._batches(compact)
            if expanded or self._shares_factors(batches) or blocks < batches[-1].numel():
                return partial(self._run_in_pieces, blocks, flags)
            if len(self._taken_whole) >= _REMEMBERED_LAYOUTS:
                self._taken_whole.clear()
            self._taken_whole.add(layout)
        function = self._function
        return (lambda *tensors: function(*tensors, *flags)) if flags else function

    def _run_in_pieces(self, blocks: int, flags: Flags, *tensors: Tensor) -> None:
        for piece in self._pieces(self._unexpanded(tensors), blocks):
            if self._solves and piece[0].shape[:-2] != piece[-1].shape[:-2]:
                _solve_sharing(self._function, piece[:-2], piece[-2], piece[-1], flags)
            else:
                self._function(*piece, *flags)

    def scratch(self, *tensors: Tensor) -> tuple[int, int]:
        """Return the bytes of workspace and of hidden copies that a call holds at its peak."""
        tensors = self._unexpanded(tensors)
        return self._scratch(next(self._pieces(tensors, self._piece_blocks(tensors))))

    def _batches(self, tensors: Sequence[Tensor]) -> list[torch.Size]:
        return [t.shape[: t.dim() - core] for t, core in zip(tensors, self._cores, strict=True)]

    def _unexpanded(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Give all the same number of batch dimensions, and undo `expand` on the factors."""
        batches = self._batches(tensors)
        dims = len(batches[-1])
        padded = [
            t[(None,) * (dims - len(own))] if len(own) < dims else t
            for t, own in zip(tensors, batches, strict=True)
        ]
        factors = padded[: self._factors]
        for d in range(dims):
            if all(factor.stride(d) == 0 for factor in factors):
                factors = [factor.narrow(d, 0, 1) for factor in factors]
        return (*factors, *padded[self._factors :])

    def _shares_factors(self, batches: list[torch.Size]) -> bool:
        return any(batch != batches[-1] for batch in batches[: self._factors])

    def _scratch(self, tensors: Sequence[Tensor]) -> tuple[int, int]:
        batches = self._batches(tensors)
        shared, copies = self._shares_factors(batches), 0
        for place, (tensor, layout) in enumerate(zip(tensors, self._layouts, strict=True)):
            if shared and place >= self._factors:
                copies += tensor.nbytes * batches[-1].numel() // batches[place].numel()
            elif not _is_ready(tensor, layout):
                copies += tensor.nbytes
        return self._workspace * tensors[0].nbytes, copies

    def _piece_blocks(self, tensors: Sequence[Tensor]) -> int:
        first, batches = tensors[0], self._batches(tensors)
        count, whole = batches[-1].numel(), sum(self._scratch(tensors))
        allowed = max(
            _HOST_PIECE_BYTES if first.is_cpu or first.is_meta else _DEVICE_PIECE_BYTES,
            2 * first.shape[-2:].numel() * first.itemsize,
        )
        if whole <= allowed:
            return count
        threads = 1 if self._shares_factors(batches) else torch.get_num_threads()
        return max(1, count * allowed // (whole * threads)) * threads

    def _pieces(self, tensors: Sequence[Tensor], blocks: int) -> Iterator[Sequence[Tensor]]:
        batch = self._batches(tensors)[-1]
        if batch.numel() <= blocks:
            yield tensors
            return
        d = next(d for d, length in enumerate(batch) if length > 1)
        inner = batch[d + 1 :].numel()
        step = max(1, blocks // inner)
        for start in range(0, batch[d], step * _PIECES_CUT_AT_ONCE):
            length = min(step * _PIECES_CUT_AT_ONCE, batch[d] - start)
            parts = [
                t.narrow(d, start, length).split(step, d) if t.shape[d] > 1 else itertools.repeat(t)
                for t in tensors
            ]
            for piece in zip(*parts, strict=False):
                yield from [piece] if inner <= blocks else self._pieces(piece, blocks)


def piecewise(
    *layouts: str, factors: int = 0, workspace: int = 0
) -> Callable[[Callable[Arguments, None]], Piecewise[Arguments]]:
    """Decorate a routine, given the layout in which it takes each tensor without a copy.

    The first `factors` tensors may be broadcast. If only a right-hand side and a result follow,
    the routine is a solve, and sees no broadcast factor; any other must not expand them. It
    allocates `workspace` times the size of its first tensor.
    """
    return lambda function: Piecewise(function, layouts, factors, workspace)


def _is_ready(tensor: Tensor, layout: str) -> bool:
    if layout == "any":
        return True
    if layout in ("vector", "number"):
        return tensor.is_contiguous()
    dense = tensor.mT.is_contiguous() or (layout == "dense" and tensor.is_contiguous())
    return dense and not tensor.is_conj()


def _solve_sharing(
    solve: Callable[..., None], factors: Sequence[Tensor], b: Tensor, out: Tensor, flags: Flags
) -> None:
    """Solve with the right-hand sides that share a factor as its columns."""
    factor, (*batch, n, columns) = factors[0], out.shape
    shared = [d for d, length in enumerate(factor.shape[:-2]) if length == 1]
    places = list(range(len(batch) - len(shared), len(batch)))
    target = out.mT.movedim(shared, places)
    width = columns * math.prod(batch[d] for d in shared)
    folded = b.expand(out.shape).mT.movedim(shared, places).reshape(*factor.shape[:-2], width, n)
    result = folded.new_empty(folded.shape)
    solve(*factors, folded.mT, result.mT, *flags)
    target.copy_(result.view(target.shape))
