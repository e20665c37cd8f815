"""A serial script under `petsctorch claw` prints, writes and ends as it does in one process."""

import shutil
import sys

import numpy as np
import pytest
from support.f2py import build_modules
from support.launch import ROOT, launch, petsctorch

SHARE_EVERY_GRID = {"PETSC_OPTIONS": "-claw_cells_per_rank 1"}

RIEMANN = """
{before}
subroutine rp1(maxm, meqn, mwaves, maux, mbc, mx, ql, qr, auxl, auxr, wave, s, amdq, apdq)
    {use}
    implicit double precision (a-h, o-z)
    dimension ql(1, 1-mbc:maxm+mbc), qr(1, 1-mbc:maxm+mbc), wave(1, 1-mbc:maxm+mbc)
    dimension s(1, 1-mbc:maxm+mbc), amdq(1, 1-mbc:maxm+mbc), apdq(1, 1-mbc:maxm+mbc)
    common /cparam/ u
    {declare}
    do i = 2 - mbc, mx + mbc
        wave(1, i) = ql(1, i) - qr(1, i-1)
        s(1, i) = {speed}
        amdq(1, i) = 0
        apdq(1, i) = s(1, i) * wave(1, i)
    end do
end
"""
MEDIUM = "module medium\n double precision, allocatable :: speeds(:)\nend module"
SETPROB = """module secret
    double precision, private :: kept = 1
contains
    double precision function factor(new)
        double precision new
        if (new > 0) kept = new
        factor = kept
    end function
end module
subroutine setprob(new)
    use secret
    double precision new
    new = factor(new)
end"""
SOLVERS = {
    "plain": {"before": MEDIUM, "use": "use medium", "speed": "u * speeds(1) * speeds(2)"},
    "hidden": {"before": SETPROB, "use": "use secret", "speed": "factor(0d0)"},
    "by_index": {"speed": "u + merge(1, 0, i > 30)"},
    "counting": {"declare": "common /tally/ calls\n calls = calls + mx", "speed": "u"},
}


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "pyclaw.log"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_a_script_that_does_everything_prints_and_writes_what_it_does_in_serial(tmp_path):
    blank = dict.fromkeys(["before", "use", "declare"], "")
    build_modules(tmp_path, **{name: RIEMANN.format(**blank | s) for name, s in SOLVERS.items()})
    for name in ("serial_claw_script.py", "claw.py"):
        shutil.copy(ROOT / "tests" / "support" / name, tmp_path)

    def outcome(ranks):
        (folder := tmp_path / f"on {ranks}").mkdir()
        runner, env = (("-m", "petsctorch", "claw"), SHARE_EVERY_GRID) if ranks else ((), {})
        command = (sys.executable, *runner, "../serial_claw_script.py", "--local", "-x")
        done = launch(*command, ranks=ranks, cwd=folder, env=env, check=False)
        assert done.returncode == 7, done.stderr
        log = [line[24:] for line in (folder / "pyclaw.log").read_text().splitlines()]
        assert sum("computed for time" in line for line in log) > 100
        return done.stdout, files_in(folder), done.stderr

    printed, files, _ = outcome(0)
    assert printed.endswith("ranks: 1\nFalse\n") and "_output/_p/claw_p.q0002" in files
    for ranks in (2, 3):
        found, found_files, said = outcome(ranks)
        assert found == printed
        assert found_files == files
        for words in (
            "rank 0 alone runs before_step and step_source and the custom boundaries;",
            "the Riemann solver, since it is in Python",
            "since lim_type 1 with char_decomp 1",
            "since hidden.setprob could set",
            "since by_index gives other values",
            "since counting writes to its own variables",
            "mpi4py is imported after the first Domain",
        ):
            assert said.count(words) == 1, said
        assert said.count("the Riemann solver, since") == 5, said


