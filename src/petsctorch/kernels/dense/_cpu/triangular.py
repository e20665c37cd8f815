"""Triangular solves, with one block in each lane."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.kernels.dense._cpu.batch import batch_kernel
from petsctorch.kernels.dense._cpu.operand import Operand, Triangle
from petsctorch.kernels.small.cpu_factors import substitute


@batch_kernel("block", "columns", "columns")
def solve_triangular(
    code: Code, a: Operand, b: Operand, out: Operand, upper: bool, unit: bool
) -> None:
    triangle = a.read(Triangle(upper, strict=unit))
    for column in b.each_column():
        x = b.read_column(column)
        substitute(code, triangle, a.rows, x, upper, "unit" if unit else "stored")
        out.write_column(x, column)
