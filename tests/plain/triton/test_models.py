"""Whole solves with their kernels in Triton, on the host's tensors."""

import pytest
from support.launch import ROOT, python

pytestmark = pytest.mark.triton

MODEL = """if True:
    import sys, warnings, torch, petsctorch as pt
    from petsc4py import PETSc

    if PETSc.ScalarType is not PETSc.RealType:
        sys.exit(print("complex"))

    def solved(rates):
        model = pt.ReactionDiffusion(pt.Grid(3), rates, species=1, diffusion=0, initial=1)
        model.solve(0.1, dt=0.1, rtol=1e-4)
        return model.state.array.mean()

    print(f"{solved(lambda u: -u * u) * 1.1:.3f}")
    try:
        solved(lambda u, x: (0.6 - x).sqrt() * u)
    except FloatingPointError as error:
        print(error)

    def pde(source, compile):
        def rate(u, d, x):
            return d.diffusion(u, u) - d.advection((1.0, 0.5), u, scheme="upwind") + source(x)

        ends = {"x-": pt.Dirichlet(2.0), "y+": pt.Robin(1.0, 0.5)}
        same = {"initial": lambda x: 1 + x[..., 0], "options": "-ts_type beuler"}
        model = pt.PDE(pt.Grid((3, 2)), rate, species=1, boundaries=ends, compile=compile, **same)
        return model.solve(0.01, dt=0.01).nonlinear_iterations, model.state.array

    (count, ours), (same_count, eager) = (pde(lambda x: x[..., :1], c) for c in (True, False))
    print(count == same_count, abs(ours - eager).max() < 1e-12)
    try:
        rate = lambda u, d, x: d.laplacian(u) + (1.4 - x.sum(-1, keepdim=True)).sqrt()
        pt.PDE(pt.Grid((3, 2)), rate, species=1, options="-ts_type euler").solve(1.0)
    except FloatingPointError as error:
        print(error)
    """


@pytest.mark.parametrize("interpret", [1, 0], ids=["interpreted", "Triton fails"])
def test_a_model_is_solved_and_names_the_cell_of_a_nan(interpret):
    run = python(MODEL, env={"PETSCTORCH_KERNELS": "triton", "TRITON_INTERPRET": interpret})
    if run.stdout == "complex\n":
        pytest.skip("needs real scalars")
    assert run.stdout.startswith("1.000\nthe reaction is not finite in cell (2,)")
    assert "True True\nthe rate is not finite in cell (2, 1)" in run.stdout
    assert run.stderr.count("where Triton fails") == 1 - interpret


PYCLAW = """if True:
    from support.devices import ELSEWHERE
    from support.gpu.claw_checks import pyclaw_matches_its_fortran, race_with_the_host
    from petsctorch.bench._claw_kernels import Case
    from petsctorch.codegen.triton.launch import Kernel

    launches, run = [], Kernel.run
    Kernel.run = lambda *arguments: launches.append(run(*arguments))
    cases = {kind: Case(kind, "burgers_2D", 4) for kind in ("SharpClawSolver", "ClawSolver")}
    pyclaw_matches_its_fortran(ELSEWHERE, cases.values())
    del cases["SharpClawSolver"]
    print(len(launches), race_with_the_host(ELSEWHERE, cases, 1)["rows"][0]["device"])
    """


def test_pyclaw_steps_on_a_device_as_gpu_check_would_have_it():
    env = {"PETSCTORCH_KERNELS": "triton", "TRITON_INTERPRET": 1}
    run = python(PYCLAW, env=env, cwd=ROOT / "tests")
    assert all(float(figure) > 0 for figure in run.stdout.split()) and run.stdout
    assert "Triton fails" not in run.stderr
