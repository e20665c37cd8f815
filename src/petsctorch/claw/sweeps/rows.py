"""The CPU's kernel: all stages in one pass over a tile, a row at a time, with x in the lanes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from petsctorch.claw.sweeps.rings import LANES, Layout, Ring
from petsctorch.claw.sweeps.stages import PEAK, STORED, Schedule, Stage
from petsctorch.claw.sweeps.stencil import RESULT, Margins
from petsctorch.codegen.cpu import interleaving
from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.emitter import Array, Emitter
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer
from petsctorch.codegen.cpu.values import Index, Kind, Value, maximum, minimum, where
from petsctorch.codegen.program import CONSTANTS

_VECTOR = Kind("float64", LANES)
_ENTRIES_IN_A_LINE = 8


class _Rows(NamedTuple):
    """An array of a program: each entry is at some distance from the start of one of these rows."""

    starts: tuple[Pointer, ...]
    places: tuple[tuple[int, int], ...]

    def moved(self, cells: Index) -> "_Rows":
        return self._replace(starts=tuple(start + cells for start in self.starts))

    def __getitem__(self, place: int) -> Value:  # type: ignore[override]
        row, distance = self.places[place]
        return self.starts[row].load(distance, _VECTOR)

    def __setitem__(self, place: int, value: Value) -> None:
        row, distance = self.places[place]
        self.starts[row].store(distance, value.to(_VECTOR))


class _Global(NamedTuple):
    """q, aux or the result: the box's first cell, and the (x, y, z) strides."""

    corner: Pointer
    strides: tuple[int, Value, Value]

    def distance(self, offset: Sequence[Index]) -> Index:
        return (
            offset[0] * self.strides[0] + offset[1] * self.strides[1] + offset[2] * self.strides[2]
        )

    def at(self, cell: Sequence[Index]) -> Pointer:
        return self.corner + self.distance(cell)


@traced
def over_tiles(code: Code, schedule: Schedule, sizes: tuple[int, ...]) -> Value:
    """Take a range of tiles, the extents of the box and of a tile, the constants and the numbers.

    Then come the sources and the result, whose cells have `sizes` entries: each as the address of
    the box, and its strides along y and z. Returns the bits of the largest peak.
    """
    first, last = code.integers(2)
    extent, tile = code.integers(3), code.integers(3)
    kernel = _Kernel(code, schedule, sizes)
    for number in code.loop(first, last):
        corner, own = [], []
        for whole, size in zip(extent, tile, strict=True):
            count = (whole + size - 1) // size
            corner.append(number % count * size)
            own.append(minimum(size, whole - corner[-1]))
            number //= count
        kernel.sweep(corner, own)
    peak, *lanes = kernel.peak.value.lanes()
    for lane in lanes:
        peak = maximum(peak, lane)
    return peak.bits_as("int64")


