"""Whole programs: unedited scripts under `petsctorch claw`, and PyClaw's own examples."""

import sys

import pytest
from support.launch import ROOT, launch, petsctorch, python

ADVECTION = """
from clawpack import riemann
solver = pyclaw.ClawSolver1D(riemann.advection_1D)
solver.all_bcs = pyclaw.BC.periodic
claw = pyclaw.Controller()
claw.solver, claw.solution = solver, pyclaw.Solution(1, pyclaw.Domain([0.0], [1.0], [20]))
claw.solution.q[0], claw.problem_data["u"] = claw.grid.x.centers, 1.0
claw.num_output_times = 1
"""

EVERY_IMPORT = """
import sys, importlib
import petsc4py
petsc4py.init(sys.argv)
import clawpack.pyclaw
import clawpack.pyclaw as first
import clawpack.petclaw as second
from clawpack import petclaw as third, pyclaw as fourth
from clawpack.pyclaw.geometry import Domain
from clawpack.petclaw.state import State
from clawpack.pyclaw.classic.solver import ClawSolver, ClawSolver2D
from clawpack.petclaw.solution import *
from petsc4py import PETSc
import petsctorch.claw as ours

fifth = importlib.import_module("clawpack.pyclaw")
for pyclaw in (clawpack.pyclaw, first, second, third, fourth, fifth):
    assert pyclaw.State is pyclaw.state.State is State is ours.State
    assert pyclaw.Solution is Solution is ours.Solution and pyclaw.plot is ours.plot
assert (Domain, ClawSolver2D) == (ours.Domain, ours.ClawSolver2D)
assert ClawSolver is ours.classic.ClawSolver
assert (first.Controller().output_format, second.Controller().output_format) == ("ascii", "petsc")
assert sys.argv[1:] == ["--json", "-mine", "5"] and PETSc.Options().getInt("mine") == 5
"""


def test_every_import_of_pyclaw_or_petclaw_is_parallel_and_none_loads_torch(tmp_path):
    closing = "claw.run()\nassert claw.grid.num_cells == [10] and 'torch' not in sys.modules"
    (tmp_path / "script.py").write_text(EVERY_IMPORT + ADVECTION + closing)
    done = petsctorch("claw", "script.py", "--json", "-mine", "5", ranks=2, cwd=tmp_path)
    assert done.stdout.count("Solution 1 computed") == 1


@pytest.mark.parametrize("package", ["pyclaw", "petclaw"])
def test_visclaw_plots_the_frames(tmp_path, package):
    closing = """
def setplot(plotdata):
    assert pyclaw.Solution(0).q.shape == (1, 20)  # On rank 0 alone.
    item = plotdata.new_plotfigure("q", 0).new_plotaxes().new_plotitem(plot_type="1d")
    item.plot_var = lambda data: print("plotted", data.q.shape) or data.q[0]
    plotdata.html_movie, plotdata.latex = False, False
    return plotdata
claw.run()
pyclaw.plot.html_plot(setplot=setplot)
"""
    (tmp_path / "script.py").write_text(
        f"from clawpack import {package} as pyclaw{ADVECTION}{closing}"
    )
    done = petsctorch("claw", "script.py", ranks=2, cwd=tmp_path, env={"MPLBACKEND": "agg"})
    assert done.stdout.count("plotted (1, 20)") == 2
    assert list(tmp_path.glob("_plots/*frame0001fig0.png"))


@pytest.mark.parametrize(
    ("runner", "package"),
    [((), "petsctorch.claw"), (("-m", "petsctorch", "claw"), "clawpack.petclaw")],
)
def test_an_error_in_one_ranks_boundary_condition_ends_the_job(tmp_path, runner, package):
    closing = """
def outflow(state, dim, t, qbc, auxbc, ghost):
    if t > 0.2:
        raise KeyError("only on the last rank")
solver.bc_upper[0], solver.user_bc_upper = pyclaw.BC.custom, outflow
claw.run()
"""
    (tmp_path / "script.py").write_text(f"import {package} as pyclaw{ADVECTION}{closing}")
    command = (sys.executable, *runner, "script.py")
    done = launch(*command, ranks=3, cwd=tmp_path, timeout=60, check=False)
    assert done.returncode
    assert "KeyError: 'only on the last rank'" in done.stderr


