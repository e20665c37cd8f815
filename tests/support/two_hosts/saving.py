"""Save checkpoints whose values follow from their time, up to LAST_TIME, from the last on."""

import os
import sys

import numpy as np

import petsctorch as pt


def values(time, grid):
    rows, columns = np.ix_(*(np.arange(*ends) for ends in grid.ranges[::-1]))
    return time + 1e-3 * rows + 1e-7 * columns


grid = pt.Grid((1500, 1400))
fields, first = {"u": grid.field()}, 1
if os.path.exists("saved.h5"):
    time = pt.load_checkpoint("saved.h5", fields).time
    assert (fields["u"].array[..., 0] == values(time, grid)).all()
    first = round(time) + 1
for time in range(first, int(sys.argv[1]) + 1):
    fields["u"].array[..., 0] = values(time, grid)
    pt.save_checkpoint("saved.h5", fields, time=time)
