"""Draw a Field. Only a thinned section travels to rank 0, however large the grid."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from petsctorch.grid.field import Field
from petsctorch.grid.labels import Labels, gathered
from petsctorch.runtime.atomic import replacing, require_writable
from petsctorch.runtime.together import failing_together

if TYPE_CHECKING:
    from matplotlib.figure import Figure

StrPath = str | os.PathLike[str]

_MOST_PIXELS = 1024


def require_picture_path(path: StrPath) -> None:
    """Raise unless a picture can be written to `path`."""
    from matplotlib.backend_bases import FigureCanvasBase

    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} must end in a picture format, such as .png, .pdf or .svg")
    require_writable(path)


def draw_field(field: Field, labels: Labels, title: str, path: StrPath | None) -> "Figure | None":
    """Draw a panel for each component: in 3D, the lowest layer and the middle of y. Collective.

    Rank 0 gets the figure, which it also saves if there is a `path`.
    """
    sizes = field.grid.sizes
    thinned = [range(0, size, math.ceil(size / _MOST_PIXELS)) for size in sizes]
    sections = {"xy"[: len(sizes)]: thinned}
    if len(sizes) == 3:
        middle = range(sizes[1] // 2, sizes[1] // 2 + 1)
        sections = {"xy": [*thinned[:2], range(1)], "xz": [thinned[0], middle, thinned[2]]}
    values = {axes: gathered(field, chosen) for axes, chosen in sections.items()}
    lines = {name: axis.at(at) for name, axis, at in zip("xyz", labels.axes, thinned, strict=False)}
    figure = None
    with failing_together(field.grid.comm):
        if field.grid.comm.rank == 0:
            figure = _figure(values, lines, labels.names, title)
            if path is not None:
                require_picture_path(path)
                with replacing(path) as partial:
                    figure.savefig(partial, format=Path(path).suffix[1:].lower(), dpi=110)
    return figure


def _figure(
    values: dict[str, Any], lines: dict[str, np.ndarray], names: Sequence[str], title: str
) -> "Figure":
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