class _Kernel:
    """Position 0 in the rows of all rings is the first cell along x that any stage reads."""

    def __init__(self, code: Code, schedule: Schedule, sizes: Sequence[int]) -> None:
        self._code, self._schedule, self._layout = code, schedule, Layout(schedule)
        self._origin = schedule.reach.lower[0]
        constants = code.pointer("float64")
        numbers = {name: code.scratch(1, "float64") for name in schedule.numbers}
        for number in numbers.values():
            number[0] = code.real()
        names = [*(name for name, _ in schedule.sources), RESULT]
        self._globals = {
            name: _Global(code.pointer("float64"), (size, code.integer(), code.integer()))
            for name, size in zip(names, sizes, strict=True)
        }
        self._workspace = code.scratch(self._layout.size, "float64")
        self.peak = code.variable(0.0, _VECTOR)
        self._emitters: dict[str, tuple[Emitter, dict[str, Array]]] = {}
        for stage in schedule.stages:
            shared: dict[str, Array] = {CONSTANTS: constants, **numbers}
            emit = Emitter(code, stage.program, _VECTOR, list(shared))
            emit.prepare(shared)
            self._emitters[stage.name] = emit, shared
            constants += len(stage.program.constants)

    def sweep(self, corner: list[Value], extent: list[Value]) -> None:
        code, layout = self._code, self._layout
        halo, self._width = self._schedule.reach.widths(), extent[0]
        inner, outer = layout.inner, layout.outer
        longest = max(self._schedule.stages, key=lambda stage: len(stage.program.steps))
        for plane in code.loop(-halo[outer], extent[outer]):
            for row in code.loop(-halo[inner], extent[inner]):
                self._step = (plane + halo[outer]) * layout.rows + row + halo[inner]
                self._place: dict[int, Index] = {0: 0, inner: row, outer: plane}
                cell = [corner[axis] + self._place[axis] for axis in range(3)]
                coming = {}
                for name, margins in self._schedule.sources:
                    array = self._globals[name]
                    source = array.at(cell) + array.distance((self._origin, *margins.upper[1:]))
                    coming[name] = source + array.strides[inner]
                    with self._once_within(margins):
                        self._load(name, source, margins)
                for stage in self._schedule.stages:
                    with self._once_within(stage.margins):
                        self._compute(stage, coming if stage is longest else {})
                with self._once_within(Margins()):
                    self._store(cell)

    @contextmanager
    def _once_within(self, margins: Margins) -> Iterator[None]:
        """Write work that starts when the row that it runs ahead on has entered its box."""
        _, y, z = (self._code.value(self._place[a]) >= -n for a, n in enumerate(margins.widths()))
        with self._code.when(y & z):
            yield

    def _rows(self, entries: Sequence[tuple[str, int, int, int]]) -> _Rows:
        """Find (field, entry, age, offset along x)."""
        rows: dict[tuple[Ring, int], int] = {}
        places, pitch = [], self._layout.pitch
        for field, entry, age, offset in entries:
            ring, at = self._layout.homes[field, entry]
            places.append((rows.setdefault((ring, age), len(rows)), at * pitch + offset))
        starts = (
            self._workspace + (ring.start + (self._step - age) % ring.depth * ring.size) * pitch
            for ring, age in rows
        )
        return _Rows(tuple(starts), tuple(places))

    def _runs(self, cells: Value) -> Iterator[tuple[Value, tuple[Index, Index] | None]]:
        """Write a body for whole vectors of cells, and again with the lanes of those left over."""
        rest = cells % LANES
        for position in self._code.loop(0, cells - rest, LANES):
            yield position, None
        with self._code.when(rest > 0):
            yield cells - rest, (0, rest)

    def _load(self, name: str, source: Pointer, margins: Margins) -> None:
        size = self._globals[name].strides[0]
        entries = [entry for entry in range(size) if (name, entry) in self._layout.homes]
        rows = self._rows([(name, entry, 0, 0) for entry in entries])
        first, positions = entries[0], [entry - entries[0] for entry in entries]
        for x, live in self._runs(self._width + (margins.upper[0] - self._origin)):
            vectors = interleaving.loaded(source + (x * size + first), size, positions, LANES, live)
            for place, vector in enumerate(vectors):
                rows.moved(x)[place] = vector

    def _store(self, cell: Sequence[Index]) -> None:
        target, size = self._globals[RESULT].at(cell), self._globals[RESULT].strides[0]
        rows = self._rows([(RESULT, entry, 0, -self._origin) for entry in range(size)])
        for x, live in self._runs(self._width):
            own: Array = rows.moved(x)
            vectors = [own[entry] for entry in range(size)]
            interleaving.store(target + x * size, size, range(size), vectors, live)

    def _compute(self, stage: Stage, coming: dict[str, Pointer]) -> None:
        """The sources' `coming` rows are fetched meanwhile."""
        code, age = self._code, self._layout.age
        emit, shared = self._emitters[stage.name]
        arrays = {
            field: self._rows([(field, r.entry, age(stage, r), r.offset[0]) for r in reads])
            for field, reads in stage.reads
        }
        arrays[STORED] = self._rows([(stage.name, entry, 0, 0) for entry in range(stage.size)])
        start = stage.margins.lower[0] - self._origin
        stop = self._width + (stage.margins.upper[0] - self._origin)
        peak = code.tile(_VECTOR, 1)
        for x in code.loop(start - start % LANES, stop, LANES):
            for name, row in coming.items():
                size = self._globals[name].strides[0]
                for line in range(0, size * LANES, _ENTRIES_IN_A_LINE):
                    row.prefetch(x * size + line)
            emit({**shared, **{name: rows.moved(x) for name, rows in arrays.items()}, PEAK: peak})
            if PEAK in stage.program.outputs:
                cells = code.lane_numbers(LANES) + x
                counted = where((cells >= start) & (cells < stop), peak[0], 0.0)
                self.peak.value = maximum(self.peak.value, counted)
