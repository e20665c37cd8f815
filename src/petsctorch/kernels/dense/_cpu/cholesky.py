"""Cholesky factors and their solve, with one block in each lane."""

from petsctorch.kernels.dense._cpu.batch import batch_kernel
from petsctorch.kernels.dense._cpu.operand import Operand
from petsctorch.kernels.dense._cpu.tracing import Code, Variable
from petsctorch.kernels.dense._cpu.triangular import substitute


@batch_kernel("block", "block", "number")
def cholesky(code: Code, a: Operand, out: Operand, info: Operand) -> None:
    n, lower = a.rows, a.read(lambda i, j: i >= j)
    for j in code.span(0, n):
        for i in code.span(j, n):
            rest = Variable(code, lower[i, j])
            for k in code.span(0, j):
                rest.value -= lower[i, k] * lower[j, k]
            lower[i, j] = rest.value
        lower[j, j] = lower[j, j].sqrt()
        reciprocal = code.number(1) / lower[j, j]
        for i in code.span(j + 1, n):
            lower[i, j] *= reciprocal
            lower[j, i] = code.number(0)
    status = code.number(0)
    for k in reversed(range(n)):
        status = (~((lower[k, k] > 0) & lower[k, k].is_finite())).choose(k + 1, status)
    out.write(lower)
    info.write_column(0, [status])


@batch_kernel("block", "columns", "columns")
def cholesky_solve(code: Code, factor: Operand, b: Operand, out: Operand) -> None:
    lower = factor.read(lambda i, j: i >= j)
    for column in b.each_column():
        x = b.read_column(column)
        substitute(lower, x, upper=False)
        substitute(lower, x, upper=True, transpose=True)
        out.write_column(column, x)
