"""The estimate against measurement, in fresh processes, and at sizes that cannot be run."""

import sys

import pytest
from support.launch import ROOT, python

import petsctorch as pt

CHECK = "from support.grid_memory import *; print([check_estimate(case) for case in CASES])"


@pytest.mark.skipif(sys.platform != "linux", reason="measures through /proc")
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_estimate_is_within_a_tenth_of_measurement(ranks):
    assert python(CHECK, ranks=ranks, cwd=ROOT / "tests").stdout.count("[[") == ranks


def test_a_hundred_thousand_ranks():
    estimate = pt.memory_estimate((4000, 5000, 5000), ranks=100_000, dof=5, ghost=2, fields=3)
    assert estimate.proc_sizes == (40, 50, 50) and estimate.owned == (100, 100, 100)
    assert estimate.light == 3 * 104**3 * 5 * 8 and estimate.global_vec == 100**3 * 5 * 8
    assert estimate.index_bytes == 8 and estimate.dmda == pytest.approx(48 * 104**3, rel=0.01)


def test_each_axis_wraps_or_not():
    assert pt.memory_estimate((8, 4), periodic=(True, False)).local_vec == 10 * 4 * 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ranks": 97}, "too small for 97 ranks"),
        ({"dof": 0}, "dof must be at least 1"),
        ({"dof": 2**25, "index_bytes": 4}, "too many for indices of 4 bytes"),
    ],
)
def test_an_impossible_layout_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        pt.memory_estimate((8, 8), **options)
