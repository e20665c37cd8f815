"""LU with partial pivoting and its solve, with one block in each lane.

Lanes pivot differently, so rows are exchanged by selection under a mask, never by address.
"""

from petsctorch.kernels.dense._cpu.batch import batch_kernel
from petsctorch.kernels.dense._cpu.operand import Operand
from petsctorch.kernels.dense._cpu.tracing import Code, Index, Tile, Value, Variable
from petsctorch.kernels.dense._cpu.triangular import substitute


def factor_in_place(code: Code, a: Tile, n: int) -> tuple[list[Value], Value]:
    """Factor as LAPACK's getrf does, and return its pivots and info, or -1 if not finite."""
    pivots = Tile(code, n, 1)
    for k in code.span(0, n):
        pivots[k, 0] = _exchange_rows(code, a, n, k)
        # Under a zero pivot all is zero, and stays so.
        divisor = a[k, k].equals(0).choose(1, a[k, k])
        for i in code.span(k + 1, n):
            a[i, k] = multiplier = a[i, k] / divisor
            for j in code.span(k + 1, n):
                a[i, j] -= multiplier * a[k, j]
    info, poison = code.number(0), code.number(0)
    for k in reversed(range(n)):
        info = a[k, k].equals(0).choose(k + 1, info)
        # No zero was skipped above, so any NaN or infinity has reached the diagonal.
        poison += a[k, k] * 0
    return [pivots[k, 0] for k in range(n)], (~poison.is_finite()).choose(-1, info)


def _exchange_rows(code: Code, a: Tile, n: int, k: Index) -> Value:
    largest, pivot = Variable(code, abs(a[k, k])), Variable(code, code.number(k + 1))
    for i in code.span(k + 1, n):
        larger = abs(a[i, k]) > largest.value
        largest.value = larger.choose(abs(a[i, k]), largest.value)
        pivot.value = larger.choose(code.number(i + 1), pivot.value)
    for i in code.span(k + 1, n):
        chosen = pivot.value.equals(code.number(i + 1))
        with code.skippable(chosen):
            for j in code.span(0, n):
                a[k, j], a[i, j] = chosen.choose(a[i, j], a[k, j]), chosen.choose(a[k, j], a[i, j])
    return pivot.value


def permute(x: list[Value], pivots: list[Value], *, undo: bool = False) -> None:
    """Make the exchanges of rows that `pivots` records, or take them back."""
    for k in range(len(x))[:: -1 if undo else 1]:
        displaced = x[k]
        for i in range(k + 1, len(x)):
            chosen = pivots[k].equals(i + 1)
            x[k], x[i] = chosen.choose(x[i], x[k]), chosen.choose(displaced, x[i])


@batch_kernel("block", "block", "vector", "number")
def lu_factor(code: Code, a: Operand, lu: Operand, pivots: Operand, info: Operand) -> None:
    block = a.read()
    rows, status = factor_in_place(code, block, a.rows)
    lu.write(block)
    pivots.write_column(0, rows)
    info.write_column(0, [status])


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
    factors, rows = lu.read(), pivots.read_column()
    invalid = rows[0] > lu.rows
    for k, row in enumerate(rows):
        invalid |= (row > lu.rows) | ~(row > k)
    code.reject(invalid)
    for column in b.each_column():
        x = b.read_column(column)
        if adjoint:
            substitute(factors, x, upper=False, transpose=True)
            substitute(factors, x, upper=True, diagonal="unit", transpose=True)
            permute(x, rows, undo=True)
        else:
            permute(x, rows)
            substitute(factors, x, upper=False, diagonal="unit")
            substitute(factors, x, upper=True)
        out.write_column(column, x)
