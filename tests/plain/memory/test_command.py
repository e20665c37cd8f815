"""`petsctorch memory` on real scripts whose sizes are known."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.build import INDEX_BYTES, SCALAR_BYTES, needs_real_petsc
from support.launch import ROOT, kill_tree, launch, petsctorch, python
from support.memory_reports import MIB, report_of

PLAIN_PETSC = """
import sys
import petsc4py
petsc4py.init(sys.argv)
import numpy as np
from memory_profiler import profile
from petsc4py import PETSc
import petsctorch as pt

rank = PETSc.COMM_WORLD.rank
# One write, so that the ranks' lines cannot mix.
print(f"ran {sys.argv[1:]} {PETSc.Options().getAll()}\\n", end="", flush=True)

@profile
def work():
    own = np.ones((rank + 1) * 2**20)  # 8 MiB more on each rank
    for _ in range(3):
        kept.append(np.ones(2**20))
    return own

def named():
    np.ones(10 * 2**20).sum()

@profile
def on_one_rank():
    return [PETSc.Vec().createSeq(1, comm=PETSc.COMM_SELF) for _ in range(250)]

small = on_one_rank() if rank else []
PETSc.DMDA().create((9, 9)).destroy()
with pt.memory_phase("grids"):
    dmdas = [PETSc.DMDA().create((64, 64, 64), stencil_width=1, stencil_type="star") for _ in "abc"]
    field = pt.Grid((128, 128, 128)).field()
    field.array[...] = 1
with pt.memory_phase("solve"):
    A = dmdas[0].createMat()
    A.shift(1.0)
    x, b = A.createVecs()
    b.set(1.0)
    ksp = PETSc.KSP().create()
    ksp.setOperators(A)
    ksp.setFromOptions()
    ksp.solve(b, x)
PETSc.Vec().createMPI((2**20, None))
kept, untouched, view = [], np.empty(2**25), b.array
own = work()
with pt.memory_phase("spike"):
    named()
