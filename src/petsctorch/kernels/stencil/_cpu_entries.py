"""Products on the CPU with terms of single entries, with a run of points along x in each vector.

The entries that share a box and a source make a sparse block, and the kernel is compiled for the
patterns of those. Where the blocks lie is a table, so it serves every grid.
"""

import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from petsctorch.codegen.cpu import interleaving
from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Kind, Value, maximum, minimum
from petsctorch.kernels.arguments import TYPE_NAMES
from petsctorch.kernels.coefficients import Term

# For each entry of a block: its row, its column, and whether it varies along x.
Pattern = tuple[tuple[int, int, bool], ...]

# Long rows are cut into runs of so many points, which threads share.
_RUN = 1 << 12
_MOST_SCHEDULED = 100

# A block's line in the table: its box, its source's number, and then for the source and for each
# entry a place, which is that of the result's point (0, 0, 0), and steps along z and y, in bytes.
_Z0, _Y0, _X0, _Z1, _Y1, _X1, _SOURCE, _PLACES = range(8)
# Its line among those that reach a run: the range along x, and the addresses of the row's point 0.
_LOW, _HIGH, _INPUT, _ENTRIES = range(4)


class Plan(NamedTuple):
    patterns: tuple[Pattern, ...]
    table: "array.array[int]"  # the number of blocks of each pattern; then the blocks, by pattern
    terms: Sequence[Term]  # keeps the addresses in the table good


def prepare(terms: Sequence[Term], sources: Sequence[tuple[int, ...]]) -> Plan:
    blocks = defaultdict(list)
    for term in terms:
        blocks[term.target, term.coefficient.shape, term.source, term.origin].append(term)
    lines = defaultdict(list)
    for (target, shape, source, origin), own in blocks.items():
        (_, ny, nx, n), size = sources[source], own[0].coefficient.itemsize
        dz, dy, dx = (there - here for there, here in zip(origin, target, strict=True))
        line = [*target, *(at + extent for at, extent in zip(target, shape, strict=True)), source]
        line += (points * n * size for points in ((dz * ny + dy) * nx + dx, ny * nx, nx))
        pattern = []
        for term in sorted(own, key=lambda term: term.entry or ()):
            z, y, x = (step * size for step in term.coefficient.stride())
            assert term.entry is not None and x in (0, size), "entries lie in planes of their own"
            pattern.append((*term.entry, x > 0))
            before = target[0] * z + target[1] * y + target[2] * x
            line += term.coefficient.data_ptr() - before, z, y
        lines[tuple(pattern)].append(line)
    patterns = tuple(sorted(lines))
    table = [len(lines[pattern]) for pattern in patterns]
    table += (number for pattern in patterns for line in lines[pattern] for number in line)
    return Plan(patterns, array.array("q", table), terms)


def multiply(plan: Plan, sources: Sequence[Tensor], out: Tensor) -> None:
    nz, ny, nx, n = out.shape
    addresses = array.array("q", map(Tensor.data_ptr, sources))
    run_split(
        _multiply_entries(TYPE_NAMES[out.dtype], n, plan.patterns),
        nz * ny * -(-nx // _RUN),
        out.nbytes // n * (len(plan.terms) // 2 + 2 * n),
        *(*plan.table.buffer_info(), addresses.buffer_info()[0], out.data_ptr(), ny, nx),
    )


@traced
def _multiply_entries(code: Code, dtype: str, n: int, patterns: tuple[Pattern, ...]) -> None:
    """Take runs `first` to `last`, counted with x fastest."""
    first, last = code.integers(2)
    table, length = code.pointer("int64"), code.integer()
    sources, out = code.pointer("int64"), code.pointer(dtype)
    ny, nx = code.integers(2)
    code.is_scheduled = n + sum(map(len, patterns)) <= _MOST_SCHEDULED
    kind, runs = Kind.native(dtype), (nx + (_RUN - 1)) // _RUN
    selected, totals = code.scratch(length, "int64"), code.tile(kind, n)
    for run in code.loop(first, last):
        row, start = run // runs, run % runs * _RUN
        stop = minimum(start + _RUN, nx)
        ends = _select(code, table, patterns, sources, selected, row // ny, row % ny)
        for at in code.loop(start, stop, kind.width):
            for i in range(n):
                totals[i] = 0
            for pattern, begin, end in zip(patterns, ends, ends[1:], strict=False):
                for line in code.loop(begin, end, _ENTRIES + len(pattern)):
                    _add_block(code, selected + line, pattern, at, n, totals)
            interleaving.prefetch(out + (row * nx + at) * n, n, range(n), kind.width)
            for is_whole in code.either(at + kind.width <= stop):
                live = None if is_whole else (0, stop - at)
                results = [totals[i] for i in range(n)]
                interleaving.store(out + (row * nx + at) * n, n, range(n), results, live)


def _select(
    code: Code,
    table: Pointer,
    patterns: tuple[Pattern, ...],
    sources: Pointer,
    selected: Pointer,
    z: Value,
    y: Value,
) -> list[Value]:
    """List the blocks that reach a row. Return where those of each pattern begin, and the end."""
    used, begin = code.variable(0), code.value(len(patterns))
    ends = [used.value]
    for number, pattern in enumerate(patterns):
        width = _PLACES + 3 * (1 + len(pattern))
        end = begin + table[number] * width
        for at in code.loop(begin, end, width):
            line, copy = table + at, selected + used.value
            missed = (z < line[_Z0]) | (z >= line[_Z1]) | (y < line[_Y0]) | (y >= line[_Y1])
            code.loops[-1].continue_if(missed)
            copy[_LOW], copy[_HIGH] = line[_X0], line[_X1]
            for each in code.loop(0, 1 + len(pattern)):
                place = line + (_PLACES + 3 * each)
                copy[_INPUT + each] = place[0] + z * place[1] + y * place[2]
            copy[_INPUT] += sources[line[_SOURCE]]
            used.value += _ENTRIES + len(pattern)
        begin = end
        ends.append(used.value)
    return ends


def _add_block(
    code: Code, line: Pointer, pattern: Pattern, at: Value, n: int, totals: Tile
) -> None:
    kind, columns = totals.kind, sorted({column for _, column, _ in pattern})
    low, high = maximum(line[_LOW] - at, 0), minimum(line[_HIGH] - at, kind.width)
    code.loops[-1].continue_if(low >= high)
    for is_whole in code.either((high - low).equals(kind.width)):
        live, mask = None, None
        if not is_whole:
            lanes = code.lane_numbers(kind.width)
            live, mask = (low, high), (lanes >= low) & (lanes < high)
        inputs = Pointer.at(line[_INPUT], kind.dtype) + at * n
        interleaving.prefetch(inputs, n, columns, kind.width)
        x = dict(
            zip(columns, interleaving.loaded(inputs, n, columns, kind.width, live), strict=True)
        )
        for number, (row, column, varies) in enumerate(pattern):
            entry = Pointer.at(line[_ENTRIES + number], kind.dtype)
            if varies:
                interleaving.prefetch(entry + at, 1, [0], kind.width)
            totals[row] += (entry.load(at, kind, mask) if varies else entry[0]) * x[column]
