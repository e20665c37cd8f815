"""`CompressedKernels` in Triton: a launch for each batch of uncoupled rows, replayed as a graph.

The factorisation is the plain twin's, which runs on the device a batch at a time.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from petsctorch.codegen.triton.launch import Kernel, or_else, padded, programs_for
from petsctorch.codegen.triton.replay import Replayer
from petsctorch.kernels.ilu import _torch as plain
from petsctorch.kernels.ilu._rows import Pattern, Segment
from petsctorch.kernels.small.triton_vectors import indices, program, times

NEEDS_LEVELS = True

block_pattern, read, factor = plain.block_pattern, plain.read, plain.factor


class Plan:
    def __init__(
        self,
        pattern: Pattern,
        segments: Sequence[Segment],
        edges: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        self._pattern, self._segments, self._edges, self._dtype = pattern, segments, edges, dtype
        self._starts = pattern.starts.unbind()
        self._batches = []
        for segment in segments:
            inner = slice(
                bisect.bisect(edges, segment.first), bisect.bisect(edges, segment.last - 1)
            )
            cuts = [segment.first, *edges[inner], segment.last]
            self._batches += [(segment, a, b) for a, b in itertools.pairwise(cuts) if a < b]
        self._compiled: set[bool] = set()
        self._replayers = {False: Replayer(), True: Replayer()}

    @functools.cached_property
    def twin(self) -> plain.Plan:
        return plain.prepare(self._pattern, self._segments, self._edges, self._dtype)

    def solve(self, x: Tensor, out: Tensor, transpose: bool) -> None:
        if not self._batches:
            return
        if transpose not in self._compiled:
            # A failure to compile must come before `out`, which may be `x`, is changed.
            for segment, backward in itertools.product(self._segments, (False, True)):
                self._launch(out, segment, segment.first, segment.first, backward, transpose)
            self._compiled.add(transpose)

        def launches() -> None:
            for backward in (False, True):
                for batch in reversed(self._batches) if backward else self._batches:
                    self._launch(out, *batch, backward, transpose)

        out.copy_(x)
        self._replayers[transpose].run(launches, out.data_ptr(), out.device)

    def _launch(
        self, y: Tensor, segment: Segment, first: int, last: int, backward: bool, transpose: bool
    ) -> None:
        side, size = backward != transpose, segment.inverses.shape[1]
        couplings, each = segment.triangles[side], 128 // padded(size)
        sweep_rows(
            max(1, programs_for(last - first, each)),
            *(y, segment.inverses, couplings, self._starts[side], self._pattern.columns),
            *(segment.first, first, last),
            BACKWARD=backward,
            TRANSPOSE=transpose,
            KIND=couplings.ndim - 1,
            N=size,
            W=padded(size),
            B=each,
        )


prepare = Plan


@or_else(lambda plan, *arguments: plain.solve(plan.twin, *arguments))
def solve(plan: Plan, x: Tensor, out: Tensor, transpose: bool) -> None:
    plan.solve(x, out, bool(transpose))


@Kernel
def sweep_rows(
    y: tl.tensor,
    inverses: tl.tensor,
    couplings: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    segment_start: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BACKWARD: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    KIND: tl.constexpr,
    N: tl.constexpr,
    W: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Blocks lie by columns, so `times` transposes them unless the sweep is the transposed one."""
    i, row = indices(W)[:, None], first + program() * B + indices(B)[None, :]
    live = (i < N) & (row < last)
    slot = tl.load(starts + row, row < last, other=0).to(tl.int64)
    stop = tl.load(starts + row + 1, row < last, other=0).to(tl.int64)
    ENTRIES: tl.constexpr = N**KIND
    couplings -= tl.load(starts + segment_start).to(tl.int64) * ENTRIES
    inverses += (row - segment_start) * (N * N)
    own = tl.load(y + row * N + i, live, other=0)
    if TRANSPOSE:
        own = times(inverses, own, i, live, N, 1, 2, False)
    known = tl.zeros_like(own)
    remaining = tl.max(stop - slot)
    while remaining > 0:
        coupled = live & (slot < stop)
        other = y + tl.load(columns + slot, slot < stop, other=0).to(tl.int64) * N + i
        if TRANSPOSE:
            part = times(couplings + slot * ENTRIES, own, i, coupled, N, 1, KIND, False)
            tl.atomic_add(other, -part, coupled, sem="relaxed")
        else:
            value = tl.load(other, coupled, other=0)
            known += times(couplings + slot * ENTRIES, value, i, coupled, N, 1, KIND, True)
        slot += 1
        remaining -= 1
    if not TRANSPOSE:
        if BACKWARD:
            own -= times(inverses, known, i, live, N, 1, 2, True)
        else:
            own = times(inverses, own - known, i, live, N, 1, 2, True)
    if BACKWARD or not TRANSPOSE:
        tl.debug_barrier()
        tl.store(y + row * N + i, own, live)
