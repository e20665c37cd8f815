"""The choice of a kernel's implementation."""

import pytest
import torch
from support.families import FAMILIES

from petsctorch.codegen.backends import forced

REAL = torch.empty(0, dtype=torch.float64)


def test_picks_by_size_dtype_and_device():
    backend, largest = FAMILIES["lu"].backend, FAMILIES["lu"].largest["cpu"]
    assert backend(REAL, largest) == backend(REAL.float(), 1) == "cpu"
    assert backend(REAL, largest + 1) == "torch"
    assert backend(REAL.cdouble(), 3) == backend(REAL.to("meta"), 3) == "torch"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("name", "folder"), [("torch",) * 2, ("cpu",) * 2, ("numba", "cpu")])
def test_every_family_has_a_plain_twin_that_can_be_forced(family, name, folder):
    with forced(name):
        assert f"_{folder}" in FAMILIES[family].pick(REAL, 3).__name__.split(".")


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="torch, cpu, triton; got 'cuda'"), forced("cuda"):
        pass
