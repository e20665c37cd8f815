"""Gauges: every rank knows all of them, and the rank that owns a gauge's cell writes its file."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

import numpy as np
from clawpack.pyclaw import geometry as serial

from petsctorch.grid.grid import Grid
from petsctorch.runtime.together import failing_together


class GaugedGrid(serial.Grid):
    """This rank's cells of a patch.

    `gauges` and `gauge_file_names` list the gauges of the whole patch, in serial PyClaw's order.
    An entry of `gauges` is an index into this rank's q, or None if another rank owns the cell.
    """

    def __init__(
        self, owned: list[serial.Dimension], whole: list[serial.Dimension], partition: Grid
    ) -> None:
        super().__init__(owned)
        self._whole = whole
        self._partition = partition

    def add_gauges(self, gauge_coords: Iterable[Sequence[float]]) -> None:
        """Add the gauges that lie in the patch. Every rank must add the same ones."""
        # Placed on the whole grid, a gauge on an edge between ranks has exactly one owner.
        whole = serial.Grid(self._whole)
        whole.add_gauges(gauge_coords)
        self.gauge_file_names.extend(whole.gauge_file_names)
        for cell in whole.gauges:
            inside = np.minimum(cell, np.subtract(whole.num_cells, 1))
            starts, stops = np.transpose(self._partition.ranges)
            is_own = ((starts <= inside) & (inside < stops)).all()
            self.gauges.append((inside - starts).tolist() if is_own else None)

    def setup_gauge_files(self, outdir: str) -> None:
        """Start the files of this rank's gauges afresh. Collective."""
        folder = os.path.join(outdir, self.gauge_dir_name)
        for file in self.gauge_files:
            file.close()
        self.gauge_files: list[TextIO] = []
        with failing_together(self._partition.comm):
            os.makedirs(folder, exist_ok=True)
            for cell, name in zip(self.gauges, self.gauge_file_names, strict=True):
                if cell is not None:
                    self.gauge_files.append(open(os.path.join(folder, name), "w"))  # noqa: SIM115


def record_gauges(state: Any, compute: Callable[[np.ndarray, np.ndarray | None], Any]) -> None:
    """Write a line for each gauge, and keep all of them on all ranks if asked. Collective."""
    grid = state.grid
    rows = {}
    for number, cell in enumerate(grid.gauges):
        if cell is not None:
            at = (slice(None), *cell)
            values = compute(state.q[at], state.aux[at] if state.num_aux else None)
            rows[number] = [state.t, *(values if isinstance(values, Iterable) else [values])]
    if not state.keep_gauges and len(grid.gauge_files) != len(rows):
        raise ValueError(
            "the gauges have nowhere to go: call grid.setup_gauge_files(outdir) after "
            "grid.add_gauges, or set state.keep_gauges = True"
        )
    for file, row in zip(grid.gauge_files, rows.values(), strict=False):
        file.write(" ".join(map(str, row)) + "\n")
    if state.keep_gauges:
        for others in state.patch.partition.comm.allgather(rows):
            rows.update(others)
        for number, row in sorted(rows.items()):
            if number < len(state.gauge_data):
                state.gauge_data[number] = np.vstack((state.gauge_data[number], row))
            else:
                state.gauge_data.append(np.array(row, dtype=float))