def test_a_missing_script_is_one_line(tmp_path):
    done = petsctorch("claw", "absent.py", cwd=tmp_path, check=False)
    said = "petsctorch claw: error: cannot read the script absent.py: No such file or directory\n"
    assert (done.returncode, done.stderr) == (1, said)


def test_q_as_a_tensor_shares_its_memory(tmp_path):
    closing = """
claw.run()
claw.solution.state.q_tensor.fill_(7)
assert (claw.q == 7).all()
"""
    python(f"import petsctorch.claw as pyclaw{ADVECTION}{closing}", cwd=tmp_path)


def test_shipped_examples_equal_serial_pyclaw():
    examples = ["nonunif", "stegoton", "dt_initial=1e-5 tfluct", "annulus", "psystem", "Sedov"]
    script = ROOT / "scripts" / "compare-claw-examples"
    options = ["--work", 30_000, "--ranks", 2, 3, "--kernels", "fortran"]
    done = launch(sys.executable, script, *examples, *options)
    assert done.stdout.endswith("13 equal, 0 different, 0 broken in serial PyClaw\n")


def test_shipped_examples_run_unedited_on_the_torch_kernels_or_give_way():
    script = ROOT / "scripts" / "compare-claw-examples"
    options = ["--work", 30_000, "--ranks", 2, "--modes", "local", "--kernels", "torch"]
    done = launch(sys.executable, script, "nonunif", "annulus", *options)
    assert "\n2 ran on the torch kernels" in done.stdout
    assert done.stdout.endswith("3 equal, 0 different, 0 broken in serial PyClaw\n")


def test_a_serial_script_may_bring_its_own_torch_solver_or_write_to_the_fortrans_block(tmp_path):
    closing = """
solver.setup(claw.solution)
riemann.advection_1D.cparam.u = 0.0
solver.dt_max = 0.1
claw.run()
assert (claw.q == claw.grid.x.centers).all() and solver.kernel_language == "Fortran"
solver.rp, solver.num_waves = pyclaw.hll_solver(lambda q: q, lambda q: 1.0), None
solver.setup(claw.solution)
solver.evolve_to_time(claw.solution, 1.5)
print(claw.q.shape, (claw.q[0, :-1] - claw.q[0, 1:]).argmax())  # The jump has gone half way round.
solver.rp, solver.num_waves = riemann.cubic_1D, 1
for _ in range(2):
    solver.setup(claw.solution)
"""
    (tmp_path / "script.py").write_text(f"from clawpack import pyclaw{ADVECTION}{closing}")
    done = petsctorch("claw", "--kernels", "torch", "script.py", ranks=2, cwd=tmp_path)
    assert done.stdout.endswith("(1, 20) 9\n")
    assert done.stderr.count("using the Fortran kernels") == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--device", "gpu"], "must be cpu, cuda or cuda:N, not 'gpu'"),
        (["--kernels=fortran", "--device", "cuda"], "--device cuda needs --kernels torch"),
    ],
)
def test_a_device_that_cannot_be_meant_is_refused(tmp_path, words, said):
    done = petsctorch("claw", *words, "script.py", cwd=tmp_path, check=False)
    assert done.returncode and said in done.stderr and "Traceback" not in done.stderr


def test_the_example_saves_frames_and_a_picture(tmp_path):
    launch(sys.executable, ROOT / "examples" / "claw_shock_bubble.py", 12, ranks=2, cwd=tmp_path)
    assert (tmp_path / "shock_bubble.png").exists()
    assert (tmp_path / "_output" / "claw0004.hdf").exists()


def test_memory_stays_below_serial_pyclaws():
    code = """
from petsctorch.bench._launch import in_new_process
from petsctorch.bench._claw_problem import OURS, SERIAL
for package, ranks in ((OURS, 2), (SERIAL, 0)):
    print(in_new_process("petsctorch.bench.claw_memory", "peak_in_units_of_q", ranks=ranks,
                         package=package, case="classic", cells=64, frames=0))
"""
    ours, serial = map(float, python(code).stdout.split())
    assert ours < serial
