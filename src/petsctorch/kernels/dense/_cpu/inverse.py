"""Inverses by pivoted LU, with one block in each lane."""

from petsctorch.kernels.dense._cpu.batch import batch_kernel
from petsctorch.kernels.dense._cpu.lu import factor_in_place, permute
from petsctorch.kernels.dense._cpu.operand import Operand
from petsctorch.kernels.dense._cpu.tracing import Code, Variable
from petsctorch.kernels.dense._cpu.triangular import substitute


@batch_kernel("block", "block", "number")
def inverse(code: Code, a: Operand, out: Operand, info: Operand) -> None:
    n, factors = a.rows, a.read()
    pivots, status = factor_in_place(code, factors, n)
    origins = [code.number(i) for i in range(n)]
    permute(origins, pivots)
    for i in range(n):
        factors[i, i] = code.number(1) / factors[i, i]
    poison = Variable(code, code.number(0))
    for column in code.loop(0, n):
        x = [origin.equals(code.number(column)).choose(1, code.number(0)) for origin in origins]
        substitute(factors, x, upper=False, diagonal="unit")
        substitute(factors, x, upper=True, diagonal="reciprocal")
        out.write_column(column, x)
        # The first entry depends on all others, so it shows any overflow.
        poison.value += x[0] * 0
    info.write_column(0, [(status.equals(0) & ~poison.value.is_finite()).choose(-1, status)])
