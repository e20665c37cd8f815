import json

import pytest
from support.build import needs_real_petsc
from support.launch import petsctorch, python

from petsctorch.runtime.launcher import launcher_mismatch

BATCH_SCRIPT = {"SLURM_NTASKS": 4, "SLURM_NPROCS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4}
LAST_TASK = SRUN | {"SLURM_PROCID": 3}
INDEPENDENT = {"PETSCTORCH_INDEPENDENT_TASKS": 1}


@pytest.mark.parametrize(
    ("variables", "mpi_size", "words"),
    [
        (SRUN, 1, "4 tasks (SLURM_STEP_NUM_TASKS), but MPI sees 1"),
        (SRUN, 2, "but MPI sees 2"),
        ({"OMPI_COMM_WORLD_SIZE": 3}, 1, "3 tasks (OMPI_COMM_WORLD_SIZE)"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 1, "PMI_SIZE": 8}, 1, "8 tasks (PMI_SIZE)"),
        (SRUN | {"PETSCTORCH_INDEPENDENT_TASKS": 0}, 1, "4 tasks"),
        (SRUN, 4, None),
        ({}, 5, None),
        (BATCH_SCRIPT, 1, None),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 1}, 1, None),
        (SRUN | {"SLURM_PTY_PORT": 40000}, 1, None),
        (SRUN | {"OMPI_COMM_WORLD_SIZE": 2}, 2, None),
        (SRUN | INDEPENDENT, 1, None),
    ],
)
def test_only_tasks_that_mpi_lacks_are_a_fault(monkeypatch, variables, mpi_size, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    mismatch = launcher_mismatch(mpi_size)
    assert mismatch is None if words is None else words in mismatch[0]


def test_the_library_stops_unless_the_task_is_meant_to_be_alone(tmp_path):
    code = """
import os, pytest
from petsc4py import PETSc
import petsctorch as pt

alone = pt.Grid(4, comm=PETSc.COMM_SELF)
pt.save_checkpoint("own.h5", {"q": alone.field()})
pt.Grid.from_dmda(pt.dmda((4,), comm=PETSc.COMM_SELF))
uses = [
    lambda: pt.Grid(4),
    lambda: pt.Grid.from_dmda(PETSc.DMDA().create([4])),
    lambda: pt.dmda((4,)),
    lambda: pt.load_checkpoint("own.h5"),
]
for use in uses:
    with pytest.raises(RuntimeError, match="srun --mpi=pmix.*PETSCTORCH_INDEPENDENT_TASKS=1"):
        use()
os.environ["PETSCTORCH_INDEPENDENT_TASKS"] = "1"
for use in uses:
    use()
"""
    python(code, env=LAST_TASK, cwd=tmp_path)


@pytest.mark.parametrize(
    "command", ["run gray-scott --output out.h5", "solve a.mtx", "memory stock.py", "claw claw.py"]
)
def test_a_command_stops_before_its_work(tmp_path, command):
    (tmp_path / "stock.py").write_text("from petsc4py import PETSc\nopen('out.h5', 'w')")
    (tmp_path / "claw.py").write_text(
        "import petsctorch.claw as pyclaw\npyclaw.Domain([0], [1], [8])\nopen('out.h5', 'w')"
    )
    finished = petsctorch(*command.split(), env=SRUN, cwd=tmp_path, check=False)
    assert finished.returncode and "the launcher started 4 tasks" in finished.stderr
    assert not (tmp_path / "out.h5").exists()


@needs_real_petsc
def test_an_independent_task_prints_its_own_result():
    options = ("--cells", 4, "--end-time", 0, "--json")
    finished = petsctorch("run", "gray-scott", *options, env=LAST_TASK | INDEPENDENT, forked=True)
    assert len(json.loads(finished.stdout)["ranks"]) == 1


def test_the_doctor_tries_the_launcher():
    finished = petsctorch("doctor", env=SRUN, check=False)
    assert finished.returncode and "fault: the launcher started 4 tasks" in finished.stdout


def test_a_ranks_child_is_no_task_but_a_wrapped_program_is():
    code = """
import subprocess, sys
ask = "from petsctorch.runtime.launcher import *; raise SystemExit(bool(launcher_mismatch(1)))"
assert subprocess.run([sys.executable, "-c", ask]).returncode == 1
from mpi4py import MPI
assert subprocess.run(["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, ask]).returncode == 0
"""
    python(code, ranks=2)
