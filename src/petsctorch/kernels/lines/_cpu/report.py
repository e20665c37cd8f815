"""What an elimination reports of each line: where it failed, and how it magnifies errors.

The columns and the estimate are those of `_pack.py`.
"""

import math

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.values import Value, maximum, minimum, where
from petsctorch.kernels.lines._cpu.blocks import Block
from petsctorch.kernels.lines._cpu.pack import PackView
from petsctorch.kernels.lines._pack import CONDITION, FAILED_AT, LARGEST, ROUNDINGS, SMALLEST
from petsctorch.kernels.small.cpu_pivots import judged
from petsctorch.kernels.small.cpu_products import fill
from petsctorch.kernels.small.cpu_runs import Runs


class Report:
    """Takes a kernel's next argument, the address of the report, and follows an elimination."""

    def __init__(self, code: Code, pack: PackView) -> None:
        self._code, self._pack, self._report = code, pack, code.pointer(pack.kind.dtype)
        self._inherited, self._carried = (code.tile(pack.kind, pack.n) for _ in range(2))

    def begin(self, lines: list[Value]) -> None:
        code, kind, n = self._code, self._pack.kind, self._pack.n
        (self._rows(lines) + ROUNDINGS).read(self._inherited, n)
        fill(code, self._carried, 0, n)
        self._failed_at, self._smallest = code.variable(-1, kind), code.variable(math.inf, kind)
        self._coupling, self._worst, self._growth, self._most_growth, self._largest = (
            code.variable(0, kind) for _ in range(5)
        )

    def note_couplings(self, lower: Block, upper: Block) -> None:
        """Take L[k] and U[k − 1]."""
        self._coupling.value = maximum(lower.norm(), upper.norm())

    def note_pivot(self, pivot: Block) -> None:
        self._pivot_norm = pivot.norm()

    def note_inverse(
        self, k: Value, inverse: Block, given: Block, taken: Block, trouble: Value
    ) -> None:
        """Take the inverse of the pivot `given` − `taken`, and what its inversion returned."""
        norm, coupling = inverse.norm(), self._coupling.value
        tiles = inverse.tile, given.tile, taken.tile
        regular = judged(self._code, *tiles, self._carried, self._pack.n, self._inherited)
        passes = regular & (trouble + norm + self._pivot_norm).is_finite()
        failed_at = self._failed_at.value
        self._failed_at.value = where(passes | (failed_at >= 0), failed_at, k)

        self._worst.value = maximum(self._worst.value, norm * (self._pivot_norm + coupling))
        self._growth.value = minimum(1 + norm * coupling * self._growth.value, self._pack.length)
        self._most_growth.value = maximum(self._most_growth.value, self._growth.value)
        self._largest.value = maximum(self._largest.value, norm)
        self._smallest.value = minimum(self._smallest.value, norm)

    def write(self, lines: list[Value]) -> None:
        rows, growth, n = self._rows(lines), self._most_growth.value, self._pack.n
        rows[FAILED_AT] = self._failed_at.value
        rows[CONDITION] = self._worst.value * growth * growth
        rows[LARGEST] = self._largest.value
        rows[SMALLEST] = self._smallest.value
        (rows + ROUNDINGS + n).write(self._carried, n)

    def _rows(self, lines: list[Value]) -> Runs:
        return Runs(self._report, [line * (ROUNDINGS + 2 * self._pack.n) for line in lines])
