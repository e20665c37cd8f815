"""Triangular solves, with one block in each lane."""

from petsctorch.kernels.dense._cpu.batch import batch_kernel
from petsctorch.kernels.dense._cpu.operand import Operand
from petsctorch.kernels.dense._cpu.tracing import Code, Tile, Value


def substitute(
    a: Tile, x: list[Value], *, upper: bool, diagonal: str = "stored", transpose: bool = False
) -> None:
    """Overwrite x with its solve by the upper or lower triangle of a, or of its transpose.

    The diagonal is "stored", "unit", or stored as its "reciprocal".
    """
    order = range(len(x))[:: -1 if upper else 1]
    for done, i in enumerate(order):
        for j in order[:done]:
            x[i] -= (a[j, i] if transpose else a[i, j]) * x[j]
        if diagonal == "stored":
            x[i] /= a[i, i]
        elif diagonal == "reciprocal":
            x[i] *= a[i, i]


@batch_kernel("block", "columns", "columns")
def solve_triangular(
    code: Code, a: Operand, b: Operand, out: Operand, upper: bool, unit: bool
) -> None:
    triangle = a.read(lambda i, j: (j - i if upper else i - j) >= unit)
    for column in b.each_column():
        x = b.read_column(column)
        substitute(triangle, x, upper=upper, diagonal="unit" if unit else "stored")
        out.write_column(column, x)
