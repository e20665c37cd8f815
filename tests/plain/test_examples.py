import re
import sys

import pytest
from support.build import needs_real_petsc
from support.launch import ROOT, launch


def run_example(name, folder, *arguments):
    path = ROOT / "examples" / f"{name}.py"
    return launch(sys.executable, path, *arguments, ranks=2, cwd=folder).stdout


def figures(pattern, text):
    return [float(figure) for figure in re.search(pattern, text).groups()]


def test_options_alone_add_block_jacobi_to_a_plain_script(tmp_path):
    pc = ("-pc_type", "python", "-pc_python_type", "petsctorch.BlockJacobi")
    text = run_example("add_block_jacobi", tmp_path, "-cells", 301, *pc, "-log_view", "-help")
    stock = run_example("add_block_jacobi", tmp_path, "-cells", 301, "-pc_type", "pbjacobi")
    result = r"(\d+) iterations, relative residual (\S+)"
    assert figures(result, text) == pytest.approx(figures(result, stock))
    assert "-pc_torch_precision: <now full>" in text
    assert re.search(r"^BlockJacobiApply +[1-9]", text, re.MULTILINE)


@needs_real_petsc
def test_brusselator(tmp_path):
    run_example("brusselator", tmp_path, "-cells", 16, "-end_time", 1)
    assert (tmp_path / "brusselator.png").stat().st_size > 10_000


def test_the_fireball_keeps_its_energy_and_flows_along_its_short_axis(tmp_path):
    text = run_example("claw_fireball", tmp_path, 40)
    change, ratio = figures(r"(?s)changed by (\S+).* axis is (\S+)", text)
    assert abs(change) < 1e-13 and ratio > 1.1
    assert (tmp_path / "fireball.png").exists()


def test_reacting_flow_takes_far_fewer_steps_than_an_explicit_source(tmp_path):
    steps, explicit = figures(
        r"(\d+) steps.* about (\d+)", run_example("reacting_flow", tmp_path, 16)
    )
    assert explicit > 1000 * steps
    assert (tmp_path / "reacting_flow.png").exists()


@needs_real_petsc
def test_the_diffusion_field_is_recovered(tmp_path):
    (error,) = figures(r"field (\S+)", run_example("recover_diffusion", tmp_path, 12))
    assert error < 0.05
    assert (tmp_path / "recover_diffusion.png").exists()


@needs_real_petsc
def test_a_network_begins_to_learn_the_reaction(tmp_path):
    first, last = figures(r"misfit (\S+) -> (\S+);", run_example("learn_reaction", tmp_path, 8, 6))
    assert last < first / 3
    assert (tmp_path / "learn_reaction.png").exists()
