"""A whole solve with its reaction in Triton, on the host's tensors."""

import pytest
from support.launch import python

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
    """


@pytest.mark.parametrize("interpret", [1, 0], ids=["interpreted", "Triton fails"])
def test_a_model_is_solved_and_names_the_cell_of_a_nan(interpret):
    run = python(MODEL, env={"PETSCTORCH_KERNELS": "triton", "TRITON_INTERPRET": interpret})
    if run.stdout == "complex\n":
        pytest.skip("needs real scalars")
    assert run.stdout.startswith("1.000\nthe reaction is not finite in cell (2,)")
    assert run.stderr.count("where Triton fails") == 1 - interpret
