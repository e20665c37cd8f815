"""Gauges: every rank knows all of them, and the rank that owns a gauge's cell writes its file."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from clawpack.pyclaw import geometry as serial

from petsctorch.claw import adoption
from petsctorch.grid.grid import Grid
from petsctorch.runtime.atomic import replacing
from petsctorch.runtime.together import failing_together

# A frame in text gives its time to 9 digits.
_TIME_ROUNDING = 1e-8


class GaugedGrid(serial.Grid):
    """This rank's cells of a patch.

    `gauges`, `gauge_file_names` and `gauge_files` list the gauges of the whole patch, in serial
    PyClaw's order. An entry of `gauges` is an index into this rank's q, or None if another rank
    owns the cell.
    """

    # The time from which a run goes on, if an earlier one may have recorded up to it.
    _resumes_at: float | None = None

    def __init__(
        self, owned: list[serial.Dimension], whole: list[serial.Dimension], partition: Grid
    ) -> None:
        super().__init__(owned)
        self._whole = whole
        self._partition = partition

    def add_gauges(self, gauge_coords: Iterable[Sequence[float]]) -> None:
        """Add the gauges that lie in the patch or on its edge. Every rank must add the same."""
        for point in gauge_coords:
            along = [(dim, point[axis]) for axis, dim in enumerate(self._whole)]
            if all(dim.lower <= x <= dim.upper for dim, x in along):
                cell = [min(int((x - dim.lower) // dim.delta), len(dim) - 1) for dim, x in along]
                self._add_gauge(cell, f"gauge{'_'.join(map(str, point))}.txt")

    def _add_gauge(self, cell: list[int], file_name: str) -> None:
        # Placed on the whole grid, a gauge on an edge between ranks has exactly one owner.
        starts, stops = np.transpose(self._partition.ranges)
        is_own = ((starts <= cell) & (cell < stops)).all()
        self.gauges.append((cell - starts).tolist() if is_own else None)
        self.gauge_file_names.append(file_name)

    def setup_gauge_files(self, outdir: str) -> None:
        """Start the gauges' files afresh, but for what led up to a restart. Collective."""
        folder = os.path.join(outdir, self.gauge_dir_name)
        paths = [os.path.join(folder, name) for name in self.gauge_file_names]
        comm = self._partition.comm
        # No file is cut before all ranks are here: one may still be reading the last run's.
        with failing_together(comm):
            for file in self.gauge_files:
                file.close()
            os.makedirs(folder, exist_ok=True)
        with failing_together(comm):
            for cell, path in zip(self.gauges, paths, strict=True):
                if cell is not None:
                    _keep_rows_before(self._resumes_at, Path(path))
        with failing_together(comm):
            self.gauge_files: list[TextIO] = [open(path, "a") for path in paths]  # noqa: SIM115

    def __reduce__(self) -> tuple[Any, ...]:
        adoption.require_whole(self._partition)
        attributes = vars(self).copy()
        del attributes["_whole"], attributes["_partition"]
        return adoption.as_serial(self, GaugedGrid, attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GaugedGrid":
        twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin


def _keep_rows_before(time: float | None, path: Path) -> None:
    if time is None or not path.exists():
        path.write_bytes(b"")
        return

    def is_earlier(row: Any) -> bool:
        try:
            return row.endswith(b"\n") and float(row.split()[0]) < time - _TIME_ROUNDING * abs(time)
        except (ValueError, IndexError):  # A heading of the script's.
            return True

    with replacing(path) as partial, open(path, "rb") as old, open(partial, "wb") as new:
        new.writelines(itertools.takewhile(is_earlier, old))


def record_gauges(state: Any, compute: Callable[[np.ndarray, np.ndarray | None], Any]) -> None:
    """Write a line for each gauge, and keep all of them on all ranks if asked. Collective."""
    grid = state.grid
    rows = {}
    for number, cell in enumerate(grid.gauges):
        if cell is not None:
            at = (slice(None), *cell)
            aux = state._values["aux"].on_host(at) if state.num_aux else None
            values = compute(state._values["q"].on_host(at), aux)
            rows[number] = [state.t, *(values if isinstance(values, Iterable) else [values])]
    if not state.keep_gauges and len(grid.gauge_files) != len(grid.gauges):
        raise ValueError(
            "the gauges have nowhere to go: call grid.setup_gauge_files(outdir) after "
            "grid.add_gauges, or set state.keep_gauges = True"
        )
    for number, row in rows.items():
        if number < len(grid.gauge_files):
            grid.gauge_files[number].write(" ".join(map(str, row)) + "\n")
    if state.keep_gauges:
        for others in state.patch.partition.comm.allgather(rows):
            rows.update(others)
        for number, row in sorted(rows.items()):
            if number < len(state.gauge_data):
                state.gauge_data[number] = np.vstack((state.gauge_data[number], row))
            else:
                state.gauge_data.append(np.array(row, dtype=float))