assert "torch" not in sys.modules
"""


def mib(census, owner):
    return census["owners"][owner]["bytes"] / MIB


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    arguments = ("--json", "two words", "-ksp_type", "cg")
    flags = ("--function", "named", "--function", "absent")
    return (*report_of(folder, PLAIN_PETSC, *arguments, flags=flags, ranks=2), folder)


def test_the_script_runs_once_with_its_own_arguments_and_leaves_no_records(plain):
    run, report, folder = plain
    echoes = [line for line in run.stdout.splitlines() if "ran ['" in line]
    assert len(echoes) == 2 and "['--json', 'two words', '-ksp_type', 'cg']" in echoes[0]
    assert "'ksp_type': 'cg'" in echoes[0] and "malloc" not in run.stdout + run.stderr
    assert run.stdout.count("Worst rank: 1") == 1 and report["imbalance"] > 1
    assert sorted(path.name for path in folder.iterdir()) == ["report.json", "sim.py"]


def test_owners_match_the_known_sizes(plain):
    rows = 64**3 / 2
    for rank in plain[1]["ranks"]:
        last = rank["last"]
        assert mib(last, "dmdas") == pytest.approx(3 * 6 * INDEX_BYTES * rows / MIB, rel=0.1)
        assert mib(last, "fields") == pytest.approx(SCALAR_BYTES, rel=0.02)
        assert mib(last, "garbage") == pytest.approx(SCALAR_BYTES, rel=0.02)
        # A view of a Vec and pages never touched add nothing; the first page may be a huge one.
        assert mib(last, "numpy") == pytest.approx(24 + 8 * (rank["rank"] + 1), abs=2.1)
        objects = {one["variable"]: one for one in last["objects"]}
        small = objects["small"] if rank["rank"] else {"count": 0, "bytes": 0}
        assert small["count"] == 250 * rank["rank"]
        vecs = (2 + 3) * SCALAR_BYTES * rows + small["bytes"]
        assert mib(last, "vecs") == pytest.approx(vecs / MIB, rel=0.05)
        for owner in "mats", "factors":
            # Beyond its 7 entries, a row has a few counts, pointers and work values.
            beyond = mib(last, owner) * MIB / rows - 7 * (SCALAR_BYTES + INDEX_BYTES)
            assert 0 < beyond < 8.5 * INDEX_BYTES + SCALAR_BYTES
        assert sum(entry["bytes"] for entry in last["owners"].values()) == last["rss"]
        assert last["explained"] > 0.9 and last["owners"]["vecs"]["basis"] == "measured"
        assert objects["ksp"]["description"] == "KSP cg with PC bjacobi"
        assert objects["dmdas"]["count"] == 3 and "(dropped)" in objects


def test_dmdas_are_counted_with_what_the_pool_would_save(plain):
    rank = plain[1]["ranks"][0]
    dmdas = rank["last"]["dmdas"]
    assert (rank["dmdas_made"], dmdas["alive"], dmdas["distinct"]) == (4, 3, 1)
    assert dmdas["pool_saving"] / MIB == pytest.approx(mib(rank["last"], "dmdas") * 2 / 3, rel=0.05)


def test_a_spike_counts_in_the_peak_and_in_its_phase(plain):
    for rank in plain[1]["ranks"]:
        assert (rank["peak_rss"] - rank["rss"]) / MIB == pytest.approx(80, abs=6)
        assert [phase["name"] for phase in rank["phases"]] == ["grids", "solve", "spike"]
        assert rank["phases"][-1]["peak_rss"] == pytest.approx(rank["peak_rss"], rel=0.01)
        assert max(rss for _, rss in rank["timeline"]) == pytest.approx(rank["peak_rss"], rel=0.02)


def test_a_node_counts_shared_libraries_once(plain):
    ranks, (node,) = plain[1]["ranks"], plain[1]["nodes"]
    assert sum(rank["uss"] for rank in ranks) < node["pss"] < node["rss"] - 10 * MIB
    assert node["pss"] < node["peak"] < sum(rank["peak_rss"] for rank in ranks)
    assert ranks[0]["gpu_allocated"] is None and ranks[0]["basis"]["gpu_allocated"] == "missing"


def test_line_profiles_are_merged_over_ranks(plain):
    work, named, on_one_rank = plain[1]["functions"]
    own, _, loop = (line for line in work["lines"][2:5])
    assert "own = np.ones" in own["source"] and own["change"]["max_rank"] == 1
    assert own["change"]["max"] / MIB == pytest.approx(16, abs=3)
    assert loop["runs"] == 3 and loop["change"]["max"] / MIB == pytest.approx(24, abs=3)
    assert named["lines"][1]["rss"]["max"] == pytest.approx(plain[1]["peak_rss"], rel=0.01)
    (note,) = plain[1]["notes"]
    assert note.startswith("no function named absent") and on_one_rank["lines"][2]["ranks"] == 1


FAILING = """
import os, signal, sys, time
import numpy as np
from petsc4py import PETSc
import petsctorch as pt

with pt.memory_phase("outer"), pt.memory_phase("assembly"):
    if PETSc.COMM_WORLD.rank == 1:
        large = np.ones(12 * 2**20); time.sleep(0.3); exec(sys.argv[1])
    PETSc.COMM_WORLD.barrier()
