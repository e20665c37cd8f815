"""Products of blocks, with one pair in each lane."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.kernels.dense._cpu.batch import batch_kernel, cubic_work
from petsctorch.kernels.dense._cpu.operand import Operand


@batch_kernel("block", "block", "block")
def bmm(code: Code, a: Operand, b: Operand, out: Operand) -> None:
    left, right, product = a.read(), b.read(), code.tile(a.kind, a.rows, b.columns)
    with cubic_work(code, max(a.rows, a.columns, b.columns)):
        for i in code.span(0, a.rows):
            for j in code.span(0, b.columns):
                total = left[i, 0] * right[0, j]
                for k in range(1, a.columns):
                    total += left[i, k] * right[k, j]
                product[i, j] = total
    out.write(product)
