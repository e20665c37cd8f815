"""Inverses by pivoted LU."""

from torch import Tensor

from petsctorch.codegen.triton.launch import or_else
from petsctorch.kernels.dense._torch import inverse as plain
from petsctorch.kernels.dense._triton.factors import factor_stack
from petsctorch.kernels.dense._triton.stacks import launch_on_blocks


@or_else(plain.inverse)
def inverse(a: Tensor, out: Tensor, info: Tensor) -> None:
    launch_on_blocks(factor_stack, (a, out, info, info), (2, 2, 0, 0), JOB="inverse")


@or_else(plain.invert_in_any_units)
def invert_in_any_units(a: Tensor, out: Tensor, info: Tensor) -> None:
    launch_on_blocks(factor_stack, (a, out, info, info), (2, 2, 0, 0), JOB="any units")
