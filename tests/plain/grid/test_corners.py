import sys

from support.launch import ROOT, launch


def test_ghosts_cross_corners_between_ranks():
    # Three ranks or fewer never split two axes.
    test = "tests/collective/grid/test_field.py::test_ghosts_equal_those_of_a_dmda"
    thin = (
        "tests/collective/grid/test_exchange_plan.py::test_an_exchange_in_place_and_its_transpose"
    )
    pytest_run = (sys.executable, "-m", "pytest", "-q", "--timeout-method=thread")
    launch(*pytest_run, test, thin, ranks=4, cwd=ROOT)
