"""A script runs as under `python`, and its failure on one rank ends the job."""

import sys

import pytest
from support.launch import launch, python

RUNNER = """
import sys
from petsctorch.runtime.script import run_script
sys.exit(run_script(sys.argv[1], sys.argv[2:]))
"""


def test_a_script_sees_what_python_would_show_it(tmp_path):
    (tmp_path / "beside.py").write_text("")
    script = tmp_path / "my script.py"
    script.write_text(
        "import pickle, sys, beside\n"
        "def named(): pass\n"
        "print(__name__, __file__, sys.argv, sys.path[0])\n"
        "print(pickle.loads(pickle.dumps(named)) is named)\n"
        "print('mpi4py.MPI' in sys.modules, 'petsc4py.PETSc' in sys.modules)\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    arguments = (script, "-h", "a b")
    assert python(RUNNER, *arguments).stdout == launch(sys.executable, *arguments).stdout


@pytest.mark.parametrize(
    "source", ["raise KeyError('lost')", "def (", "exit(3)", "exit('why')", "exit()"]
)
def test_a_script_ends_as_under_python(tmp_path, source):
    script = tmp_path / "script.py"
    script.write_text(source)
    ours, plain = python(RUNNER, script, check=False), launch(sys.executable, script, check=False)
    assert (ours.returncode, ours.stderr) == (plain.returncode, plain.stderr)


@pytest.mark.parametrize(("failure", "code"), [("raise KeyError('lost')", 1), ("exit(3)", 3)])
def test_a_failure_on_one_rank_ends_the_job(tmp_path, failure, code):
    script = tmp_path / "script.py"
    script.write_text(
        f"from petsc4py import PETSc\nif PETSc.COMM_WORLD.rank: {failure}\n"
        "PETSc.COMM_WORLD.barrier()"
    )
    assert python(RUNNER, script, ranks=2, timeout=60, check=False).returncode == code


@pytest.mark.parametrize("command", ["claw", "memory"])
def test_a_script_that_one_node_lacks_ends_the_job(tmp_path, command):
    (tmp_path / "0.py").write_text("from petsc4py import PETSc\nPETSc.COMM_WORLD.barrier()")
    start = (
        "import sys\nfrom petsctorch.cli.main import main\n"
        "from petsctorch.runtime.launcher import launcher_rank\n"
        "sys.argv.append(f'{launcher_rank()}.py')\nsys.exit(main())"
    )
    finished = python(start, command, ranks=2, timeout=60, check=False, cwd=tmp_path)
    # Under `memory` no rank can be sure that MPI will start, so the code is the launcher's.
    assert finished.returncode == 1 or (command == "memory" and finished.returncode)
    assert "cannot read the script 1.py" in finished.stderr
