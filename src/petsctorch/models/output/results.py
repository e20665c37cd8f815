"""The methods with which a model saves, restores and shows its state."""

import os
from typing import TYPE_CHECKING

from petsctorch.grid.field import Field
from petsctorch.grid.grid import Grid
from petsctorch.grid.labels import Labels, as_dataset
from petsctorch.io.picture import draw_field
from petsctorch.io.series import is_series, load_last_frame
from petsctorch.models.arguments import positive_number
from petsctorch.runtime.together import failing_together, require_same

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

StrPath = str | os.PathLike[str]


class Results:
    """The base of a model, which sets these attributes."""

    grid: Grid
    state: Field
    time: float
    step_size: float | None
    _labels: Labels

    def save(self, path: StrPath) -> None:
        """Write a checkpoint, which xarray opens, and ParaView by its `.xdmf`. Collective."""
        from petsctorch.io.checkpoint import save_checkpoint  # h5py is loaded only when needed.

        axes = self._labels.axes
        save_checkpoint(
            path,
            {"state": self.state},
            time=self.time,
            metadata={"step_size": self.step_size},
            components={"state": self._labels.names},
            origin=[axis.first for axis in axes],
            spacing=[axis.spacing for axis in axes],
            coordinates=[axis.stretched for axis in axes],
        )

    def restore(self, path: StrPath) -> None:
        """Take `state`, `time` and `step_size` from a file that `save` wrote. Collective.

        Of a solve's `output` it takes the last frame, which has no step size.
        """
        require_same(self.grid.comm, "restore", path=os.fspath(path))
        if is_series(path, self.grid.comm):
            self.time, self.step_size = load_last_frame(path, self.state, self._labels), None
            return
        from petsctorch.io.checkpoint import load_checkpoint, read_header

        header, species = read_header(path, self.grid.comm), list(self._labels.names)
        with failing_together(self.grid.comm):
            stored = header.fields.get("state")
            if stored is None or stored.components != species or header.time is None:
                found = stored.components if stored else list(header.fields)
                raise ValueError(f"{path} holds {found}, not a timed state of {species}")
            step_size = header.metadata.get("step_size")
            if step_size is not None:
                positive_number(f"the step size in {path}", step_size)
        load_checkpoint(path, {"state": self.state})
        self.time, self.step_size = header.time, step_size

    def plot(self, path: StrPath | None = None) -> "Figure | None":
        """Draw each species; in 3D, on two sections. Collective.

        Rank 0 gets Matplotlib's figure, and saves it if there is a `path`. The others get None.
        """
        require_same(self.grid.comm, "plot", path=None if path is None else os.fspath(path))
        return draw_field(self.state, self._labels, f"t = {self.time:g}", path)

    def to_xarray(self, *, whole: bool = False) -> "xarray.Dataset":
        """Return a copy of this rank's points, with the species' names, coordinates and time.

        With `whole` it is collective, and every rank gets the whole grid.
        """
        return as_dataset(self.state, self._labels, self.time, whole)
