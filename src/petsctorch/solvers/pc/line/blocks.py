"""Read the blocks of grid lines from a stencil matrix, or from AIJ or BAIJ."""

import numpy as np
import torch
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.mat import other_columns, owned_columns, require_blocks_within
from petsctorch.grid.layout import Layout, spread
from petsctorch.kernels.coefficients import FULL_KIND, over_grid, promoted
from petsctorch.kernels.lines import RowPart, line_blocks
from petsctorch.solvers.mat.stencil.product import stencil_of

_SAMPLES = 1024
# Strengths this close count as equal, so that the sample, which follows the ranks, has no say.
_TIE = 0.9


def is_ring(layout: Layout, axis: int) -> bool:
    """Say whether lines close on themselves; with one or two points they need no extra link."""
    return layout.periodic[axis] and layout.sizes[axis] > 2


class LineBlocks:
    """A reader for one set-up, of a matrix with `size` rows at each point of `layout`."""

    def __init__(self, mat: PETSc.Mat, layout: Layout, size: int, device: torch.device) -> None:
        self._device = device
        self._mat, self._layout, self._size = mat, layout, size
        self._stencil = stencil_of(mat)
        if not self._stencil:
            require_blocks_within(mat, size)

    def along(self, axis: int) -> list[Tensor]:
        """Return the lower, diagonal and upper coefficients; they may share the matrix's memory."""
        return [values.to(self._device) for values in self._where_stored(axis)]

    def _where_stored(self, axis: int) -> list[Tensor]:
        layout, stencil = self._layout, self._stencil
        if stencil is None:
            blocks = self._gather(np.arange(layout.points), self._targets(axis, None))
            return [values.view(*layout.shape, *values.shape[1:]) for values in blocks]
        offsets = (np.eye(len(layout.sizes), dtype=int)[axis] * shift for shift in (-1, 0, 1))
        return [stencil.coupling(stencil.offsets_like(tuple(offset))) for offset in offsets]

    def strongest_axis(self) -> int:
        """Return the axis whose links have the largest mean magnitude in a sample. Collective."""
        layout = self._layout
        totals = np.zeros((2, len(layout.sizes)))
        points = spread(_SAMPLES, layout.points)
        for axis in range(len(layout.sizes) if len(points) else 0):
            targets = self._targets(axis, points)
            lower, _, upper = self._sample(axis, points, targets)
            for values, linked in ((lower, targets[0] >= 0), (upper, targets[2] >= 0)):
                magnitudes = np.nan_to_num(np.abs(values.cpu().numpy()[linked]), posinf=0)
                totals[:, axis] += magnitudes.sum(), linked.sum()
        weight = layout.points / max(len(points), 1)
        magnitude, links = self._mat.comm.tompi4py().allreduce(totals * weight)
        strengths = magnitude / np.maximum(links, 1)
        return int(np.argmax(strengths >= _TIE * strengths.max()))

    def _sample(self, axis: int, points: np.ndarray, targets: np.ndarray) -> list[Tensor]:
        if self._stencil is None:
            return self._gather(points, targets)
        shape = self._layout.shape
        places = tuple(map(torch.from_numpy, np.unravel_index(points, shape)))
        sampled = (over_grid(values, shape)[places] for values in self._where_stored(axis))
        return [promoted(values, 1, FULL_KIND, self._size) for values in sampled]

    def _targets(self, axis: int, points: np.ndarray | None) -> np.ndarray:
        """Return (3, points): the block columns before, at and after each point; -1 for none."""
        layout = self._layout
        coordinates = layout.coordinates(points)
        here = coordinates[axis]
        targets = np.empty((3, *np.broadcast_shapes(*(c.shape for c in coordinates))), np.int64)
        for target, shift in zip(targets, (-1, 0, 1), strict=True):
            coordinates[axis] = at = here + shift
            target[...] = layout.numbers(coordinates)
            if not is_ring(layout, axis):
                np.copyto(target, -1, where=(at < 0) | (at >= layout.sizes[axis]))
        return targets.reshape(3, -1)

    def _gather(self, points: np.ndarray, targets: np.ndarray) -> list[Tensor]:
        owned = owned_columns(self._mat, self._device)
        others = other_columns(self._mat, self._device)
        first = self._mat.getOwnershipRange()[0]
        parts = [RowPart(owned.starts, owned.columns, owned.values, None, first)]
        if others:
            rows, column_map = others
            parts.append(RowPart(rows.starts, rows.columns, rows.values, column_map, 0))
        return line_blocks(parts, torch.from_numpy(points), torch.from_numpy(targets), self._size)
