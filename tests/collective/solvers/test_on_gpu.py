"""The checks of `scripts/gpu-check` on any number of ranks, and on the CPU to keep them sound."""

import timeit

import pytest
import torch
from support.gpu.pbjacobi_race import race_with_pbjacobi
from support.gpu.petsc_checks import CHECKS, NEED_NO_CUDA_IN_PETSC, ONLY_ON_A_GPU

from petsctorch.codegen.backends import forced
from petsctorch.runtime.device import missing_for_cuda, usable_device

CPU = torch.device("cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
def test_on_a_gpu(name):
    in_petsc = name not in NEED_NO_CUDA_IN_PETSC
    if missing := missing_for_cuda(in_petsc=in_petsc):
        pytest.skip("; ".join(missing))
    CHECKS[name](usable_device("cuda", name, in_petsc=in_petsc))


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("name", [name for name in CHECKS if name not in ONLY_ON_A_GPU])
def test_the_check_holds_on_the_cpu(name):
    with forced("torch"):
        CHECKS[name](CPU)


def test_the_race_reports_each_block_size():
    with forced("torch"):
        table = race_with_pbjacobi(CPU, 3, lambda call, *_: timeit.timeit(call, number=1))
    assert [row["block_size"] for row in table.rows] == [3, 5, 8]
    assert all(row["set_up_speed_up"] > 0 < row["apply_speed_up"] for row in table.rows)
