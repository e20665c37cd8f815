"""Read compressed rows into an Operator, in one pass over them."""

from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Index, Kind, Value, maximum, where
from petsctorch.kernels.arguments import TYPE_NAMES, address
from petsctorch.kernels.multigrid._operator import Operator
from petsctorch.kernels.multigrid._protocol import REACH, SIDE, SparsePart


def scatter(
    part: SparsePart, lines: range, planes: Tensor, operator: Operator, missed: Tensor
) -> None:
    space, links, sums = operator.space, operator.links.owned, operator.sums.owned
    n, b = operator.pattern.size, part.values.shape[1]
    index, given, stored = (TYPE_NAMES[each.dtype] for each in (part.starts, part.values, links))
    periods = (size * periodic for size, periodic in zip(space.sizes, space.periodic, strict=True))
    run_split(
        _scatter(index, given, stored, n > 1, b > 1, part.places is not None),
        len(lines),
        part.values.nbytes * len(lines) // (len(space.box[1]) * len(space.box[2])),
        *(lines.start, n, b, len(space.box[0]), len(space.box[1]), *periods),
        *(*links.stride()[:3], *sums.stride()[:3]),
        *map(address, (*part, planes, links, sums, missed)),
    )


@traced
def _scatter(
    code: Code, index: str, given: str, stored: str, is_system: bool, is_blocked: bool, mapped: bool
) -> None:
    """Finding an entry's offset takes divisions. But away from a line's ends, a point whose columns
    are those of the last one, moved on by a point, has the same offsets."""
    first, last, first_line, size, block_size, nx, ny = code.integers(7)
    periods, link_strides, sum_strides = code.integers(3), code.integers(3), code.integers(3)
    starts, columns, values = code.pointer(index), code.pointer(index), code.pointer(given)
    places, planes = code.pointer("int64"), code.pointer("int64")
    links, sums, missed = code.pointer(stored), code.pointer("float64"), code.pointer("int64")
    n: Index = size if is_system else 1
    b: Index = block_size if is_blocked else 1
    rows_in_point: Index = size // b if is_system else 1
    lines = (first + first_line, last + first_line)

    most = code.variable(0)
    for point in code.loop(lines[0] * nx, lines[1] * nx):
        top = point * rows_in_point
        most.value = maximum(most.value, starts[top + rows_in_point] - starts[top])
    # For each of a point's entries: its number, and the address of its link's line and its sum's.
    numbers, link_lines, sum_lines = (code.scratch(most.value * b * b, "int64") for _ in range(3))
    nowhere, has_unknown = code.scratch(nx, "float64"), code.variable(False)

    def number_of(point: tuple[Value, ...], i: Index, column: Value, more: Index) -> Value:
        if mapped:
            *other, j = (places[column * 4 + at] for at in range(4))
        else:
            at, j = column * b // n, column * b % n
            other = [at % nx, at // nx % ny, at // nx // ny]
        number, is_far = code.value(0), code.value(False)
        for there, here, period in reversed(list(zip(other, point, periods, strict=True))):
            steps = there - here
            steps += where(steps * 2 > period, -period, where(steps * 2 < -period, period, 0))
            number, is_far = number * SIDE + steps + REACH, is_far | (abs(steps) > REACH)
        return where(is_far, code.value(SIDE**3) * n * n, (number * n + i) * n + j + more)

    def find_places(point: tuple[Value, ...], top: Value) -> None:
        _, y, z = point
        has_unknown.value = False
        for row in code.span(0, rows_in_point):
            for entry in code.loop(starts[top + row], starts[top + row + 1]):
                for within in code.span(0, b * b):
                    slot = (entry - starts[top]) * b * b + within
                    j, i = code.value(within) // b, code.value(within) % b
                    number = number_of(point, i + row * b, columns[entry], j)
                    link, total = planes[2 * number], planes[2 * number + 1]
                    numbers[slot] = where(total < 0, number, -1)
                    has_unknown.value |= total < 0
                    for table, array, plane, (apart, in_z, in_y) in (
                        (link_lines, links, link, link_strides),
                        (sum_lines, sums, total, sum_strides),
                    ):
                        line = array + (plane * apart + z * in_z + y * in_y)
                        table[slot] = where(plane < 0, nowhere.address, line.address)

    def follows_last(top: Value, begin: Value, count: Value) -> Value:
        differs, kind = code.variable(False), Kind(index, 8)
        for row in code.span(0, rows_in_point):
            differs.value |= (starts[top + row] - starts[top + row - rows_in_point]).differs(count)
        with code.when(~differs.value):
            for at in code.loop(0, count, kind.width):
                live = code.lane_numbers(kind.width) < count - at
                now, before = ((columns + begin - back).load(at, kind, live) for back in (0, count))
                differs.value |= ((now - before).differs(rows_in_point) & live).any()
        return ~differs.value

    for line in code.loop(*lines):
        y, z = line % ny, line // ny
        for x in code.loop(0, nx):
            top = (line * nx + x) * rows_in_point
            begin, count = starts[top], starts[top + rows_in_point] - starts[top]
            is_known = code.variable(False)
            with code.when((x > REACH) & (x < nx - REACH) & (not mapped)):
                is_known.value = follows_last(top, begin, count)
            with code.when(~is_known.value & (count > 0), likely=False):
                find_places((x, y, z), top)
            own, total = values + begin * b * b, code.variable(0.0)
            for slot in code.loop(0, count * b * b):
                Pointer.at(link_lines[slot], stored)[x] = own[slot]
                if is_system:
                    Pointer.at(sum_lines[slot], "float64")[x] += own[slot].to("float64")
                else:  # If an entry is unknown and not zero, all is read again anyway.
                    total.value += own[slot].to("float64")
            if not is_system:
                sums[z * sum_strides[1] + y * sum_strides[2] + x] += total.value
            with code.when(has_unknown.value):
                for slot in code.loop(0, count * b * b):
                    with code.when((numbers[slot] >= 0) & own[slot].differs(0), likely=False):
                        missed[numbers[slot]] = 1 + line * nx + x
