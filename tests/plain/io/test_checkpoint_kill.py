import os

import h5py
from support.launch import python

from petsctorch.runtime.atomic import replacing

KILLED_WHILE_WRITING = """
import os, signal, sys
import petsctorch as pt

field = pt.Grid((800, 800), proc_sizes=(2, 1)).field()
field.array = 1
pt.save_checkpoint(sys.argv[1], {"q": field})
field.array = 2

def kill_at_second_block(frame, event, _, blocks=[]):
    if event == "call" and frame.f_code.co_qualname == "_File.write":
        blocks.append(1)
        if len(blocks) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

if field.grid.comm.rank == 1:
    sys.setprofile(kill_at_second_block)
pt.save_checkpoint(sys.argv[1], {"q": field})
"""


def test_a_kill_during_a_write_leaves_the_last_checkpoint(tmp_path):
    assert python(KILLED_WHILE_WRITING, tmp_path / "state.h5", ranks=2, check=False).returncode
    (abandoned,) = tmp_path.glob(".state.h5.*.partial")
    with h5py.File(tmp_path / "state.h5") as file:
        assert (file["fields/q/0"][...] == 1).all()

    host, _, tail = abandoned.name.split("-")
    writing = [f"{host}-{os.getpid()}-{tail}", f".other.h5.00000000-1-{tail}", ".users.partial"]
    stale = [tmp_path / f".old.h5.00000000-1-{tail}", tmp_path / writing[-1]]
    for path in *stale, *(tmp_path / name for name in writing):
        path.touch()
    for path in stale:
        os.utime(path, (0, 0))
    with replacing(tmp_path / "next.h5") as partial:
        partial.touch()
    assert {path.name for path in tmp_path.glob(".*")} == set(writing)
