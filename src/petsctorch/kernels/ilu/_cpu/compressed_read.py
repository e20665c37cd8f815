"""The kernels that turn PETSc's compressed rows into `BlockRows`."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.values import Value, where
from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND, SCALAR_KIND
from petsctorch.kernels.ilu._cpu.compressed_rows import Rows
from petsctorch.kernels.small.cpu_columns import LARGEST_UNROLLED, Columns


@traced
def find_pattern(code: Code, index: str, group: int) -> None:
    """List each block row's block columns, ascending: those above start at `room` in `found`."""
    count, room = code.integers(2)
    starts, columns, counts, found, last_seen_in = (code.pointer(index) for _ in range(5))
    below, above = code.variable(0), code.variable(room)
    for row in code.loop(0, count):
        first_below, first_above = below.value, above.value
        last_seen_in[row] = row
        for k in code.loop(starts[row * group], starts[row * group + group]):
            column = columns[k] // group
            code.loops[-1].continue_if(last_seen_in[column].equals(row))
            last_seen_in[column] = row
            for is_below in code.either(column < row):
                first, end = (first_below, below) if is_below else (first_above, above)
                place = code.variable(end.value)
                with code.repeat() as insertion:
                    insertion.break_if(place.value <= first)
                    insertion.break_if(found[place.value - 1] < column)
                    found[place.value] = found[place.value - 1]
                    place.value -= 1
                found[place.value] = column
                end.value += 1
        counts[row], counts[count + row] = below.value - first_below, above.value - first_above


@traced
def copy_values(
    code: Code, dtype: str, index: str, n: int, kind: int, source_index: str, inner: int
) -> int:
    """Copy blocks of size `inner`. Return 0 as soon as a coupling is not of `kind`, or else 1."""
    rows, group = Rows(code, dtype, index, n, kind), n // inner
    starts, columns = code.pointer(source_index), code.pointer(source_index)
    values = Columns(code.pointer(dtype), inner)
    code.unrolled = inner <= LARGEST_UNROLLED
    for row in code.loop(0, rows.count):
        _clear(code, rows, row, whole_blocks_come=group == 1)
        misfit = _Misfit(code, dtype, inner, group)
        for part in code.loop(0, group):
            for k in code.loop(starts[row * group + part], starts[row * group + part + 1]):
                column, block = columns[k] // group, values.block(k)
                top, left = part * inner, (columns[k] - column * group) * inner
                if inner <= LARGEST_UNROLLED:
                    block.prefetch(inner)
                for is_own in code.either(column.equals(row)):
                    slot = row if is_own else rows.slot_of[column]
                    target = rows.diagonal.block(row) if is_own else rows.couplings[slot]
                    if is_own or kind == FULL_KIND:
                        for j in code.span(0, inner):
                            Columns(target.starting_at(left + j).pointer + top, inner)[0] = block[j]
                    else:
                        misfit.keep_diagonal(block, top, left, target, kind)
        code.return_if(misfit.found(), 0)
    return 1


def _clear(code: Code, rows: Rows, row: Value, whole_blocks_come: bool) -> None:
    """Note a row's slots, and zero what may get no value."""
    n, kind = rows.diagonal.n, rows.couplings.kind
    for j in code.loop(0, n):
        rows.diagonal.block(row)[j] = 0
    for slot in rows.slots(row):
        rows.slot_of[rows.columns[slot]] = slot
        if whole_blocks_come:
            continue
        if kind == SCALAR_KIND:
            rows.couplings[slot].pointer[0] = 0
        for j in code.loop(0, (0, 1, n)[kind]):
            rows.couplings[slot][j] = 0


class _Misfit:
    """What a row's couplings have that their kind cannot hold."""

    def __init__(self, code: Code, dtype: str, inner: int, group: int) -> None:
        self._code, self._group = code, group
        self._strays = Columns.scratch(code, inner, dtype)
        self._strays[0] = 0
        # A multiple of the identity has all the parts of its diagonal, or none.
        self._missing = code.variable(0)

    def keep_diagonal(
        self, block: Columns, top: Value, left: Value, target: Columns, kind: int
    ) -> None:
        """Copy what belongs to a coupling's diagonal from its part at (top, left)."""
        code, strays = self._code, self._strays
        for on_diagonal in code.either(top.equals(left)):
            if on_diagonal and kind == SCALAR_KIND:
                number = where(top.equals(0), block.entry(0), target.entry(0))
                target.pointer[0] = number
                parts = where(top.equals(0), self._group - 1, -1)
                self._missing.value += where(number.differs(0), parts, 0)
            for j in code.span(0, block.n):
                if not on_diagonal:
                    strays[0] += abs(block[j])
                elif kind == DIAGONAL_KIND:
                    target.pointer[top + j] = block.entry(j, j)
                    strays[0] += abs(block[j].with_entry(j, 0))
                else:
                    strays[0] += abs(block[j].with_entry(j, block.entry(j, j) - number))

    def found(self) -> Value:
        return self._strays[0].sum().differs(0) | self._missing.value.differs(0)
