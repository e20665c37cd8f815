import json
import os

from support.launch import ROOT, launch, python


def test_ranks_times_threads_stay_within_the_cores():
    code = """
import petsctorch, threadpoolctl, torch
petsctorch.as_tensor
pools = threadpoolctl.threadpool_info()
blas = [pool["num_threads"] for pool in pools if pool["user_api"] == "blas"]
print([max(torch.get_num_threads(), *blas)], end="")
"""
    cores = len(os.sched_getaffinity(0))
    threads = json.loads(python(code, ranks=2).stdout.replace("][", ","))
    assert sum(threads) <= max(cores, 2)


def test_an_exception_on_one_rank_ends_a_job_that_uses_a_preconditioner():
    code = """
from petsc4py import PETSc
import petsctorch
petsctorch.BlockJacobi()
vec = PETSc.Vec().createMPI(4)
assert PETSc.COMM_WORLD.rank == 0, "rank 1 gives up"
vec.dot(vec)
"""
    finished = python(code, ranks=2, check=False, timeout=60)
    assert finished.returncode != 0
    assert "rank 1 gives up" in finished.stderr


def test_the_run_script_passes_its_command_through_untouched(tmp_path):
    finished = launch(
        ROOT / "scripts/run",
        "sh",
        "-c",
        'echo "$0"; pwd; exit 3',
        "a  b",
        cwd=tmp_path,
        check=False,
    )
    assert (finished.returncode, finished.stdout) == (3, f"a  b\n{tmp_path}\n")


def test_a_result_stays_whole_when_mpiexec_reads_late():
    code = """
import json, os, signal, sys, threading
from petsctorch.cli.reserved_stdout import reserved_stdout
with reserved_stdout(True) as out:
    os.kill(os.getppid(), signal.SIGSTOP)  # As a busy machine might hold mpiexec back.
    threading.Timer(0.3, os.kill, (os.getppid(), signal.SIGCONT)).start()
    print("progress\\n" * 1500, end="", file=sys.stderr)
    print(json.dumps(list(range(10_000, 11_500)), indent=1), file=out)
"""
    assert json.loads(python(code, ranks=1).stdout) == list(range(10_000, 11_500))
