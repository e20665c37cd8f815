import h5py
from support.launch import python

KILLED_WHILE_WRITING = """
import os, signal, sys
import petsctorch as pt

field = pt.Grid((40, 40), proc_sizes=(2, 1)).field()
field.array = 1
pt.save_checkpoint(sys.argv[1], {"q": field})
field.array = 2

def kill_at_tenth_row(frame, event, function, rows=[]):
    if event == "c_call" and function is os.pwrite:
        rows.append(1)
        if len(rows) == 10:
            os.kill(os.getpid(), signal.SIGKILL)

if field.grid.comm.rank == 1:
    sys.setprofile(kill_at_tenth_row)
pt.save_checkpoint(sys.argv[1], {"q": field})
"""


def test_a_kill_during_a_write_leaves_the_last_checkpoint(tmp_path):
    assert python(KILLED_WHILE_WRITING, tmp_path / "state.h5", ranks=2, check=False).returncode
    assert list(tmp_path.glob(".state.h5.*.partial"))
    with h5py.File(tmp_path / "state.h5") as file:
        assert (file["fields/q/0"][...] == 1).all()