"""


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL", "the records stay in"),
        ("sys.exit(5)", "failed", ""),
    ],
)
def test_one_rank_ending_ends_the_job_with_a_report(tmp_path, ending, status, said):
    run, report = report_of(tmp_path, FAILING, ending, ranks=2, check=False)
    other, ended = report["ranks"]
    assert run.returncode and said in run.stderr
    assert len(list(tmp_path.glob("*petsctorch-memory-*"))) == status.startswith("killed")
    assert (ended["status"], other["status"]) == (status, "unfinished")
    assert ended["last_phase"] == "outer / assembly" and ended["last_line"]["line"] == 9
    assert (ended["rss"] - other["rss"]) / MIB == pytest.approx(96, abs=8)
    # Importing a PETSc with CUDA takes more.
    assert next(each["line"] for each in ended["growth"] if each["line"] != 4) == 9
    assert run.stdout.count("last phase: outer / assembly; last seen at sim.py:9") == 1


IMPATIENT = """
import os, sys
os.environ.pop("OMPI_MCA_mpi_yield_when_idle", None)  # The command must set it.
os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"  # Only a rank that yields is seen to wait.
from petsctorch.cli.main import main
from petsctorch.memory import deadlock
deadlock.PATIENCE_SECONDS = 0.5
sys.exit(main())
"""

LEAVING_EARLY = """import sys, time
from mpi4py import MPI
if MPI.COMM_WORLD.rank: sys.exit()
start = time.monotonic()
while time.monotonic() < start + 1: pass
time.sleep(1)
print("worked alone", flush=True)
MPI.COMM_WORLD.barrier()
"""


@pytest.mark.alone
@pytest.mark.skipif(sys.platform != "linux", reason="looks through /proc")
def test_a_rank_may_leave_early_until_the_others_wait_for_it(tmp_path):
    (tmp_path / "sim.py").write_text(LEAVING_EARLY)
    run = python(IMPATIENT, "memory", "sim.py", ranks=2, cwd=tmp_path, check=False, timeout=60)
    assert run.returncode and "worked alone" in run.stdout
    assert "Rank 1 had ended; last seen at sim.py:3" in run.stdout
    assert "ended on rank 1 while others wait for it" in run.stderr


WORKING_ON = """import itertools, os, sys, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Sharing a core, they yield the most.
from mpi4py import MPI
from petsc4py import PETSc
pair = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank == 2)
if pair.size == 1: sys.exit()
ksp = PETSc.KSP().create(pair)
ksp.setOperators(PETSc.Mat().createConstantDiagonal(2, 1.0, comm=pair))
ksp.setType("richardson")
ksp.getPC().setType("none")
ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
PETSc.Options()["ksp_convergence_test"] = "skip"
ksp.setFromOptions()
x, b = ksp.getOperators()[0].createVecs()

def for_long(work):
    "Double one call until it outlasts the patience."
    for size in (1000 << n for n in range(40)):
        start = time.monotonic()
        work(size)
        if pair.allreduce(time.monotonic() - start, MPI.MIN) > 0.9: return

for_long(lambda size: (ksp.setTolerances(max_it=size), ksp.solve(b, x)))  # All but messages.
for_long(lambda size: any(pair.Barrier() for _ in range(size)))
for_long(lambda size: sum(itertools.repeat(0, size)))  # Python takes no step.
print("worked on", flush=True)
PETSc.COMM_WORLD.barrier()
"""


@pytest.mark.alone
@pytest.mark.skipif(sys.platform != "linux", reason="looks through /proc")
def test_ranks_that_work_on_together_are_ended_only_when_they_wait_in_petsc(tmp_path):
    (tmp_path / "sim.py").write_text(WORKING_ON)
    run = python(IMPATIENT, "memory", "sim.py", ranks=3, cwd=tmp_path, check=False, timeout=120)
    assert run.returncode and run.stdout.count("worked on") == 2
    assert "ended on rank 2 while others wait for it" in run.stderr


@pytest.mark.alone
@pytest.mark.skipif(sys.platform != "linux", reason="looks through /proc")
def test_a_rank_that_leaves_before_mpi_starts_ends_the_job(tmp_path):
    (tmp_path / "sim.py").write_text(
        "from petsctorch.runtime.launcher import launcher_rank\n"
        "if launcher_rank(): import mpi4py.MPI"
    )
    run = python(IMPATIENT, "memory", "sim.py", ranks=2, cwd=tmp_path, check=False, timeout=60)
    assert run.returncode and "ended on rank 0 while others wait" in run.stderr


def test_on_an_untested_petsc_the_report_estimates(tmp_path):
    source = """
