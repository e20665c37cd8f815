"""Stencil products on the CPU, a chunk of points along x at a time.

Terms that act entry by entry are summed in registers, with masks where a term ends inside the
chunk. Terms of blocks are then added point by point. The terms are a table, so one kernel serves
every stencil of a block size.
"""

import array
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from petsctorch.codegen.cpu import interleaving
from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import INDEX, Index, Kind, Value, maximum, minimum, where
from petsctorch.kernels.arguments import TYPE_NAMES
from petsctorch.kernels.coefficients import FULL_KIND, Term
from petsctorch.kernels.small.cpu_columns import (
    LARGEST_UNROLLED,
    Column,
    Columns,
    pieces,
    times,
    transpose_times,
)
from petsctorch.kernels.stencil import _cpu_entries

# Long rows are cut into runs, which threads share, and whose results stay in the cache.
_RUN_ENTRIES = 1 << 12
# Fewer sums would wait for each other.
_LEAST_VECTORS = 4

# How a coefficient lies in memory. The first four act entry by entry, and "one" is along x.
_FORMS = range(7)
_ONE_NUMBER, _ONE_DIAGONAL, _NUMBERS, _DIAGONALS, _BY_ROWS, _BY_COLUMNS, _STRIDED = _FORMS

# The columns of a plan's table. Addresses and offsets are those of the result's point (0, 0, 0),
# and they and the steps along z and y are in bytes.
_WIDTH = 18
_Z0, _Y0, _X0, _Z1, _Y1, _X1, _ADDRESS, _STEP_Z, _STEP_Y = range(9)
_STEP_X, _STEP_ROW, _STEP_COLUMN, _IS_FULL, _SOURCE, _OFFSET, _SOURCE_Z, _SOURCE_Y = range(9, 17)
# In a row's own copy of the table, `_ADDRESS` and this one are those of the row's point 0.
_INPUT = 17


class Plan(NamedTuple):
    table: Tensor  # for each form, the number of terms up to its last; then the terms, by form
    terms: Sequence[Term]  # keeps the addresses in the table good


def _form(n: int, is_full: bool, point: int, row: int, column: int) -> int:
    """Classify a coefficient by its steps."""
    if is_full:
        return {(n, 1): _BY_ROWS, (1, n): _BY_COLUMNS}.get((row, column), _STRIDED)
    forms = {(0, 0): _ONE_NUMBER, (0, 1): _ONE_DIAGONAL, (1, 0): _NUMBERS, (n, 1): _DIAGONALS}
    return forms.get((point, row), _STRIDED)


