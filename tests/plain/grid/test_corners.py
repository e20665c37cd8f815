import sys

from support.launch import ROOT, launch


def test_ghosts_cross_corners_between_ranks():
    # Three ranks or fewer never split two axes.
    test = "tests/collective/grid/test_field.py::test_ghosts_equal_those_of_a_dmda"
    launch(sys.executable, "-m", "pytest", "-q", "--timeout-method=thread", test, ranks=4, cwd=ROOT)
