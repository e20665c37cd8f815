"""Cholesky factors and their solve, with one block in each lane."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.kernels.dense._cpu.batch import batch_kernel, cubic_work
from petsctorch.kernels.dense._cpu.operand import Operand, Triangle
from petsctorch.kernels.small import cpu_factors


@batch_kernel("block", "block", "number")
def cholesky(code: Code, a: Operand, out: Operand, info: Operand) -> None:
    n, lower = a.rows, a.read(Triangle(upper=False))
    with cubic_work(code, n):
        status = cpu_factors.cholesky(code, lower, n)
        for i in code.span(0, n):
            for j in code.span(i + 1, n):
                lower[i, j] = 0
    out.write(lower)
    info.write_number(status)


@batch_kernel("block", "columns", "columns")
def cholesky_solve(code: Code, factor: Operand, b: Operand, out: Operand) -> None:
    n, lower = factor.rows, factor.read(Triangle(upper=False))
    for column in b.each_column():
        x = b.read_column(column)
        cpu_factors.substitute(code, lower, n, x, upper=False)
        cpu_factors.substitute(code, lower, n, x, upper=False, transposed=True)
        out.write_column(x, column)
