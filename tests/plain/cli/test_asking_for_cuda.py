"""Without a GPU, each way of asking for one ends in a line that names what is missing."""

import json
import sys

import pytest
from support.launch import ROOT, launch, petsctorch

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("command", "asker", "ranks"),
    [
        (["run", "gray-scott"], "--device cuda", 2),
        (["solve", "unread.mtx"], "-mat_type aijcusparse", 0),
    ],
)
def test_a_command_says_so_once(command, asker, ranks):
    done = petsctorch(*command, *asker.split(), ranks=ranks, env=NO_GPU, check=False)
    assert done.returncode == 1
    assert done.stderr.count(f"error: {asker} needs CUDA, but ") == 1
    assert "NVIDIA driver" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_pyclaw_script_is_not_started(tmp_path):
    (script := tmp_path / "script.py").write_text("print('started')")
    done = petsctorch("claw", "--device", "cuda", script, ranks=2, env=NO_GPU, check=False)
    assert done.returncode == 1 and "started" not in done.stdout and "Traceback" not in done.stderr
    assert done.stderr.count("error: --device cuda needs CUDA, but ") == 1


def test_the_petsc_part_of_gpu_check_skips_with_the_reason():
    code = (
        "import json; from support.gpu import runner; "
        "print(json.dumps([runner.run(job) for job in runner.petsc_jobs('cuda')]))"
    )
    checks = json.loads(launch(sys.executable, "-c", code, env=NO_GPU, cwd=ROOT / "tests").stdout)
    assert {(c["outcome"], "NVIDIA driver" in c["reason"]) for c in checks} == {("skipped", True)}


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [([], "--with-mpi=0", "--with-mpi=0 cannot work"), (["--packages", "."], "", "has no petsc")],
)
def test_a_build_that_cannot_work_is_refused_at_once(arguments, options, cause, tmp_path):
    script, env = ROOT / "scripts/build-petsc", {"PETSC_CONFIGURE_OPTIONS": options}
    done = launch(script, *arguments, "venv", env=env, cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert cause in done.stderr
    assert not any(tmp_path.iterdir())
