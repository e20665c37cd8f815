"""Search the pattern of compressed sparse rows, and find the diagonal blocks that it suggests."""

import torch
from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.values import Index, Value, minimum, where
from petsctorch.kernels.arguments import TYPE_NAMES, address


class Pattern:
    """A kernel's next three arguments: the number of rows, their starts, and ascending columns."""

    def __init__(self, code: Code, index_type: str) -> None:
        self._code, self.rows = code, code.integer()
        self.starts, self.columns = code.pointer(index_type), code.pointer(index_type)

    def holds(self, row: Value, place: Value, column: Value) -> Value:
        """Say whether `column` is stored at `place`, which may lie beyond the row's end."""
        found = self._code.variable(False)
        with self._code.when(place < self.starts[row + 1]):
            found.value = self.columns[place].equals(column)
        return found.value

    def find(self, row: Value, column: Value, guess: Index = 0) -> Value:
        """Return the row's first place from `column` on. Bisect, unless it is place `guess`."""
        code, start = self._code, self.starts[row]
        low = code.variable(start + guess)
        with code.when(~self.holds(row, low.value, column)):
            low.value, high = start, code.variable(self.starts[row + 1])
            with code.repeat() as search:
                search.break_if(low.value >= high.value)
                middle = (low.value + high.value) >> 1
                before = self.columns[middle] < column
                low.value = where(before, middle + 1, low.value)
                high.value = where(before, high.value, middle)
        return low.value

    def stores_all(self, row: Value, first: Value, last: Value) -> Value:
        """Say whether a row stores every column from `first` to `last`, inclusive."""
        return self.holds(row, self.find(row, first) + last - first, last)

    def has_twin(self, row: Value) -> Value:
        """Say whether a row and the next have the same pattern, which couples them."""
        code = self._code
        same = code.variable(row + 1 < self.rows)
        with code.when(same.value):
            start, middle, end = (self.starts[row + k] for k in range(3))
            same.value = (middle - start).equals(end - middle)
            for k in code.loop(0, middle - start):
                code.loops[-1].break_if(~same.value)
                same.value = self.columns[start + k].equals(self.columns[middle + k])
        with code.when(same.value):
            same.value = self.stores_all(row, row, row + 1)
        return same.value


def detect_sizes(starts: Tensor, columns: Tensor, largest: int) -> Tensor:
    """Return the sizes, up to `largest`, of the diagonal blocks that a pattern suggests.

    Consecutive rows with the same pattern form a block, as the unknowns of a finite-element node
    do. Rows left alone then join while they make a fully stored block, as the species of a cell do.
    """
    sizes = torch.empty(len(starts) - 1, dtype=torch.int64)
    kernel = _detect_sizes(TYPE_NAMES[starts.dtype])
    return sizes[: kernel(largest, len(sizes), *map(address, (starts, columns, sizes)))].clone()


@traced
def _detect_sizes(code: Code, index_type: str) -> Value:
    largest, pattern, sizes = code.integer(), Pattern(code, index_type), code.pointer("int64")
    blocks, end = code.variable(0), code.variable(0)
    with code.repeat() as every_block:
        top = end.value
        every_block.break_if(top >= pattern.rows)
        limit, end.value = minimum(top + largest, pattern.rows), top + 1
        for row in code.loop(top + 1, limit):
            code.loops[-1].break_if(~pattern.has_twin(row - 1))
            end.value = row + 1
        with code.when(end.value.equals(top + 1)):
            for row in code.loop(top + 1, limit):
                joining = code.loops[-1]
                joining.break_if(pattern.has_twin(row))
                for member in code.loop(top, row + 1):
                    joining.break_if(~pattern.stores_all(member, top, row))
                end.value = row + 1
        sizes[blocks.value] = end.value - top
        blocks.value += 1
    return blocks.value
