"""Every Triton kernel, through scripts/gpu-check: interpreted, compiled, and on a GPU if any.

Triton fixes at import whether it interprets, so each way has processes of its own.
"""

import json
import re
import sys

import pytest
import torch
from support.build import IS_COMPLEX
from support.gpu import runner
from support.launch import ROOT, launch

SOURCES = (ROOT / "src/petsctorch/kernels").rglob("*.py")
KERNELS = {name for path in SOURCES for name in re.findall(r"@Kernel\ndef (\w+)", path.read_text())}
KERNELS.add("over_box")  # The compiler writes this one.
# The rest takes minutes, and runs here only with plain torch in place of the kernels.
MULTIGRID = {f"multigrid_{kind}" for kind in ("merged", "points", "lines", "system")}
QUICK = "|".join(["-float", *MULTIGRID])
MODES = ["interpret", "sm_90"]


def gpu_check(*options, **settings):
    return launch(sys.executable, ROOT / "scripts/gpu-check", *options, check=False, **settings)


def results_of(*options, **settings):
    # The suite keeps all cores busy, so more processes would only repeat the imports.
    finished = gpu_check(*options, "--processes=1", timeout=580, **settings)
    assert finished.stdout, finished.stderr
    report = json.loads(finished.stdout)
    assert report["passed"] == (finished.returncode == 0)
    return {(check["mode"], check["name"]): check for check in report["checks"]}


def each_job(*modes):
    jobs = [job[:2] for mode in modes for job in runner.kernel_jobs(mode) if "-float" in job.name]
    jobs += [(mode, name) for mode in modes for name in sorted(MULTIGRID) if not IS_COMPLEX]
    return pytest.mark.parametrize("job", jobs, ids="-".join)


@pytest.fixture(scope="module")
def results():
    return results_of("--interpret", f"--only={QUICK}") | results_of(
        "--compile", "sm_90", f"--only={QUICK}"
    )


@pytest.mark.triton
@pytest.mark.timeout(1200)
@each_job(*MODES)
def test_without_a_gpu(job, results):
    result = results[job]
    assert result["outcome"] == "passed", result["reason"]


@pytest.mark.triton
@pytest.mark.parametrize("mode", MODES)
def test_no_kernel_is_left_out(mode, results):
    reached = [check["kernels"] for check in results.values() if check["mode"] == mode]
    assert set().union(*reached) == KERNELS


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.timeout(600)
def test_on_a_gpu():
    finished = gpu_check("--only", "^(?!.*benchmark)", timeout=590)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.triton
def test_the_script_needs_only_torch_triton_and_numpy(tmp_path):
    hidden = "lazy_loader llvmlite scipy petsc4py mpi4py pytest rich psutil h5py threadpoolctl"
    hide = f"import sys\nsys.modules.update(dict.fromkeys({hidden.split()}))\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    output, recorded = tmp_path / "my report.json", tmp_path / "kernels"
    assert gpu_check("--record", recorded, "--only", "pde_trajectory").returncode == 0
    options = "--interpret", "--only", "_factors-float64-3|recorded", "--recorded", recorded
    finished = gpu_check(
        *options, "--processes=1", "--output", output, env={"PYTHONPATH": tmp_path}
    )
    assert finished.returncode == 0, finished.stderr
    outcomes = {c["name"]: c["outcome"] for c in json.loads(output.read_text())["checks"]}
    assert outcomes == {
        "block_factors-float64-3": "passed",
        "incomplete_factors-float64-3": "skipped",
        "petsc": "skipped",
    } | ({} if IS_COMPLEX else {"recorded_pde_trajectory": "passed"})


@pytest.mark.triton
def test_the_script_says_why_it_cannot_run(tmp_path):
    for options, words in [([], "cannot use a GPU"), (["--output", tmp_path / "no/x"], "no/x")]:
        finished = gpu_check(*options, env={"CUDA_VISIBLE_DEVICES": ""})
        assert (finished.returncode, finished.stdout) == (2, "")
        assert words in finished.stderr
