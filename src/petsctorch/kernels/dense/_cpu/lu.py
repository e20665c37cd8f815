"""LU with partial pivoting and its solve, with one block in each lane."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.kernels.dense._cpu.batch import batch_kernel, cubic_work
from petsctorch.kernels.dense._cpu.operand import Operand
from petsctorch.kernels.small import cpu_factors


@batch_kernel("block", "block", "vector", "number")
def lu_factor(code: Code, a: Operand, lu: Operand, pivots: Operand, info: Operand) -> None:
    n, block, rows = a.rows, a.read(), code.tile(a.kind, a.rows)
    with cubic_work(code, n):
        status = cpu_factors.lu(code, block, n, rows)
    for k in range(n):
        rows[k] += 1
    lu.write(block)
    pivots.write_column(rows)
    info.write_number(status)


@batch_kernel(
    "block",
    "vector",
    "columns",
    "columns",
    rejection="lu_solve: the pivots are not lu_factor's, whose k-th is between k and n, from 1",
)
def lu_solve(
    code: Code, lu: Operand, pivots: Operand, b: Operand, out: Operand, adjoint: bool
) -> None:
    n, factors, rows = lu.rows, lu.read(), pivots.read_column()
    invalid = code.value(False)
    for k in range(n):
        rows[k] -= 1
        invalid |= (rows[k] < k) | (rows[k] >= n)
    code.return_if(invalid.any(), 1)
    for column in b.each_column():
        x = b.read_column(column)
        cpu_factors.lu_solve(code, factors, n, rows, x, transposed=adjoint)
        out.write_column(x, column)
