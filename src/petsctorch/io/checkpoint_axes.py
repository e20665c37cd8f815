"""Where a checkpoint's points lie. The header has even axes, and a dataset each stretched one."""

from collections.abc import Sequence

import h5py
import numpy as np
from numpy.typing import ArrayLike

from petsctorch.grid.labels import Axis
from petsctorch.io.checkpoint_header import Header
from petsctorch.io.hdf5 import holds_values


def checked_axes(
    header: Header, coordinates: Sequence[ArrayLike | None] | None
) -> tuple[Axis, ...]:
    given = [None] * len(header.sizes) if coordinates is None else list(coordinates)
    lines = [None if line is None else np.array(line, np.float64) for line in given]
    if len(lines) != len(header.sizes) or not all(
        line is None or (line.shape == (size,) and np.isfinite(line).all())
        for line, size in zip(lines, header.sizes, strict=True)
    ):
        raise ValueError(
            f"coordinates must give each axis None or its finite points, {header.sizes} of them"
        )
    return tuple(map(Axis, header.sizes, header.origin, header.spacing, lines))


def write_stretched(file: h5py.File, axes: Sequence[Axis]) -> None:
    for name, axis in zip("xyz", axes, strict=False):
        if axis.stretched is not None:
            file.create_dataset(f"stretched/{name}", data=axis.stretched, fletcher32=True)


def read_axes(file: h5py.File, header: Header) -> tuple[Axis, ...]:
    lines = []
    for name, size in zip("xyz", header.sizes, strict=False):
        # Not `file.get`, which takes a damaged dataset for a missing one.
        stored = file[path] if (path := f"stretched/{name}") in file else None
        if not (stored is None or (holds_values(stored, (size,)) and stored.dtype.kind == "f")):
            raise ValueError(f"{file.filename} is damaged: {stored.name} does not match its header")
        lines.append(None if stored is None else stored[...].astype(np.float64))
    return tuple(map(Axis, header.sizes, header.origin, header.spacing, lines))