ADVECTION = """
from clawpack import riemann
solver = pyclaw.ClawSolver1D(riemann.advection_1D)
solver.all_bcs = pyclaw.BC.periodic
claw = pyclaw.Controller()
claw.solver, claw.solution = solver, pyclaw.Solution(1, pyclaw.Domain([0.0], [1.0], [20]))
x = claw.grid.x.centers
claw.solution.q[0], claw.problem_data["u"] = x, 1.0
claw.num_output_times, claw.verbosity = 2, 0
"""
SERIAL = "import sys\nfrom clawpack import pyclaw\n"
SHOW_CELLS = "claw.run()\nsys.stdout.write(f'{len(x)} cells\\n')"
WHOLE, LOCAL = "20 cells\n", "10 cells\n" * 2
ALONE_WITH_OPTIONS = """
import petsc4py
petsc4py.init(["script.py", "plain", "-title", "two words", "-shift", "-3"])
from mpi4py import MPI
from petsc4py import PETSc
assert MPI.COMM_WORLD.size == 1
assert PETSc.Options().getString("title") == "two words" and PETSc.Options().getInt("shift") == -3
"""


def run_claw(folder, script, *flags, ranks=2, **options):
    (folder / "script.py").write_text(script)
    return petsctorch("claw", *flags, "script.py", ranks=ranks, cwd=folder, timeout=60, **options)


@pytest.mark.parametrize(
    ("opening", "flags", "cells", "words"),
    [
        ("try:\n import mpi4py.MPI\nexcept ImportError:\n pass", [], WHOLE, "fewer than 4096"),
        (ALONE_WITH_OPTIONS, ["--whole"], WHOLE, ""),
        ("", ["--local"], LOCAL, ""),
        ("if sys.argv:\n import clawpack.petclaw as pyclaw", [], LOCAL, ""),
        (
            "if sys.argv:\n import mine\nassert mine.ranks == 2",
            [],
            LOCAL,
            "the script imports mpi4py",
        ),
    ],
)
def test_imports_and_flags_choose_the_mode(tmp_path, opening, flags, cells, words):
    (tmp_path / "mine.py").write_text("from mpi4py import MPI\nranks = MPI.COMM_WORLD.allreduce(1)")
    done = run_claw(tmp_path, SERIAL + opening + ADVECTION + SHOW_CELLS, *flags)
    assert done.stdout == cells
    assert not words or done.stderr.count(words) == 1


def test_a_grid_too_large_for_rank_0_leaves_each_rank_its_own_cells(tmp_path):
    script = "sys.stdout.write(f'{pyclaw.Domain([0] * 2, [1] * 2, [40_000] * 2).grid.num_cells}')"
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))\n"
    done = run_claw(tmp_path, SERIAL + limit + script)
    assert done.stdout == "[40000, 20000]" * 2
    assert done.stderr.count("so each rank runs the script and sees only its own cells") == 1


def test_workers_sleep_and_outlast_ctrl_c_and_a_traceback_comes_once(tmp_path):
    closing = """
import os, psutil, signal, time
claw.run()
(worker,) = (p for p in psutil.Process().parent().children() if p.pid != os.getpid())
before = sum(worker.cpu_times()[:2])
time.sleep(1)
print(sum(worker.cpu_times()[:2]) - before < 0.2)
worker.send_signal(signal.SIGINT)
claw.tfinal = 2.0
claw.run()
signal.raise_signal(signal.SIGINT)
"""
    done = run_claw(tmp_path, SERIAL + ADVECTION + closing, env=SHARE_EVERY_GRID, check=False)
    assert (done.returncode, done.stdout) == (130, "True\n")
    assert done.stderr.count("Traceback") == 1 and "MPI_ABORT" not in done.stderr


def test_a_serial_script_keeps_the_additions_and_a_restart_spares_its_past(tmp_path):
    closing = """
import numpy as np
claw.output_format = ["petsc", "ascii"]
claw.compute_p = lambda state: setattr(state, "p", np.array([x, -x]))
claw.run()
assert pyclaw.Solution(1, path="_output/_p", file_prefix="claw_p").q.shape == (2, 20)
claw.solution, claw.tfinal = pyclaw.Solution(2, file_format='petsc'), 2.0
claw.run()
assert pyclaw.Solution(4).t == 2.0 and pyclaw.Solution(0).t == 0
solver.implicit_source = pyclaw.ImplicitSource(lambda q: -q)
solver.evolve_to_time(claw.solution)
claw.q[0, 13] = np.nan
solver.implicit_source = None
solver.evolve_to_time(claw.solution)
"""
    done = run_claw(tmp_path, SERIAL + ADVECTION + closing, env=SHARE_EVERY_GRID, check=False)
    assert "the restart goes on from frame 2" in done.stderr
    assert "rank 0 alone runs implicit_source" in done.stderr
    assert "FloatingPointError: q[0] is nan in cell" in done.stderr


