"""Gather what the test of `kernels/pivots.py` needs while a row is eliminated."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, maximum, where
from petsctorch.kernels.small.cpu_columns import Columns, copy
from petsctorch.kernels.small.cpu_pivots import judged


class RoundingTest:
    """Follows one pivot at a time. `roundings` has room for the n that each row carries on."""

    def __init__(self, code: Code, roundings: Pointer, n: int) -> None:
        self._code, self._n, self._roundings = code, n, roundings
        self._given, self._taken = (Columns.scratch(code, n, roundings.dtype, n) for _ in range(2))
        # By unknown: all that was taken from the diagonal, and that times the roundings it had.
        self._parts, self._arrived = (code.tile(Kind(roundings.dtype), n) for _ in range(2))

    def begin(self, block: Columns) -> None:
        copy(block, self._given)
        for i in self._code.span(0, self._n):
            self._parts[i] = self._arrived[i] = 0

    def note(self, i: Index, part: Value, earlier_row: Value) -> None:
        """Note what an earlier row's pivot took from diagonal entry i."""
        self._parts[i] += abs(part)
        self._arrived[i] += abs(part) * self._roundings[earlier_row * self._n + i]

    def end(self, pivot: Columns) -> None:
        for j in self._code.span(0, self._n):
            self._taken[j] = self._given[j] - pivot[j]

    def passes(self, inverse: Columns, row: Value) -> Value:
        code, n, taken = self._code, self._n, self._taken.tile
        carried = Tile(self._roundings + row * n, taken.kind)
        for i in code.span(0, n):
            weight = maximum(self._parts[i], abs(taken[i, i]))
            carried[i] = where(weight > 0, self._arrived[i] / weight, 0)
        return judged(code, inverse.tile, self._given.tile, taken, carried, n)
