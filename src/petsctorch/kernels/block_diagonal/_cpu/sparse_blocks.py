"""Copy diagonal blocks out of compressed sparse rows on the CPU."""

from typing import Literal

from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Index, Kind, Value, minimum
from petsctorch.kernels.arguments import TYPE_NAMES, address, unrolled_size
from petsctorch.kernels.block_diagonal._cpu.pattern import Pattern
from petsctorch.kernels.small.cpu_products import copy, fill, flat
from petsctorch.kernels.small.cpu_runs import prefetch

_ROWS_AHEAD = 32

# What the matrix stores: single entries, the very blocks that are wanted, or other blocks.
_Stored = Literal["entries", "wanted", "others"]


def read(starts: Tensor, columns: Tensor, values: Tensor, rows: Tensor | int, out: Tensor) -> None:
    count, size, _ = out.shape
    b = values.shape[1]
    first_row, listed = (rows, None) if isinstance(rows, int) else (0, rows.long().contiguous())
    aligned = b == size and listed is None and first_row % b == 0
    kernel = _read_blocks(
        "entries" if b == 1 else "wanted" if aligned else "others",
        TYPE_NAMES[values.dtype],
        TYPE_NAMES[starts.dtype],
        unrolled_size(size, count),
    )
    tensors = map(address, (starts, columns, values, listed, out))
    run_split(kernel, count, 4 * out.nbytes, size, b, first_row, len(starts) - 1, *tensors)


@traced
def _read_blocks(code: Code, stored: _Stored, dtype: str, index_type: str, known_size: int) -> None:
    first, last, size, stored_size, first_row = code.integers(5)
    pattern = Pattern(code, index_type)
    values, listed, outs = code.pointer(dtype), code.pointer("int64"), code.pointer(dtype)
    n, kind = known_size or size, Kind(dtype)
    b = {"entries": 1, "wanted": n, "others": stored_size}[stored]
    matrix = _Matrix(code, pattern, values, b)
    first_stored_row = first_row // b

    for block in code.loop(first, last):
        out = Tile(outs + block * n * n, kind, n)
        if stored == "wanted":
            matrix.read_block(first_stored_row + block, out)
            continue
        top = code.variable(first_row + block * n)
        with code.when(listed.address.differs(0)):
            top.value = listed[block]
        for i in code.loop(0, n):
            matrix.read_row(top.value + i, top.value, n, out.row(i))


class _Matrix:
    """Compressed rows of b × b blocks, each by columns, which are read in ascending order."""

    def __init__(self, code: Code, pattern: Pattern, values: Pointer, b: Index) -> None:
        self._code, self._pattern, self._values, self._b = code, pattern, values, b
        self._guess = code.variable(0)

    def read_block(self, row: Value, out: Tile) -> None:
        """Copy the stored block on the diagonal."""
        code, b = self._code, self._b
        place = self._find(row, row, b * b)
        for present in code.either(self._pattern.holds(row, place, row)):
            if not present:
                fill(code, flat(out), 0, b * b)
                continue
            for i in code.span(0, b):
                copy(code, self._block(place).row(i), out.row(i), b)

    def read_row(self, row: Value, left: Value, n: Index, out: Tile) -> None:
        """Copy n entries of a row of entries, from column `left` on."""
        code, b = self._code, self._b
        place = self._find(row // b, left // b, n)
        if not (isinstance(b, int) and b == 1):
            self._read_with_gaps(row, place, left, n, out)
            return
        for gapless in code.either(self._pattern.holds(row, place + n - 1, left + n - 1)):
            if not gapless:
                self._read_with_gaps(row, place, left, n, out)
            elif isinstance(n, int):
                out.pointer.store(0, self._values.load(place, Kind(out.kind.dtype, n)))
            else:
                copy(code, Tile(self._values + place, out.kind), out, n)

    def _read_with_gaps(self, row: Value, first: Value, left: Value, n: Index, out: Tile) -> None:
        code, b, pattern = self._code, self._b, self._pattern
        fill(code, out, 0, n)
        for place in code.loop(first, pattern.starts[row // b + 1]):
            corner = pattern.columns[place] * b - left
            code.loops[-1].break_if(corner >= n)
            for j in code.span(0, b):
                with code.when((corner + j >= 0) & (corner + j < n)):
                    out[corner + j] = self._block(place)[row % b, j]

    def _block(self, place: Value) -> Tile:
        b = self._b
        return Tile(self._values + place * b * b, Kind(self._values.dtype), b).transposed()

    def _find(self, row: Value, column: Value, wanted: Index) -> Value:
        """Most rows are laid out like the last, which also tells what a later row will need.

        The processor does not foresee a walk that skips most of each row.
        """
        starts = self._pattern.starts
        place = self._pattern.find(row, column, self._guess.value)
        self._guess.value = offset = place - starts[row]
        later = self._block(starts[minimum(row + _ROWS_AHEAD, self._pattern.rows)] + offset)
        prefetch(later.pointer, wanted)
        later.pointer.prefetch(wanted - 1)
        return place
