"""Read compressed rows into an Operator, in one pass over them."""

from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Index, Value, where
from petsctorch.kernels.arguments import TYPE_NAMES, address
from petsctorch.kernels.multigrid._operator import Operator
from petsctorch.kernels.multigrid._protocol import REACH, SIDE, SparsePart

# How many entries of the last point are remembered; a power of two.
_REMEMBERED = 1024


def scatter(
    part: SparsePart, lines: range, planes: Tensor, operator: Operator, missed: Tensor
) -> None:
    space, links, sums = operator.space, operator.links.owned, operator.sums.owned
    n, b = operator.pattern.size, part.values.shape[1]
    types = (TYPE_NAMES[each.dtype] for each in (part.starts, part.values, links))
    periods = (size * periodic for size, periodic in zip(space.sizes, space.periodic, strict=True))
    run_split(
        _scatter(*types, n > 1, b > 1, part.places is not None),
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
    """Finding an entry's offset takes divisions. But away from a line's ends, an entry with the
    same row and the same distance from the diagonal as in the last point has the same offset."""
    first, last, first_line, size, block_size, nx, ny = code.integers(7)
    periods, link_strides, sum_strides = code.integers(3), code.integers(3), code.integers(3)
    starts, columns, values = code.pointer(index), code.pointer(index), code.pointer(given)
    places, planes = code.pointer("int64"), code.pointer("int64")
    links, sums, missed = code.pointer(stored), code.pointer("float64"), code.pointer("int64")
    n: Index = size if is_system else 1
    b: Index = block_size if is_blocked else 1
    tags, numbers, link_places, sum_places = (code.scratch(_REMEMBERED, "int64") for _ in range(4))
    for slot in code.loop(0, _REMEMBERED):
        tags[slot] = -1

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

    era, rows_in_point = code.variable(0), n // b
    for line in code.loop(first + first_line, last + first_line):
        y, z = line % ny, line // ny
        line_links = links + (z * link_strides[1] + y * link_strides[2])
        line_sums = sums + (z * sum_strides[1] + y * sum_strides[2])
        for x in code.loop(0, nx):
            era.value += where((x <= REACH) | (x >= nx - REACH) | mapped, 1, 0)
            top = (line * nx + x) * rows_in_point
            first_entry = starts[top]
            for row in code.span(0, rows_in_point):
                for entry in code.loop(starts[top + row], starts[top + row + 1]):
                    column = columns[entry]
                    for j in code.span(0, b):
                        for i in code.span(0, b):
                            within = j * b + i
                            slot = ((entry - first_entry) * b * b + within) & (_REMEMBERED - 1)
                            tag = (((column - top) * b + j) * n + row * b + i) + (era.value << 40)
                            with code.when(tags[slot].differs(tag), likely=False):
                                number = number_of((x, y, z), row * b + i, column, j)
                                tags[slot], numbers[slot] = tag, number
                                link_places[slot] = planes[2 * number] * link_strides[0]
                                sum_places[slot] = planes[2 * number + 1] * sum_strides[0]
                            value = values[entry * b * b + within]
                            link, total = link_places[slot], sum_places[slot]
                            with code.when(link >= 0):
                                line_links[link + x] = value
                            for is_known in code.either(total >= 0):
                                if is_known:
                                    line_sums[total + x] += value.to("float64")
                                    continue
                                with code.when(value.differs(0), likely=False):
                                    missed[numbers[slot]] = 1 + line * nx + x
