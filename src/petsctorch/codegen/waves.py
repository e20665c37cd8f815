"""Run consecutive kernels over one grid in a wave, in which each finds the last's results cached.

The grid is cut into slabs across its slowest axis. Each kernel follows the one before it by as many
layers as they reach, so the results are those of running them one after another.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from petsctorch.codegen.boxwise import Argument

Step = Callable[[], object]

# For each thread. Thinner slabs stay in a nearer cache, but take more calls.
_BYTES_IN_A_SLAB = 1 << 22
# With fewer, all stays in the cache anyway.
_FEWEST_SLABS, _FEWEST_POINTS = 4, 1 << 13


class Sliceable(Protocol):
    """A kernel, with these members as in `Boxwise`."""

    @property
    def points(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def __call__(self) -> Callable[..., object]: ...

    def has_slices(self, count: int) -> bool: ...

    def slices(self, first: int, last: int, count: int) -> Callable[..., None]: ...


@dataclass(slots=True)
class Layered:
    """A step of kernels whose box has a slice of its slowest axis on each of a grid's `layers`.

    The slice on a layer writes there or just above, and reads at most `reach` layers away, but for
    arrays that no neighbouring step on the same `grid` uses.
    """

    kernels: Sequence[Sliceable]
    grid: object
    layers: range
    reach: int
    # What the kernels are given. Its values may change from call to call.
    given: Mapping[str, Argument] | None = None

    def __call__(self) -> None:
        for kernel in self.kernels:
            kernel(**self.given or {})


def in_waves(steps: Iterable[Step]) -> list[Step]:
    """Return steps with the same effect."""
    found: list[Step] = []
    for grid, alike in itertools.groupby(steps, _grid_of):
        run = list(alike)
        found += _wave(run) if grid and len(run) > 1 else run  # type: ignore[arg-type]
    return found


def _grid_of(step: Step) -> int | None:
    if not isinstance(step, Layered) or step.kernels[0].points < _FEWEST_POINTS:
        return None
    return id(step.grid) if all(k.has_slices(len(step.layers)) for k in step.kernels) else None


def _wave(steps: list[Layered]) -> Sequence[Step]:
    first, last = min(s.layers[0] for s in steps), max(s.layers[-1] for s in steps)
    in_a_layer = max(sum(k.nbytes for k in s.kernels) / len(s.layers) for s in steps)
    thickness = math.ceil(_BYTES_IN_A_SLAB * torch.get_num_threads() / in_a_layer)
    if last - first < _FEWEST_SLABS * thickness:
        return steps
    gaps = (max(before.reach, after.reach) for before, after in itertools.pairwise(steps))
    lags = list(itertools.accumulate(gaps, initial=0))
    calls: list[Step] = []
    for start in range(first, last + lags[-1] + 1, thickness):
        for step, lag in zip(steps, lags, strict=True):
            layers, given = step.layers, step.given
            begin, end = (_below(layers, at - lag) for at in (start, start + thickness))
            if begin < end:
                parts = (kernel.slices(begin, end, len(layers)) for kernel in step.kernels)
                calls += parts if given is None else (partial(_call, p, given) for p in parts)
    return calls


def _call(kernel: Callable[..., None], given: Mapping[str, Argument]) -> None:
    kernel(**given)


def _below(layers: range, bound: int) -> int:
    return len(range(layers.start, min(bound, layers.stop), layers.step))
