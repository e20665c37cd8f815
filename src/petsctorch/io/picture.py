"""Draw a Field. Only a thinned section travels to rank 0, however large the grid."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from petsctorch.grid.field import Field
from petsctorch.runtime.atomic import replacing, require_writable
from petsctorch.runtime.together import failing_together

_MOST_PIXELS = 1024


def require_picture_path(path: str | os.PathLike[str]) -> None:
    """Raise unless a picture can be written to `path`."""
    from matplotlib.backend_bases import FigureCanvasBase

    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} must end in a picture format, such as .png, .pdf or .svg")
    require_writable(path)


def _gathered(field: Field, chosen: Sequence[range]) -> Any:
    """Return on rank 0 the values at the chosen (x, y, z) indices, as (nz, ny, nx, dof)."""
    places, local = [], []
    for indices, (start, stop) in zip(chosen[::-1], field.grid.ranges[::-1], strict=True):
        points = np.array(indices)
        owned = (start <= points) & (points < stop)
        places.append(np.flatnonzero(owned))
        local.append(points[owned] - start)
    parts = field.grid.comm.gather((places, field.array[np.ix_(*local)]))
    if parts is None:
        return None
    whole = np.empty((*map(len, chosen[::-1]), field.dof), field.dtype)
    for places, values in parts:
        whole[np.ix_(*places)] = values
    return whole


def draw_field(
    path: str | os.PathLike[str],
    field: Field,
    names: Sequence[str],
    first_point: Sequence[float],
    spacing: Sequence[float],
    title: str,
) -> None:
    """Write a panel for each component: in 3D, the lowest layer and the middle of y. Collective."""
    sizes = field.grid.sizes
    thinned = [range(0, size, math.ceil(size / _MOST_PIXELS)) for size in sizes]
    sections = {"xy"[: len(sizes)]: thinned}
    if len(sizes) == 3:
        middle = range(sizes[1] // 2, sizes[1] // 2 + 1)
        sections = {"xy": [*thinned[:2], range(1)], "xz": [thinned[0], middle, thinned[2]]}
    values = {axes: _gathered(field, chosen) for axes, chosen in sections.items()}
    lines = {
        axis: start + step * np.array(indices)
        for axis, start, step, indices in zip("xyz", first_point, spacing, thinned, strict=False)
    }
    with failing_together(field.grid.comm):
        if field.grid.comm.rank == 0:
            require_picture_path(path)
            figure = _figure(values, lines, names, title)
            with replacing(path) as partial:
                figure.savefig(partial, format=Path(path).suffix[1:].lower(), dpi=110)


def _figure(
    values: dict[str, np.ndarray], lines: dict[str, np.ndarray], names: Sequence[str], title: str
) -> Any:
    from matplotlib.figure import Figure  # With no pyplot, no display is looked for.

    figure = Figure(figsize=(4.4 * len(names), 3.8 * len(values)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rows = figure.subplots(len(values), len(names), squeeze=False)
    for (axes, section), row in zip(values.items(), rows, strict=True):
        coordinates = [lines[axis] for axis in axes]
        section = section.reshape(*map(len, coordinates[::-1]), len(names))
        for component, (name, panel) in enumerate(zip(names, row, strict=True)):
            panel.set_title(name, parse_math=False)
            panel.set(**dict(zip(("xlabel", "ylabel"), axes, strict=False)))
            if len(axes) == 1:
                panel.plot(*coordinates, section[..., component])
            else:
                mesh = panel.pcolormesh(*coordinates, section[..., component], cmap="magma")
                mesh.set_rasterized(True)
                figure.colorbar(mesh)
    return figure
