import json
import signal
import subprocess
import sys

import pytest
import xarray
from support.build import IS_COMPLEX, needs_real_petsc
from support.launch import kill_tree, petsctorch

PNG = b"\x89PNG"
# PETSc's C tutorial at tolerance 1e-9, for 64 cells at t = 200.
TUTORIAL = {("u", "mean"): 0.9795620675, ("v", "mean"): 0.0056928325, ("v", "max"): 0.3794561704}


@needs_real_petsc
def test_gray_scott_matches_the_tutorial_across_a_restart_on_other_ranks(tmp_path):
    half = ("--cells", 64, "--end-time", 100, "--output", "half.h5", "--plot", "half.png")
    first = petsctorch("run", "gray-scott", *half, ranks=3, cwd=tmp_path)
    assert first.stdout.count("reached t = 100") == 1
    assert "Krylov iterations" in first.stdout
    assert "peak RSS" in first.stdout
    assert "t = 100 of 100" in first.stderr
    assert (tmp_path / "half.png").read_bytes().startswith(PNG)

    rest = ("--restart", "half.h5", "--end-time", 200, "--json", "-ts_monitor", "-ts_view")
    second = petsctorch("run", "gray-scott", *rest, ranks=2, cwd=tmp_path)
    result = json.loads(second.stdout)
    for (field, figure), expected in TUTORIAL.items():
        assert result["fields"][field][figure] == pytest.approx(expected, rel=1e-3)
    assert [rank["rank"] for rank in result["ranks"]] == [0, 1]
    assert "time 100." in second.stderr
    assert "petsctorch.BlockJacobi" in second.stderr


@needs_real_petsc
def test_thin_layer_runs_on_lines(tmp_path):
    options = ("--cells", 8, "--end-time", 0.5, "--json", "--plot", "smog.png", "-ts_view")
    finished = petsctorch("run", "thin-layer", *options, ranks=2, cwd=tmp_path)
    fields = json.loads(finished.stdout)["fields"]
    assert "petsctorch.Line" in finished.stderr
    assert all(summary["min"] > 0 for summary in fields.values())
    assert fields["VOC"]["max"] > 0.2 > fields["VOC"]["min"]  # Emitted in town, oxidised all over.
    assert (tmp_path / "smog.png").read_bytes().startswith(PNG)


@needs_real_petsc
def test_a_series_goes_on_after_a_restart_from_itself(tmp_path):
    run, here = ("run", "cahn-hilliard", "--output", "run.nc"), {"cwd": tmp_path, "forked": True}
    petsctorch(*run, "--cells", 24, "--end-time", 1e-4, "--frames", 1, **here)
    petsctorch(*run, "--restart", "run.nc", "--end-time", 4e-4, "--frames", 2, **here)
    c = xarray.load_dataset(tmp_path / "run.nc").c
    assert c.time.values.tolist() == [0, 1e-4, 2e-4, 4e-4]
    assert (c.std(("x", "y")).diff("time") < 0).all()  # At first the noise only fades.


@needs_real_petsc
def test_the_cavity_is_steady(tmp_path):
    finished = petsctorch("run", "cavity", "--cells", 17, "--output", "a.h5", ranks=2, cwd=tmp_path)
    assert "reached its steady state" in finished.stdout
    assert -25 < xarray.load_dataset(tmp_path / "a.h5").u.min() < -15


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@needs_real_petsc
def test_a_signal_writes_a_checkpoint_first(tmp_path, number):
    options = ["--cells", "32", "--end-time", "1e9", "--output", "last.h5", "--json", "-ts_monitor"]
    command = [sys.executable, "-m", "petsctorch", "run", "gray-scott", *options]
    if number == signal.SIGUSR1:
        command = ["mpiexec", "-n", "2", *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        try:
            next(line for line in process.stderr if line.startswith("3 TS"))
            process.send_signal(number)
            out, _ = process.communicate(timeout=60)
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
    assert process.returncode == 128 + number
    stopped = json.loads(out)
    again = ("--restart", "last.h5", "--end-time", repr(stopped["time"]), "--json")
    restored = json.loads(petsctorch("run", "gray-scott", *again, cwd=tmp_path, forked=True).stdout)
    for name, summary in stopped["fields"].items():  # The order of a sum depends on the ranks.
        assert restored["fields"][name] == summary | {"mean": pytest.approx(summary["mean"], 1e-14)}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["grey-scott"], "invalid choice: 'grey-scott'"),
        (["gray-scott", "--output", "missing/out.h5"], "missing"),
        (["gray-scott", "--cells", "8", "-pc_type", "nonsense"], "requested PC type nonsense"),
    ],
)
@needs_real_petsc
def test_bad_arguments_end_all_ranks_with_one_message(tmp_path, arguments, words):
    finished = petsctorch("run", *arguments, ranks=2, cwd=tmp_path, check=False)
    assert finished.returncode != 0
    assert len([line for line in finished.stderr.splitlines() if words in line]) == 1
    assert "Traceback" not in finished.stderr


@pytest.mark.skipif(not IS_COMPLEX, reason="needs a complex PETSc")
def test_a_complex_petsc_is_refused_in_one_line():
    finished = petsctorch("run", "gray-scott", ranks=2, check=False)
    assert finished.returncode
    assert finished.stderr.count("needs a PETSc of real doubles") == 1
    assert "Traceback" not in finished.stderr
