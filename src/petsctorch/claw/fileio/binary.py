"""The values of Fortran Clawpack's binary frames, whose headers are those of the text format."""

import math
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from petsctorch.claw.fileio.frame import reading
from petsctorch.claw.fileio.team import Header, Team
from petsctorch.claw.slabs import Box

SCALARS = {"binary": np.dtype(float), "binary64": np.dtype(float), "binary32": np.dtype("f4")}


def read(
    team: Team,
    headers: list[Header],
    files: list[tuple[str, Path, int]],
    file_format: str,
    ghost: int,
) -> None:
    """Make the states, and fill them from `files`: (q or aux, path, values per cell)."""
    scalar = SCALARS[file_format]
    # Patches are stored with their ghosts, in Fortran's order.
    ghosted = [tuple(n + 2 * ghost for n in header.cells) for header in headers]
    for _, path, values in files:
        needed = values * scalar.itemsize * sum(map(math.prod, ghosted))
        with reading(path):
            if (size := path.stat().st_size) != needed:
                raise ValueError(f"it has {size:,} bytes, and {file_format} needs {needed:,}")
    with reading(files[0][1]):
        states = [team.add_state(header) for header in headers]
    for name, path, values in files:
        start = 0
        with reading(path), open(path, "rb") as file:
            for state, cells in zip(states, ghosted, strict=True):
                shape = (values, *cells)
                team.fill(state, name, partial(_read_box, file, start, scalar, shape, ghost))
                start += math.prod(shape) * scalar.itemsize


def _read_box(
    file: BinaryIO, start: int, scalar: np.dtype, shape: tuple[int, ...], ghost: int, box: Box
) -> np.ndarray:
    """Return a box of the patch of this stored shape that begins at byte `start`."""
    steps = [math.prod(shape[:axis]) for axis in range(len(shape))]
    first = sum((low + ghost) * step for (low, _), step in zip(box, steps[1:], strict=True))
    extents = (shape[0], *(high - low for low, high in box))
    # A box is one stretch of the file, apart from the ghosts between its rows.
    length = 1 + sum((n - 1) * step for n, step in zip(extents, steps, strict=True))
    file.seek(start + first * scalar.itemsize)
    stretch = file.read(length * scalar.itemsize)
    strides = [step * scalar.itemsize for step in steps]
    return np.ndarray(extents, scalar, stretch, strides=strides).astype(float)
