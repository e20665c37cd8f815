"""The table that picks a kernel's implementation."""

import pytest
import torch

from petsctorch.kernels._dispatch import TABLE, forced, pick

REAL = torch.empty(0, dtype=torch.float64)


def folder(*arguments):
    return pick(*arguments).__name__.split(".")[-2]


def test_picks_by_size_dtype_and_device():
    largest = TABLE["lu"].numba
    assert folder("lu", REAL, largest) == folder("lu", REAL.float(), 1) == "_cpu"
    assert folder("lu", REAL, largest + 1) == "_torch"
    assert folder("lu", REAL.cdouble(), 3) == folder("lu", REAL.to("meta"), 3) == "_torch"


@pytest.mark.parametrize("family", TABLE)
def test_every_family_has_a_plain_twin_that_can_be_forced(family):
    with forced("torch"):
        assert folder(family, REAL, 3) == "_torch"
    assert folder(family, REAL, 3) == ("_cpu" if TABLE[family].numba >= 3 else "_torch")


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="torch, numba, triton; got 'cuda'"), forced("cuda"):
        pass
