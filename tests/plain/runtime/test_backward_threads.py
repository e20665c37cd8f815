"""Backward passes call MPI only on a thread that may, whoever has started it."""

import math
import sys

import pytest
from support.build import IS_COMPLEX
from support.launch import ROOT, launch

# By k = 2, for each of 6 points: of k, 1 / (k − 1), 1 / k, and u' = 1 − k u from ½ to t = 0.1.
SLOPES = {"with_ghosts": 1.0, "solve_stencil": -1.0}
SLOPES |= {} if IS_COMPLEX else {"steady_state": -0.25, "trajectory": math.expm1(-0.2) / 4}


@pytest.mark.parametrize(
    ("starter", "ranks", "on_a_users_thread"), [("petsc", 1, "refused"), ("petsctorch", 2, "same")]
)
def test_no_worker_of_torch_calls_mpi(starter, ranks, on_a_users_thread):
    program = ROOT / "tests/support/backward_threads.py"
    lines = launch(sys.executable, program, starter, ranks=ranks).stdout.splitlines()
    for name, slope in SLOPES.items():
        own = [line.split()[1:] for line in lines if line.startswith(name)]
        assert [words[:2] for words in own] == [["True", on_a_users_thread]] * ranks
        points = 6 + 2 * ranks * (name == "with_ghosts")
        assert sum(float(words[2]) for words in own) == pytest.approx(points * slope, rel=1e-4)
