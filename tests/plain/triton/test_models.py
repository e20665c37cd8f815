"""Whole solves with their kernels in Triton, on the host's tensors."""

import json

import pytest
from support.build import needs_real_petsc
from support.launch import ROOT, python

pytestmark = pytest.mark.triton

MODEL = """if True:
    import contextlib, os, sys, torch, petsctorch as pt
    from petsc4py import PETSc
    from support.gpu.races import watching

    stack = contextlib.ExitStack()
    if os.environ["TRITON_INTERPRET"] == "1":
        stack.enter_context(watching())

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
    settings = {"PETSCTORCH_KERNELS": "triton", "TRITON_INTERPRET": interpret}
    run = python(MODEL, env=settings, cwd=ROOT / "tests", forked=True)
    if run.stdout == "complex\n":
        pytest.skip("needs real scalars")
    assert run.stdout.startswith("1.000\nthe reaction is not finite in cell (2,)")
    assert "True True\nthe rate is not finite in cell (2, 1)" in run.stdout
    assert run.stderr.count("where Triton fails") == 1 - interpret


WITHOUT_A_GPU = """if True:
    import json
    from support.devices import ELSEWHERE
    from support.gpu import claw_checks, costs, runner, solves
    from support.gpu.placed_vecs import following_vecs

    for name, solve in solves.SOLVES.items():
        if name != "stiff_cells":  # It is plain torch, with 30,000 operators.
            solves.require_the_hosts_results(name, solve, "cuda", following_vecs(with_twins=True))
    with solves.forced("torch"):
        cases = {"Burgers": costs.Case("ClawSolver", "burgers_2D", 4)}
        race = claw_checks.race_with_the_host(ELSEWHERE, cases, 1)
    assert race.rows[0]["device"] > 0
    for job in runner.petsc_jobs("cuda") if runner.missing_for_cuda(in_petsc=False) else ():
        assert runner.run(job)["outcome"] == "skipped", job
    print(json.dumps({name: count().each() for name, count in costs.COSTS.items()}))
    """
# Launches and waits. The first three have some room, as they follow the choice of methods.
MOST = {
    "Newton, ReactionDiffusion": (120, 20),
    "Newton, PDE": (85, 21),
    "Multigrid, a set-up": (160, 36),
    "Multigrid, first by points": (37, 0),
    "Multigrid, first by lines": (95, 0),
    "Multigrid, by points": (3, 0),
    "Multigrid, by lines": (3, 0),
    "PyClaw, split": (15, 1),
    "PyClaw, unsplit": (14, 1),
    "PyClaw, SharpClaw": (166, 1),
}


@needs_real_petsc
def test_whole_solves_keep_to_the_device_with_few_launches_and_waits():
    found = json.loads(python(WITHOUT_A_GPU, cwd=ROOT / "tests", forked=True).stdout)
    assert found.keys() == MOST.keys()
    for name, (launches, waits) in found.items():
        assert 0 < launches <= MOST[name][0] and waits <= MOST[name][1], (name, launches, waits)
