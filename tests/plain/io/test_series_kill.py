import xarray
from support.launch import python

# A kill leaves a file as it is between two calls, so a copy after each call shows every outcome.
COPIED_AFTER_EVERY_CALL = """
import sys
from pathlib import Path
import petsctorch as pt
from petsctorch.grid.labels import Axis, Labels
from petsctorch.io import shared_file
from petsctorch.io.series import Series

shared_file._BLOCK_BYTES = 128
field, path, seen = pt.Grid((6, 5)).field(2, dtype="f8"), Path("run.nc"), [b""]
labels = Labels(("u", "v"), (Axis(6), Axis(5)))

def copy(*_):
    if path.exists() and (content := path.read_bytes()) != seen[-1]:
        seen.append(content)
        Path(f"left-{len(seen):03}.nc").write_bytes(content)

for start, times in ((0, (1, 2, 3)), (1.5, (4,)), (0, (5,))):
    series = Series(path, labels, field, start)
    for time in times:
        field.array = time
        sys.setprofile(copy)
        series.write(field, time)
        sys.setprofile(None)

import netCDF4  # It starts HDF5 after MPI, and must not crash at exit.
still_open = netCDF4.Dataset(path)
"""


def test_a_kill_at_any_moment_leaves_whole_frames(tmp_path):
    python(COPIED_AFTER_EVERY_CALL, cwd=tmp_path)
    history, copies = [], sorted(tmp_path.glob("left-*.nc"))
    for path in copies:
        found = xarray.load_dataset(path)
        assert (found.to_array() == found.time).all()
        if history[-1:] != [times := found.time.values.tolist()]:
            history.append(times)
    assert history == [[], [1], [1, 2], [1, 2, 3], [1], [1, 4], [], [5]]
    assert len(copies) > 3 * len(history)