def test_a_petclaw_script_reads_whole_frames_with_serial_pyclaw_and_may_fork(tmp_path):
    closing = """
import multiprocessing, subprocess, sys
from clawpack.pyclaw import Solution
claw.run()
if claw.is_proc_0():
    assert Solution(1).q.shape == (1, 20)
    alone = "from mpi4py import MPI; assert MPI.COMM_WORLD.size == 1"
    subprocess.run([sys.executable, "-c", alone], check=True)
assert pyclaw.Solution(1).q.shape == (1, 10)
claw.solution = Solution(1)
claw.run()
assert claw.q.shape == (1, 10)

def own_run(cells):
    solution = pyclaw.Solution(1, pyclaw.Domain([0.0], [1.0], [cells]))
    solution.q[0], solution.problem_data["u"] = 1.0, 1.0
    solver.setup(solution)
    solver.evolve_to_time(solution, 0.1)
    return solution.q.sum()

def shared_run(_):
    try:
        solver.evolve_to_time(claw.solution)
    except RuntimeError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(2) as pool:
    assert "cannot use a Domain that the ranks share" in pool.map(shared_run, [0])[0]
    assert pool.map(own_run, [7, 8]) == [7, 8]
solver.evolve_to_time(claw.solution)
"""
    run_claw(tmp_path, "from clawpack import petclaw as pyclaw" + ADVECTION + closing)


def test_a_pool_may_be_the_first_to_import_pyclaw_and_a_dimension_may_change(tmp_path):
    script = """
import multiprocessing

def run(cells):
    from clawpack import pyclaw, riemann
    solver = pyclaw.ClawSolver2D(riemann.advection_2D)
    solver.all_bcs, solver.source_split = pyclaw.BC.periodic, 2
    solver.dt, solver.dt_variable = 0.01, False
    domain = pyclaw.Domain([0.0, 0.0], [1.0, 1.0], [4, 5])
    domain.patch.y.num_cells = cells
    solution = pyclaw.Solution(pyclaw.State(domain, 1), domain)
    first = solution.q
    first[...], solution.state.problem_data = 1.0, {"u": 1.0, "v": 1.0}
    solver.step_source = lambda solver, state, dt: state.q.__iadd__(1)
    solver.evolve_to_time(solution)
    solution.write(cells)
    return int(first.sum()), int(pyclaw.Solution(cells, path=".").q.sum())

with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(run, [6, 7]), run(10))
"""
    # In serial PyClaw the first array sees half a step of the source, and the frame both halves.
    assert (
        run_claw(tmp_path, script, env=SHARE_EVERY_GRID).stdout == "(48, 72) (56, 84) (80, 120)\n"
    )
    refused = run_claw(tmp_path, script, "--local", check=False)
    assert refused.returncode and "import PyClaw before the fork" in refused.stderr


def test_check_names_what_differs_from_one_rank(tmp_path):
    right = run_claw(tmp_path, SERIAL + ADVECTION + SHOW_CELLS, "--local", "--check", ranks=3)
    assert right.stderr == "petsctorch claw: --check: the set-up and 3 step(s) equal one rank's\n"
    assert np.loadtxt(tmp_path / "_output" / "fort.q0002", skiprows=5).size == 20

    wrong = "claw.q[0] = x - x.min()\nclaw.problem_data['cells'] = len(x)\nclaw.run()"
    done = run_claw(
        tmp_path, "import petsctorch.claw as pyclaw" + ADVECTION + wrong, "--check", check=False
    )
    assert done.returncode
    assert done.stderr.count("--check: at set-up") == 1
    assert "problem_data['cells'] is 10 on rank 0, not 20" in done.stderr
    assert "q[0] differs in 10 cell(s): cell (10,) has 0.0, not 0.5" in done.stderr


def test_a_script_that_fails_its_check_on_one_rank_ends_the_job(tmp_path):
    """The other rank is in MPI_Init by then, where MPICH's launcher would leave it."""
    failed = run_claw(tmp_path, "1 / 0", "--check", check=False)
    assert failed.returncode == 1
    assert "on one rank the script fails" in failed.stderr and "ZeroDivisionError" in failed.stderr