def prepare(terms: Sequence[Term], sources: Sequence[tuple[int, ...]]) -> Plan | _cpu_entries.Plan:
    if terms and terms[0].entry:
        return _cpu_entries.prepare(terms, sources)
    by_form: list[list[int]] = [[] for _ in _FORMS]
    for term in terms:
        coefficient, (_, ny, nx, n) = term.coefficient, sources[term.source]
        strides = zip(coefficient.stride(), coefficient.shape, strict=True)
        z, y, x, row, column = ([step * (extent > 1) for step, extent in strides] + [0, 0])[:5]
        is_full, size = coefficient.ndim == 3 + FULL_KIND and n > 1, coefficient.element_size()
        (z0, y0, x0), (from_z, from_y, from_x) = term.target, term.origin
        address = coefficient.data_ptr() - (z0 * z + y0 * y + x0 * x) * size
        offset = (((from_z - z0) * ny + from_y - y0) * nx + from_x - x0) * n * size
        by_form[_form(n, is_full, x, row, column)] += [
            *(*term.target, *(span.stop for span in term.box(term.target))),
            *(address, z * size, y * size, x, row, column, is_full),
            *(term.source, offset, ny * nx * n * size, nx * n * size, 0),
        ]
    ends = [sum(map(len, by_form[: form + 1])) // _WIDTH for form in _FORMS]
    table = ends + [entry for rows in by_form for entry in rows]
    return Plan(torch.tensor(table, dtype=torch.int64, device="cpu"), terms)


def multiply(plan: Plan | _cpu_entries.Plan, sources: Sequence[Tensor], out: Tensor) -> None:
    if isinstance(plan, _cpu_entries.Plan):
        _cpu_entries.multiply(plan, sources, out)
        return
    nz, ny, nx, n = out.shape
    dtype = TYPE_NAMES[out.dtype]
    chunk, run = _chunk_and_run(dtype, n, nx)
    addresses = array.array("q", map(Tensor.data_ptr, sources))
    run_split(
        _multiply(dtype, n, chunk),
        nz * ny * -(-nx // run),
        out.nbytes * (len(plan.terms) + n) // 2,
        *(plan.table.data_ptr(), addresses.buffer_info()[0], out.data_ptr(), ny, nx, run),
    )


@functools.lru_cache
def _chunk_and_run(dtype: str, n: int, nx: int) -> tuple[int, int]:
    """Return the points of a chunk, which fill whole vectors if the row is long, and of a run."""
    width, chunk = Kind.native(dtype).width, 1
    if n <= LARGEST_UNROLLED and nx > 2:
        chunk = width // math.gcd(width, n)
        while chunk * n < _LEAST_VECTORS * width and chunk < nx:
            chunk *= 2
    return chunk, max(1, _RUN_ENTRIES // (n * chunk)) * chunk


class _Row(NamedTuple):
    """The terms that reach a run, cut to it: those of form f are `ends[f]` to `ends[f + 1]`."""

    terms: Tile
    ends: list[Index]
    out: Pointer  # the row's point 0
    n: int

    def terms_of(self, form: int) -> Iterator[tuple[Tile, Pointer, Pointer]]:
        """Loop over terms, with their coefficients and their inputs."""
        for number in self.out.code.loop(self.ends[form], self.ends[form + 1]):
            term = self.terms.row(number)
            a, x = (Pointer.at(term[at], self.out.dtype) for at in (_ADDRESS, _INPUT))
            yield term, a, x


@traced
def _multiply(code: Code, dtype: str, n: int, chunk: int) -> None:
    """Take runs `first` to `last`, counted with y fastest, then x, then z."""
    first, last = code.integers(2)
    table, sources, out = code.pointer("int64"), code.pointer("int64"), code.pointer(dtype)
    ny, nx, run = code.integers(3)
    code.unrolled = n <= LARGEST_UNROLLED
    runs, terms = (nx + run - 1) // run, code.tile(INDEX, table[_STRIDED], _WIDTH)
    index = code.variable(first)
    with code.repeat() as bands:
        bands.break_if(index.value >= last)
        z, start, y0 = index.value // ny // runs, index.value // ny % runs * run, index.value % ny
        stop = minimum(start + run, nx)
        ends, y1 = _select_terms(code, table, sources, terms, z, y0, start, stop)
        y1 = minimum(minimum(y1, ny), y0 + last - index.value)
        # The wait for one term's blocks hides the other work. Several are read faster run by run.
        interleaved = code.value(ends[-1] - ends[_BY_ROWS]) <= 1
        for y in code.loop(y0, y1):
            row = _Row(terms, ends, out + (z * ny + y) * nx * n, n)
            for at in code.loop(start, stop, chunk):
                _set_chunk(code, row, at, stop, chunk)
                with code.when(interleaved | (at + chunk >= stop)):
                    _add_blocks(code, row, where(interleaved, at, start), at + chunk)
            for number in code.loop(0, ends[-1]):
                terms[number, _ADDRESS] += terms[number, _STEP_Y]
                terms[number, _INPUT] += terms[number, _SOURCE_Y]
        index.value += y1 - y0


def _select_terms(
    code: Code,
    table: Pointer,
    sources: Pointer,
    selected: Tile,
    z: Value,
    y: Value,
    start: Value,
    stop: Value,
) -> tuple[list[Index], Value]:
    """Copy the terms that reach a run. Return `_Row.ends`, and the y at which they may change."""
    count, until = code.variable(0), code.variable(1 << 62)
    ends, number = code.tile(INDEX, len(_FORMS)), code.variable(0)
    for form in code.loop(0, len(_FORMS)):
        for each in code.loop(number.value, table[form]):
            term = table + len(_FORMS) + each * _WIDTH
            low, high = maximum(term[_X0], start), minimum(term[_X1], stop)
            missed = (z < term[_Z0]) | (z >= term[_Z1]) | (y >= term[_Y1]) | (low >= high)
            code.loops[-1].continue_if(missed)
            until.value = minimum(until.value, where(y < term[_Y0], term[_Y0], term[_Y1]))
            code.loops[-1].continue_if(y < term[_Y0])
            copy = selected.row(count.value)
            for column in (_STEP_Y, _STEP_X, _STEP_ROW, _STEP_COLUMN, _IS_FULL, _SOURCE_Y):
                copy[column] = term[column]
            copy[_X0], copy[_X1] = low, high
            copy[_ADDRESS] = term[_ADDRESS] + z * term[_STEP_Z] + y * term[_STEP_Y]
            offset = term[_OFFSET] + z * term[_SOURCE_Z] + y * term[_SOURCE_Y]
            copy[_INPUT] = sources[term[_SOURCE]] + offset
            count.value += 1
        number.value, ends[form] = table[form], count.value
    return [0, *(ends[form] for form in _FORMS)], until.value


def _set_chunk(code: Code, row: _Row, at: Value, stop: Value, chunk: int) -> None:
    """Set the points from `at` on to the sum of the terms that act entry by entry."""
    n, dtype = row.n, row.out.dtype
    parts, total = pieces(chunk * n, dtype), Columns.scratch(code, chunk * n, dtype)
    total[0] = 0

    def cases(low: Value, high: Value) -> Iterator["_Window"]:
        whole = (low <= at) & (at + chunk <= high)
        for is_whole in code.either(whole):
            if is_whole or chunk > 1:
                with code.when(is_whole or (low < at + chunk) & (at < high)):
                    yield _Window(code, None if is_whole else (low - at, high - at))

    for form in (_ONE_NUMBER, _ONE_DIAGONAL, _NUMBERS, _DIAGONALS)[:: 1 if n > 1 else 2]:
        for term, a, x in row.terms_of(form):
            interleaving.prefetch(x + at * n, n, range(n), chunk)
            if form in (_NUMBERS, _DIAGONALS):
                each = n if form == _DIAGONALS else 1
                interleaving.prefetch(a + at * each, each, range(each), chunk)
            for window in cases(term[_X0], term[_X1]):
                weights = _weights(form, a, at, n, chunk, window)
                for (top, kind), weight in zip(parts, weights.parts, strict=True):
                    live, before = window.mask(top, kind, n), total.pointer.load(top, kind)
                    after = before + weight * (x + at * n).load(top, kind, live)
                    total.pointer.store(top, after if live is None else where(live, after, before))
    interleaving.prefetch(row.out + at * n, n, range(n), chunk)
    for window in cases(at, stop):
        for (top, kind), part in zip(parts, total[0].parts, strict=True):
            (row.out + at * n).store(top, part, window.mask(top, kind, n))


class _Window(NamedTuple):
    """The points of a chunk that a term reaches, or None for all."""

    code: Code
    points: tuple[Value, Value] | None

    def mask(self, top: int, kind: Kind, per_point: int) -> Value | None:
        """Say which entries from `top` on belong to those points."""
        if self.points is None:
            return None
        entries = (self.code.lane_numbers(kind.width) + top).to("int32")
        low, high = ((point * per_point).to("int32") for point in self.points)
        return (entries >= low) & (entries < high)


def _weights(form: int, a: Pointer, at: Value, n: int, chunk: int, window: _Window) -> Column:
    """Return the number that multiplies each entry of a chunk."""
    parts = pieces(chunk * n, a.dtype)
    if form == _ONE_NUMBER or (form == _NUMBERS and chunk == 1):
        return Column([a[0 if form == _ONE_NUMBER else at]] * len(parts))
    if form == _ONE_DIAGONAL and chunk == 1:
        return Columns(a, n)[0]
    if form == _DIAGONALS or n == 1:
        return Column(
            (a + at * n).load(top, kind, window.mask(top, kind, n)) for top, kind in parts
        )
    entries = [range(top, top + kind.width) for top, kind in parts]
    if form == _ONE_DIAGONAL:
        diagonal = a.load(0, Kind(a.dtype, n))
        return Column(diagonal.shuffled([entry % n for entry in each]) for each in entries)
    kind = Kind(a.dtype, chunk)
    numbers = a.load(at, kind, window.mask(0, kind, 1))
    return Column(numbers.shuffled([entry // n for entry in each]) for each in entries)


def _add_blocks(code: Code, row: _Row, start: Value, stop: Value) -> None:
    """Add to some points the terms of full blocks, and those whose memory has gaps."""
    n, out = row.n, Columns(row.out, row.n)

    def points_of(term: Tile) -> Iterator[Value]:
        return code.loop(maximum(term[_X0], start), minimum(term[_X1], stop))

    for form in (_BY_ROWS, _BY_COLUMNS) if n > 1 else ():
        for term, a, inputs in row.terms_of(form):
            step = term[_STEP_X]
            for point in points_of(term):
                block, x = Columns(a + point * step, n), Columns(inputs + point * n, n)
                if 2 < n < LARGEST_UNROLLED:
                    block.prefetch(n)
                out[point] += transpose_times(block, x[0]) if form == _BY_ROWS else times(block, x)
    for term, a, inputs in row.terms_of(_STRIDED):
        is_full = term[_IS_FULL] > 0
        for point in points_of(term):
            for i in code.loop(0, n):
                entries = a + point * term[_STEP_X] + i * term[_STEP_ROW]
                for j in code.loop(where(is_full, 0, i), where(is_full, n, i + 1)):
                    row.out[point * n + i] += (
                        entries[j * term[_STEP_COLUMN]] * inputs[point * n + j]
                    )
