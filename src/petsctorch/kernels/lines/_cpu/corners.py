"""The four corner blocks of an open line's inverse G, which periodic and cut lines need.

F[k] is the forward sweep's answer at point k to the identity at point 0, and B[k] is what the
backward sweep makes at point 0 of the identity at point k:

    F[0] = W[0],   F[k] = −W[k] L[k] F[k − 1];      B[0] = I,   B[k] = −B[k − 1] W[k − 1] U[k − 1].

With m the last point, G[0, 0] = Σ B[k] F[k], G[0, m] = B[m] W[m], G[m, 0] = F[m], G[m, m] = W[m].
The signs cancel in the sum, so they are put in only at the end.
"""

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.values import Value, where
from petsctorch.kernels.lines._cpu.blocks import Block
from petsctorch.kernels.lines._cpu.pack import PackView
from petsctorch.kernels.small.cpu_products import add_multiple, copy, fill, flat
from petsctorch.kernels.small.cpu_runs import Runs


class Corners:
    """Takes a kernel's next argument, the address of the corners, and follows an elimination."""

    def __init__(self, code: Code, pack: PackView) -> None:
        self._code, self._corners = code, code.pointer(pack.kind.dtype)
        self._length = pack.length
        self._forward, self._backward, self._total, self._spare = (
            Block(code, pack) for _ in range(4)
        )

    def advance(self, k: Value, lower: Block, carried: Block, inverse: Block) -> None:
        """Take L[k], W[k − 1] U[k − 1] and W[k]."""
        code, entries = self._code, inverse.entries
        forward, backward, total, spare = self._forward, self._backward, self._total, self._spare
        for inside in code.either(k > 0):
            if inside:
                spare.set_product(lower, forward)
                forward.set_product(inverse, spare)
                spare.set_product(backward, carried)
                copy(code, flat(spare.tile), flat(backward.tile), entries)
                spare.set_product(backward, forward)
                add_multiple(code, flat(total.tile), code.value(1.0), flat(spare.tile), entries)
            else:
                for block in (forward, total):
                    copy(code, flat(inverse.tile), flat(block.tile), entries)
                backward.clear()
                fill(code, backward.diagonal, 1, backward.n)

    def write(self, lines: list[Value], last_inverse: Block) -> None:
        entries = last_inverse.entries
        self._spare.set_product(self._backward, last_inverse)
        corners = Runs(self._corners, [line * 4 * entries for line in lines])
        sign = where((self._length % 2).equals(1), 1.0, -1.0)
        for number, block in enumerate((self._total, self._spare, self._forward, last_inverse)):
            factor = sign if block in (self._spare, self._forward) else 1
            for entry in self._code.loop(0, entries):
                corners[number * entries + entry] = flat(block.tile)[entry] * factor
