"""One rank raises, exits or is killed in a program that has no torch. The job must end."""

import sys

import h5py
import pytest
from support.launch import launch, python

LEFT = "rank 1 has left the program"
UNDER_CLAW = ("-m", "petsctorch", "claw")

GRID = """
import os, signal, sys
import petsctorch as pt
from mpi4py import MPI
field = pt.Grid(12, comm={comm}).field(ghost=1)
field.array = 1
pt.save_checkpoint("state.h5", {{"q": field}})
field.array = 2
if MPI.COMM_WORLD.rank == 1:
    {fault}
{then}
pt.save_checkpoint("state.h5", {{"q": field}})
"""

CLAW = """
import sys
from clawpack import riemann
import petsctorch.claw as pyclaw
from mpi4py import MPI

def callback(*arguments):
    if MPI.COMM_WORLD.rank == 1 and (not arguments or claw.solution.t > 0.55):
        {fault}

if {place!r} == "start":
    callback()
solver = pyclaw.ClawSolver1D(riemann.advection_1D)
solver.all_bcs = pyclaw.BC.extrap
if {place!r} == "user_bc_upper":
    solver.bc_upper[0] = pyclaw.BC.custom
if {place!r} != "start":
    setattr(solver, {place!r}, callback)
claw = pyclaw.Controller()
claw.solver, claw.solution = solver, pyclaw.Solution(1, pyclaw.Domain([0.0], [1.0], [20]))
claw.solution.q[0], claw.problem_data["u"] = 1.0, 1.0
claw.num_output_times = 2
claw.run()
"""


@pytest.mark.parametrize(
    ("fault", "then", "comm", "words"),
    [
        ("raise KeyError('lost')", "field.exchange()", "MPI.COMM_WORLD.Dup()", "KeyError: 'lost'"),
        ("sys.exit(0)", "field.exchange()", None, LEFT),
        ("sys.exit(3)", "", None, LEFT),
        ("os.kill(os.getpid(), signal.SIGKILL)", "field.exchange()", None, "signal 9"),
    ],
)
def test_a_job_on_grids_ends_and_keeps_its_checkpoint(tmp_path, fault, then, comm, words):
    code = GRID.format(fault=fault, then=then, comm=comm)
    done = python(code, ranks=3, cwd=tmp_path, timeout=60, check=False)
    assert done.returncode
    assert words in done.stdout + done.stderr
    with h5py.File(tmp_path / "state.h5") as file:
        assert (file["fields/q/0"][...] == 1).all()


def test_an_exception_ends_a_job_that_uses_only_the_pool():
    code = "import petsctorch as pt\nda = pt.dmda(sizes=(9,))\n1 / da.comm.rank\nda.comm.barrier()"
    done = python(code, ranks=2, timeout=60, check=False)
    assert done.returncode
    assert "ZeroDivisionError" in done.stderr


def test_a_rank_that_nobody_waits_for_may_leave_early():
    code = """
import sys, time
import petsctorch as pt
field = pt.Grid(12).field(ghost=1)
field.exchange()
if field.grid.comm.rank:
    sys.exit()
time.sleep(2.5)
print("plotted")
"""
    assert python(code, ranks=2, timeout=60).stdout == "plotted\n"


@pytest.mark.parametrize(
    ("runner", "place", "fault", "words"),
    [
        ((), "step_source", "raise KeyError('lost')", "KeyError: 'lost'"),
        (UNDER_CLAW, "before_step", "raise KeyError('lost')", "KeyError: 'lost'"),
        ((), "user_bc_upper", "sys.exit(3)", LEFT),
        (UNDER_CLAW, "before_step", "sys.exit(0)", LEFT),
        (UNDER_CLAW, "start", "sys.exit(0)", LEFT),
    ],
)
def test_a_pyclaw_job_ends_and_keeps_its_frames(tmp_path, runner, place, fault, words):
    (tmp_path / "script.py").write_text(CLAW.format(place=place, fault=fault))
    command = (sys.executable, *runner, "script.py")
    done = launch(*command, ranks=2, cwd=tmp_path, timeout=60, check=False)
    assert done.returncode
    assert words in done.stderr
    frames = sorted(tmp_path.glob("_output/fort.q*"))
    assert len(frames) == (0 if place == "start" else 2)
    assert all(frame.read_text().count("1.00000000e+00") == 20 for frame in frames)
