"""Inverses, with one block in each lane.

Column j solves L U x = P eⱼ. Gauss-Jordan elimination would not give LAPACK's backward error.
"""

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.values import where
from petsctorch.kernels.dense._cpu.batch import batch_kernel, cubic_work
from petsctorch.kernels.dense._cpu.operand import Operand
from petsctorch.kernels.small.cpu_factors import lu, substitute
from petsctorch.kernels.small.cpu_pivot_order import Workspace, invert
from petsctorch.kernels.small.cpu_pivoting import permute


@batch_kernel("block", "block", "number")
def inverse(code: Code, a: Operand, out: Operand, info: Operand) -> None:
    n, factors = a.rows, a.read()
    pivots, origins, x = (code.tile(a.kind, n) for _ in range(3))
    with cubic_work(code, n):
        status = lu(code, factors, n, pivots)
    for i in range(n):
        origins[i], factors[i, i] = i, 1 / factors[i, i]
    permute(code, origins, n, pivots)
    poison = code.variable(0, a.kind)
    for column in code.loop(0, n):
        for i in range(n):
            x[i] = where(origins[i].equals(column), code.value(1, a.kind), 0)
        substitute(code, factors, n, x, upper=False, diagonal="unit")
        substitute(code, factors, n, x, upper=True, diagonal="reciprocal")
        out.write_column(x, column)
        # The first entry depends on all others, so it shows any overflow.
        poison.value += x[0] * 0
    info.write_number(where(status.equals(0) & poison.value.differs(0), -1, status))


@batch_kernel("block", "block", "number")
def invert_in_any_units(code: Code, a: Operand, out: Operand, info: Operand) -> None:
    n, block = a.rows, a.read()
    with cubic_work(code, n):
        trouble = invert(code, block, n, Workspace.of(code, a.kind, n))
    out.write(block)
    info.write_number(where(trouble.equals(0), code.value(0, a.kind), -1))