from petsctorch.runtime import tested_petsc
tested_petsc.NEWEST = (3, 0)
import petsc4py
petsc4py.init(["sim", "-malloc_debug"])
from petsc4py import PETSc
dmda, vec = PETSc.DMDA().create((9, 9)), PETSc.Vec().createSeq(2**20)
vec.set(1)
"""
    (rank,) = report_of(tmp_path, source)[1]["ranks"]
    assert rank["last"]["owners"]["vecs"] == {"bytes": SCALAR_BYTES * MIB, "basis": "estimated"}
    assert rank["dmdas_made"] is None and rank["last"]["dmdas"]["alive"] == 1


def test_a_script_within_a_script_is_reported_where_it_failed(tmp_path):
    (tmp_path / "inner.py").write_text(
        "import array; from mpi4py import MPI\n"
        "numbers = array.array('d', [1]) * 2**20\n"
        "assert MPI.COMM_WORLD.rank == 0\n"
        "MPI.COMM_WORLD.barrier()"
    )
    outer = "from petsctorch.runtime.script import run_script; run_script('inner.py')"
    run, report = report_of(tmp_path, outer, ranks=2, check=False)
    failed = report["ranks"][1]
    assert run.returncode and "AssertionError" in run.stderr and failed["status"] == "failed"
    assert failed["last_line"]["line"] == 3
    assert failed["last"]["objects"][0] == {
        "variable": "numbers",
        "description": "array",
        "count": 1,
        "bytes": 8 * MIB,
    }


def test_a_script_missing_on_one_rank_is_named(tmp_path):
    code = "import sys; from petsctorch.cli import main, memory; memory._SECONDS_FOR_FIRST_RANK = 0"
    code += "; sys.exit(main.main())"
    run = python(code, "memory", "absent.py", env={"PMI_RANK": 1}, cwd=tmp_path, check=False)
    assert run.returncode == 1 and "cannot read the script absent.py" in run.stderr


def test_the_report_can_be_built_after_everything_was_killed(tmp_path):
    (tmp_path / "sim.py").write_text(
        "import time, petsctorch as pt\n"
        "with pt.memory_phase('filling'):\n"
        "    data = b'x' * 2**26; time.sleep(0.5); print(flush=True); time.sleep(60); print(1)\n"
    )
    command = [sys.executable, "-m", "petsctorch", "memory", "--records", "kept", "sim.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as monitor:
        try:
            monitor.stdout.readline()
            monitor.send_signal(signal.SIGKILL)
            assert monitor.stdout.read() == b"", "the script outlived its monitor"
        finally:
            kill_tree(monitor.pid)
    with open(tmp_path / "kept" / "rank-0.jsonl", "a") as journal:
        journal.write('{"kind": "sample", "seco')
    run = petsctorch("memory", "--json", "--from", "kept", cwd=tmp_path)
    (rank,) = json.loads(run.stdout)["ranks"]
    assert rank["last_phase"] == "filling" and rank["rss"] > 2**26
    assert rank["fullest"]["objects"][0]["variable"] == "data"


def test_saved_reports_are_compared_and_held_to_a_limit(tmp_path):
    (tmp_path / "sim.py").write_text(
        "import os, sys\nprint('chatter'); os.chdir('/'); b'x' * (int(sys.argv[1]) << 20)"
    )
    small = petsctorch("memory", "--limit", "60MiB", "--json", "sim.py", 1, cwd=tmp_path)
    assert json.loads(small.stdout)["version"] == 2 and "chatter" in small.stderr
    (tmp_path / "small.json").write_text(small.stdout)
    script = (sys.executable, ROOT / "scripts" / "memory_report.py")
    flags = ("--limit", "60M", "--json", "large.json")
    large = launch(*script, *flags, "sim.py", 81, cwd=tmp_path, check=False)
    assert large.returncode == 3 and "over the limit of 60.0 MiB" in large.stderr

    run = petsctorch("memory", "--compare", "small.json", "large.json", "--json", cwd=tmp_path)
    change = {row["figure"]: row["change"] for row in json.loads(run.stdout)["figures"]}
    assert change["peak RSS"] / MIB == pytest.approx(80, abs=4)


def test_the_script_keeps_its_malloc_options_and_its_lifetimes_and_may_finalise(tmp_path):
    source = """
