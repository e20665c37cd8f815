"""Run a schedule on a box of ghosted arrays: whole if that is safe, or else a slab at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from petsctorch.claw.riemann.calling import Data
from petsctorch.claw.sweeps.stencil import RESULT, Margins, Offset, Q


class Array(NamedTuple):
    """A Fortran-ordered array as one axis, the entry at which a box starts, and (x, y, z) strides.

    The stride along x is thus the count of entries in a cell.
    """

    entries: torch.Tensor
    start: int
    strides: Offset

    @classmethod
    def of(cls, tensor: torch.Tensor, corner: Offset) -> "Array":
        strides = [len(tensor)]
        for size in (*tensor.shape[1:], 1)[:2]:
            strides.append(strides[-1] * size)
        whole = cls(tensor.as_strided((tensor.numel(),), (1,)), 0, tuple(strides))
        return whole._replace(start=whole.distance(corner))

    def distance(self, offset: Offset) -> int:
        return (
            offset[0] * self.strides[0] + offset[1] * self.strides[1] + offset[2] * self.strides[2]
        )


class Runner(Protocol):
    """A back end, for one schedule."""

    @property
    def reach(self) -> Margins:
        """The box of q and aux that it reads."""

    def layers(self, extent: Offset) -> int | None:
        """Return the thickness of slabs along the last axis, or None to take the box as it is."""

    def __call__(
        self, arrays: Mapping[str, Array], extent: Offset, numbers: Sequence[float], data: Data
    ) -> torch.Tensor:
        """Write RESULT from Q and AUX, and return the largest peak without waiting for it."""


def new_like(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return an empty float64 tensor on the same device, for use at every step."""
    # torch asks for aligned memory, which glibc does not fit into the hole that the last one left.
    return torch.from_numpy(np.empty(shape)) if tensor.is_cpu else tensor.new_empty(shape)


def run_on_box(
    runner: Runner,
    arrays: Mapping[str, Array],
    extent: Offset,
    axis: int,
    numbers: Sequence[float],
    data: Data,
) -> torch.Tensor:
    """The result may be q itself. `axis` is the last."""
    q, in_place = arrays[Q], arrays[RESULT] is arrays[Q]
    thickness = runner.layers(extent)
    if thickness is None:
        return runner(arrays, extent, numbers, data)
    layer, below, above = q.strides[axis], -runner.reach.lower[axis], runner.reach.upper[axis]
    slabs = -(-extent[axis] // max(thickness, 2 * below))
    thickness = -(-extent[axis] // slabs)
    old = new_like(q.entries, [(below + thickness + above) * layer if in_place else 0])
    peaks = []
    for first in range(0, extent[axis], thickness):
        count = min(thickness, extent[axis] - first)
        own = {
            name: a._replace(start=a.start + first * a.strides[axis]) for name, a in arrays.items()
        }
        if in_place:
            # The layers below have been overwritten, but the last slab's copy has them.
            kept, start = below * layer * (first > 0), (own[Q].start // layer - below) * layer
            old[:kept] = old[thickness * layer :][:kept]
            size = (below + count + above) * layer
            old[kept:size] = q.entries[start + kept : start + size]
            own[Q] = Array(old, own[Q].start - start, q.strides)
        peaks.append(runner(own, (*extent[:axis], count, *extent[axis + 1 :]), numbers, data))
    return torch.stack(peaks).amax()
