"""Every Triton kernel, through scripts/gpu-check: interpreted, compiled, and on a GPU if any.

Triton fixes at import whether it interprets, so each way has processes of its own.
"""

import json
import re
import sys

import pytest
import torch
from support.gpu import runner
from support.launch import ROOT, launch

SOURCES = (ROOT / "src/petsctorch/kernels").rglob("*.py")
KERNELS = {name for path in SOURCES for name in re.findall(r"@Kernel\ndef (\w+)", path.read_text())}
KERNELS.add("over_box")  # The compiler writes this one.
ARCHITECTURES = ["sm_80", "sm_90"]


def gpu_check(*options, **settings):
    return launch(sys.executable, ROOT / "scripts/gpu-check", *options, check=False, **settings)


def results_of(*options, **settings):
    finished = gpu_check(*options, timeout=580, **settings)
    assert finished.stdout, finished.stderr
    report = json.loads(finished.stdout)
    assert report["passed"] == (finished.returncode == 0)
    return {(check["mode"], check["name"]): check for check in report["checks"]}


def each_job(*modes):
    jobs = [job for mode in modes for job in runner.jobs(mode)]
    return pytest.mark.parametrize("job", jobs, ids=lambda job: f"{job.mode}-{job.name}")


@pytest.fixture(scope="module")
def results():
    return results_of("--interpret") | results_of("--compile", *ARCHITECTURES)


@pytest.mark.triton
@pytest.mark.timeout(1200)
@each_job("interpret", *ARCHITECTURES)
def test_without_a_gpu(job, results):
    result = results[job.mode, job.name]
    assert result["outcome"] == "passed", result["reason"]


@pytest.mark.triton
@pytest.mark.parametrize("mode", ["interpret", *ARCHITECTURES])
def test_no_kernel_is_left_out(mode, results):
    reached = [check["kernels"] for check in results.values() if check["mode"] == mode]
    assert set().union(*reached) == KERNELS


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.timeout(600)
def test_on_a_gpu():
    finished = gpu_check("--only", "float", timeout=590)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.triton
def test_the_script_needs_only_torch_triton_and_numpy(tmp_path):
    hidden = "lazy_loader llvmlite scipy petsc4py mpi4py pytest rich psutil h5py"
    hide = f"import sys\nsys.modules.update(dict.fromkeys({hidden.split()}))\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    output = tmp_path / "my report.json"
    options = "--interpret", "--only", "_factors-float64-3", "--processes", 1, "--output", output
    assert gpu_check(*options, env={"PYTHONPATH": tmp_path}).returncode == 0
    outcomes = {c["name"]: c["outcome"] for c in json.loads(output.read_text())["checks"]}
    assert outcomes == {
        "block_factors-float64-3": "passed",
        "incomplete_factors-float64-3": "skipped",
    }
    # On a GPU the PETSc part follows, in a process of its own.
    program = (
        "import runpy, sys, time; report = {'checks': [], 'benchmarks': []}; "
        "runpy.run_path(sys.argv[1])['add_petsc'](report, time.monotonic() + 60); "
        "print(*(check['outcome'] for check in report['checks']))"
    )
    script = ROOT / "scripts/gpu-check"
    finished = launch(sys.executable, "-c", program, script, env={"PYTHONPATH": tmp_path})
    assert finished.stdout.split() == ["skipped"], finished.stderr


@pytest.mark.triton
def test_the_script_says_why_it_cannot_run(tmp_path):
    for options, words in [([], "cannot use a GPU"), (["--output", tmp_path / "no/x"], "no/x")]:
        finished = gpu_check(*options, env={"CUDA_VISIBLE_DEVICES": ""})
        assert (finished.returncode, finished.stdout) == (2, "")
        assert words in finished.stderr