import petsc4py, time, weakref, numpy as np, petsctorch as pt
petsc4py.init(["sim", "-malloc_debug", "-malloc_dump", "1"])
from petsc4py import PETSc
assert PETSc.Options()["malloc_dump"] == "1"
draw = np.random.default_rng().random
def main():
    with pt.memory_phase("ends with a census"):
        local = np.ones(2**23)
    reference = weakref.ref(local)
    del local
    assert reference() is None
    spike = draw(2**24)  # Its first census comes before it is stored.
    time.sleep(0.3)
main()
PETSc._finalize()
"""
    _, report = report_of(tmp_path, source)
    assert report["ranks"][0]["status"] == "finished" and not report["notes"]
    assert mib(report["ranks"][0]["fullest"], "numpy") == pytest.approx(128, rel=0.02)


EVERY_MOMENT = """
import sys
from petsc4py import PETSc
from petsctorch.memory import recorder

recorder._GROWTH_FOR_CENSUS, recorder._SHARE_OF_TIME_FOR_CENSUSES = 0, 1e9

class Shell:
    def create(self, mat): pass
    def destroy(self, mat): pass

def function(snes, x, f):
    x.copy(f)

def jacobian(snes, x, J, P):
    P.shift(1.0)

sys.setprofile(lambda frame, event, _: event == "call" and recorder.active.census_if_fuller(frame))
da = PETSc.DMDA().create((9, 9), dof=2, stencil_width=1)
da.setUniformCoordinates()
unfinished = [kind().create() for kind in (PETSc.Vec, PETSc.Mat, PETSc.DM, PETSc.KSP)]
PETSc.Mat().createPython((4, 4), Shell()).destroy()
snes = PETSc.SNES().create()
snes.setDM(da)
snes.setFunction(function)
snes.setJacobian(jacobian)
snes.getKSP().getPC().setType("fieldsplit")
x = da.createGlobalVec()
x.set(1.0)
snes.solve(None, x)
snes.destroy()
sys.setprofile(None)
"""


def test_a_census_is_safe_within_any_callback(tmp_path):
    _, report = report_of(tmp_path, EVERY_MOMENT, ranks=2)
    assert not report["notes"] and report["ranks"][0]["dmdas_made"] >= 2


@needs_real_petsc
def test_owners_explain_a_simulation_with_torch(tmp_path):
    command = ("petsctorch", "run", "gray-scott", "--cells", 256, "--end-time", 10)
    petsctorch("memory", "--json", "report.json", *command, cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    fullest = report["ranks"][0]["fullest"]
    assert fullest["explained"] > 0.9 and mib(fullest, "imports") > 150 and not report["notes"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("absent.py",), "cannot read the script absent.py"),
        (("--html", "sim.py", "other.py"), "cannot be sim.py"),
        (("--json", "no/report.json", "sim.py"), "there is no folder"),
        (("--limit", "512", "sim.py"), "not a size with a unit"),
        (("--from", "sim.py"), "sim.py is truncated, or is not JSON"),
        (("--ranks", 4, "sim.py"), "--ranks goes with --estimate"),
        (("--estimate", "64x64", "--ranks", 100_001), "up to 100,000 ranks"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(tmp_path, arguments, cause):
    for name in "sim.py", "other.py":
        (tmp_path / name).write_text("print('ran')")
    run = petsctorch("memory", *arguments, cwd=tmp_path, check=False)
    assert run.returncode and cause in run.stderr and not run.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="binds a process to a core")
def test_a_bound_rank_sees_the_cores_of_the_job_past_its_monitor(tmp_path):
    (tmp_path / "sim.py").write_text(
        "import os; from petsctorch.runtime.threads import cores_of_job\n"
        "for process in 0, os.getppid():\n"
        "    os.sched_setaffinity(process, [min(os.sched_getaffinity(process))])\n"
        "print('cores', cores_of_job())"
    )
    run = petsctorch("memory", "sim.py", ranks=1, cwd=tmp_path)
    assert f"cores {len(os.sched_getaffinity(0))}\n" in run.stdout
