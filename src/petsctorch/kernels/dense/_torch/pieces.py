"""Call torch's batched routines without letting them copy a whole stack.

Torch expands a broadcast factor to the full batch, and copies operands whose layout BLAS cannot
take. Here such a call goes piece by piece, and right-hand sides that share a factor become the
columns of one solve.
"""

import cmath
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

# On the host pieces are small, since glibc keeps several freed ones before it reuses any for
# torch's aligned requests. A device needs larger ones to repay their launch.
_HOST_PIECE_BYTES = 3 << 17
_DEVICE_PIECE_BYTES = 1 << 26
_REMEMBERED_LAYOUTS = 256

# What a routine takes without a copy: any strides, blocks dense by rows or by columns, blocks
# dense by columns, or contiguous vectors or numbers.
_CORE_DIMS = {"any": 2, "dense": 2, "by columns": 2, "vector": 1, "number": 0}


class Piecewise:
    """Called as `routine(*inputs, *outputs, *flags)`; the last tensor has the batch's shape."""

    def __init__(
        self, function: Callable[..., None], layouts: tuple[str, ...], factors: int, workspace: int
    ) -> None:
        self._function = function
        self._layouts = layouts
        self._cores = [_CORE_DIMS[layout] for layout in layouts]
        self._factors = factors
        self._workspace = workspace
        # Planning takes longer than a small call.
        self._taken_whole: set[Any] = set()

    def __call__(self, *arguments: Any) -> None:
        tensors, flags = arguments[: len(self._cores)], arguments[len(self._cores) :]
        self.bind(tensors, flags)(*tensors)

    def bind(self, tensors: Sequence[Tensor], flags: tuple[Any, ...]) -> Callable[..., None]:
        """Return the routine, without flags, for any tensors that are laid out as these are."""
        layout = tuple([(t.shape, t.stride(), t.dtype) for t in tensors])
        if layout not in self._taken_whole:
            compact = self._unexpanded(tensors)
            blocks = self._piece_blocks(compact)
            expanded = any(c.numel() != t.numel() for c, t in zip(compact, tensors, strict=True))
            if expanded or blocks < self._batches(compact)[-1].numel():
                return partial(self._run_in_pieces, blocks, flags)
            if len(self._taken_whole) >= _REMEMBERED_LAYOUTS:
                self._taken_whole.clear()
            self._taken_whole.add(layout)
        function = self._function
        return (lambda *tensors: function(*tensors, *flags)) if flags else function

    def _run_in_pieces(self, blocks: int, flags: tuple[Any, ...], *tensors: Tensor) -> None:
        for piece in self._pieces(self._unexpanded(tensors), blocks):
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
        padded = [t[(None,) * (dims - len(own))] for t, own in zip(tensors, batches, strict=True)]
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
        step = max(1, blocks // batch[d + 1 :].numel())
        for start in range(0, batch[d], step):
            length = min(step, batch[d] - start)
            piece = [t.narrow(d, start, length) if t.shape[d] > 1 else t for t in tensors]
            yield from self._pieces(piece, blocks)


def piecewise(
    *layouts: str, factors: int = 0, workspace: int = 0
) -> Callable[[Callable[..., None]], Piecewise]:
    """Decorate a routine, given the layout in which it takes each tensor without a copy.

    The first `factors` tensors may be broadcast, and the routine must not expand them. It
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


def solve_sharing(solve: Callable[..., Any], factor: Tensor, b: Tensor, out: Tensor) -> None:
    """Call `solve(b, out)` so that it never has to broadcast `factor`."""
    if factor.shape[:-2] == out.shape[:-2]:
        solve(b, out)
        return
    *batch, n, columns = out.shape
    own = [1] * (len(batch) + 2 - factor.dim()) + list(factor.shape[:-2])
    shared = [d for d, length in enumerate(own) if length == 1]
    places = list(range(len(batch) - len(shared), len(batch)))
    target = out.mT.movedim(shared, places)
    width = columns * math.prod(batch[d] for d in shared)
    folded = b.expand(out.shape).mT.movedim(shared, places).reshape(*factor.shape[:-2], width, n)
    result = folded.new_empty(folded.shape)
    solve(folded.mT, result.mT)
    target.copy_(result.view(target.shape))


def flag_non_finite(values: Tensor, info: Tensor) -> None:
    """Turn an `info` of 0 into -1 for each block that has a NaN or an infinity among `values`."""
    # One sum clears the usual case, but would make a device wait.
    if not values.is_cpu or not cmath.isfinite(values.sum().item()):
        poisoned = (values * 0).flatten(info.dim()).sum(-1).isnan()
        info.masked_fill_(poisoned & (info == 0), -1)
