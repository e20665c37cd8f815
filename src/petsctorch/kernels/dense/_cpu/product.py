"""Products of blocks, with one pair in each lane."""

from petsctorch.kernels.dense._cpu.batch import batch_kernel
from petsctorch.kernels.dense._cpu.operand import Operand
from petsctorch.kernels.dense._cpu.tracing import Code, Tile


@batch_kernel("block", "block", "block")
def bmm(code: Code, a: Operand, b: Operand, out: Operand) -> None:
    left, right, product = a.read(), b.read(), Tile(code, a.rows, b.columns)
    for i in code.span(0, a.rows):
        for j in code.span(0, b.columns):
            total = left[i, 0] * right[0, j]
            for k in range(1, a.columns):
                total += left[i, k] * right[k, j]
            product[i, j] = total
    out.write(product)
