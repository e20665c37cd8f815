"""The CPU kernel that runs a program at every point of a box, with a run along x in each vector."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from petsctorch.codegen.boxwise import Argument
from petsctorch.codegen.cpu import interleaving
from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.emitter import Array, Emitter
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.processor import VECTOR_BYTES
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Index, Kind, Value, maximum, minimum, where
from petsctorch.codegen.program import CONSTANTS, FLAG, Program
from petsctorch.codegen.streams import Box, Plan

# A box of fewer points stays in the cache, and gets a kernel that is quick to compile.
_LARGE_BOX = 1 << 14
# AVX-512 masks any move cheaply, so one body may serve whole vectors and the ends of rows. A short
# program is still 1.5 times as fast without masks.
_MASKS_ARE_CHEAP, _MOST_STEPS_UNMASKED = VECTOR_BYTES == 64, 300
# In a wave most data are cached, and the processor itself fetches the rest of so many streams.
# Then instructions count, so each turn of the loop takes a whole cache line.
_FEW_STREAMS, _CACHE_LINE = 12, 64
# Rows up to this long are fetched a whole number of them ahead, which leaps over any gaps.
_LONGEST_ROW_AHEAD = 2048
# So many rows of one or two points are worth a kernel of their own, with no vectors.
_MANY_ROWS = 500
# In a row of so many vectors, one more is a fair price for stores that cross no cache line.
_LONG_ROW = 32
# A stream of more entries moves in a loop, since its shuffles would be slow to compile.
_MOST_UNROLLED = 32

# They serve small boxes too, which spares Multigrid's coarse levels a second compilation.
_of_large_boxes: dict[tuple[Program, Plan, int], Callable[..., int]] = {}


class _Runner:
    def __init__(self, program: Program, plan: Plan, box: Box, constants: torch.Tensor) -> None:
        self._program, self._plan, self._box = program, plan, box
        nz, ny, nx = box.shape
        self._held = table, _ = array.array("q", box.table()), constants
        self._fixed = table.buffer_info()[0], constants.data_ptr()
        entries = sum(len(stream.places) for stream in plan.reads + plan.writes)
        self._rows, self._work_in_row = nz * ny, nx * (4 * entries + len(program.steps))
        self._has_flag = FLAG in program.outputs
        self._kernels: dict[bool, tuple[Callable[..., int], int]] = {}

    def _kernel(self, *, in_wave: bool) -> tuple[Callable[..., int], int]:
        """Return the compiled kernel, and how many of its vectors cover a row."""
        if in_wave not in self._kernels:
            plan, (nz, ny, nx) = self._plan, self._box.shape
            native = Kind.native(plan.dtype)
            width = 1 if nx <= 2 and nz * ny >= _MANY_ROWS else native.width
            is_large = nz * ny * nx >= _LARGE_BOX
            is_short = len(self._program.steps) <= _MOST_STEPS_UNMASKED
            fetched = self._box.leaders(plan) if is_large and width > 1 else ()
            if in_wave and 0 < len(fetched) <= _FEW_STREAMS:
                width, fetched = _CACHE_LINE // native.itemsize, ()
            always_masks = _MASKS_ARE_CHEAP and not (is_large and is_short)
            kernel = None if is_large else _of_large_boxes.get((self._program, plan, width))
            kernel = kernel or over_box(self._program, plan, width, always_masks, fetched)
            if is_large:
                _of_large_boxes[self._program, plan, width] = kernel
            self._kernels[in_wave] = kernel, -(-nx // width)
        return self._kernels[in_wave]

    def _addresses(self, arguments: Sequence[Argument]) -> list[float]:
        given = (each if type(each) is float else each.data_ptr() for each in arguments)  # type: ignore[union-attr]
        return [*self._fixed, *given]

    def __call__(self, arguments: Sequence[Argument], _: torch.Tensor | None) -> bool:
        (kernel, in_row), given = self._kernel(in_wave=False), self._addresses(arguments)
        count, work = self._rows * in_row, self._rows * self._work_in_row
        if not self._has_flag:
            run_split(kernel, count, work, *given)
            return False
        flagged: list[int] = []
        run_split(lambda *share: flagged.append(kernel(*share, *given)), count, work)
        return any(flagged)

    def on_rows(self, rows: range, arguments: Sequence[Argument]) -> Callable[[], None]:
        """Return the kernel for some rows of a wave, which keeps all that it reads alive."""
        (kernel, in_row), given = self._kernel(in_wave=True), self._addresses(arguments)
        start = rows.start * in_row

        def run_share(first: int, last: int, _: object = (self, arguments)) -> None:
            kernel(start + first, start + last, *given)

        work = len(rows) * self._work_in_row
        return functools.partial(run_split, run_share, len(rows) * in_row, work)


runner = _Runner


class _Streams:
    """Moves a plan's streams. Those that are written wait in a tile until all has been read.

    Others are loaded where they are first needed, so that few vectors are alive at once.
    """

    def __init__(self, plan: Plan, width: int, fetched: tuple[int, ...]) -> None:
        self._plan, self._width, self._entries = plan, width, plan.entries()
        self._fetched = fetched
        self._streams = plan.reads + plan.writes
        self._long = {
            number
            for number, (_, _, positions) in enumerate(self._streams)
            if len(positions) > _MOST_UNROLLED
            and width > 1
            and positions == (*range(len(positions)),)
        }
        # Where each stream that passes through a tile begins there. FLAG comes first.
        self._slots: dict[int, int] = {}
        self.slots = [1, 0]
        for number, stream in enumerate(self._streams):
            if number >= len(plan.reads) or number in self._long:
                is_long = number in self._long
                self._slots[number] = self.slots[is_long]
                self.slots[is_long] += len(stream.places) + width * is_long

    def _located(self, run: "_Run", number: int) -> tuple[Pointer, int, tuple[int, ...]]:
        group, _, positions = self._streams[number]
        return run.starts[group] + run.offsets[number], self._plan.groups[group].step, positions

    def _part(self, run: "_Run", number: int) -> Tile:
        tile = run.long if number in self._long else run.short
        return Tile(tile.pointer + self._slots[number] * self._width, tile.kind)

    def begin(self, run: "_Run") -> None:
        for number in range(len(self._plan.reads)):
            if number in self._long:
                start, step, positions = self._located(run, number)
                interleaving.load_rows(
                    start, step, len(positions), self._part(run, number), run.live
                )

    def read(self, run: "_Run", name: str, place: int) -> Value:
        number, _, position = self._entries["read", name, place]
        if number in self._slots:
            return self._part(run, number)[position]
        found = run.offsets.code.once((self, number), lambda: self._load(run, number))
        return found[self._streams[number].positions.index(position)]

    def _load(self, run: "_Run", number: int) -> list[Value]:
        start, step, positions = self._located(run, number)
        if not step or self._width == 1:
            return [start[position] for position in positions]
        self._prefetch(run, number)
        return interleaving.loaded(start, step, positions, self._width, run.live)

    def _prefetch(self, run: "_Run", number: int) -> None:
        if number in self._fetched:
            start, step, positions = self._located(run, number)
            ahead = start + run.ahead[self._streams[number].group]
            interleaving.prefetch(ahead, max(step, 1), positions, self._width)

    def write(self, run: "_Run", name: str, place: int, value: Value) -> None:
        if name == FLAG:
            run.short[0] = value
        else:
            number, _, position = self._entries["write", name, place]
            self._part(run, number)[self._streams[number].positions.index(position)] = value

    def end(self, run: "_Run") -> None:
        for number in range(len(self._plan.reads), len(self._streams)):
            (start, step, positions), part = self._located(run, number), self._part(run, number)
            step = max(step, 1)  # A row of one point may have any.
            if number in self._long:
                interleaving.store_rows(start, step, len(positions), part, run.live)
            elif self._width > 1:
                self._prefetch(run, number)
                values = [part[at] for at in range(len(positions))]
                interleaving.store(start, step, positions, values, run.live)
            else:
                for at, position in enumerate(positions):
                    start.store(position, part[at])


class _Run(NamedTuple):
    """Some points along x: each group's first, and the lanes that hold any.

    The streams' offsets stay in memory, as there may be far more of them than registers.
    """

    starts: tuple[Pointer, ...]
    offsets: Pointer
    live: interleaving.Live
    # Only the first is indexed by constants alone, and so may live in registers.
    short: Tile
    long: Tile
    ahead: tuple[Value, ...] = ()  # how far each group prefetches


class _Array(NamedTuple):
    """An array of the program, on a run."""

    streams: _Streams
    run: _Run
    name: str

    def __getitem__(self, place: int) -> Value:  # type: ignore[override]
        return self.streams.read(self.run, self.name, place)

    def __setitem__(self, place: int, value: Value) -> None:
        self.streams.write(self.run, self.name, place, value)


@traced
def over_box(
    code: Code,
    program: Program,
    plan: Plan,
    width: int,
    always_masks: bool,
    fetched: tuple[int, ...],
) -> Value:
    """Take a range of vectors, the box's table, the constants, and the plan's arguments.

    It prefetches the streams in `fetched`, and returns whether any point was flagged.
    """
    kind, streams = Kind(plan.dtype, width), _Streams(plan, width, fetched)
    first, last = code.integers(2)
    offsets = code.pointer("int64")
    shared: dict[str, Array] = {CONSTANTS: code.pointer(plan.dtype)}
    dtypes, origins = {name: dtype for name, dtype, _ in plan.groups}, {}
    for name in plan.arguments:
        if name in plan.numbers:
            shared[name] = code.scratch(1, plan.dtype)
            shared[name][0] = code.real()
        else:
            origins[name] = code.pointer(dtypes[name])
    short, long = (code.tile(kind, slots) for slots in streams.slots)
    origin = _Run(tuple(origins[group.array] for group in plan.groups), offsets, None, short, long)
    for name in plan.shared:
        shared[name] = code.scratch(program.inputs[name], plan.dtype)
        for place in program.places_read[name]:
            shared[name][place] = streams.read(origin, name, place)
    emit = Emitter(code, program, kind, list(shared))
    emit.prepare(shared)
    is_flagged = code.variable(False)

    def compute(rows: list[Pointer], x: Value, *, masked: bool) -> None:
        starts = tuple(at + x * group.step for at, group in zip(rows, plan.groups, strict=True))
        live = (maximum(-x, 0), minimum(nx - x, width)) if masked else None
        run = origin._replace(starts=starts, live=live, ahead=tuple(ahead))
        streams.begin(run)
        names = [name for name in program.inputs | program.outputs if name not in shared]
        emit(shared | {name: _Array(streams, run, name) for name in names})
        streams.end(run)
        if FLAG in program.outputs:
            holds, lanes = run.short[0].differs(0), code.lane_numbers(width)
            holds = holds & (lanes >= live[0]) & (lanes < live[1]) if live else holds
            is_flagged.value |= holds.any()

    sizes = offsets + len(plan.reads + plan.writes)
    ny, nx, strides = sizes[1], sizes[2], sizes + 3
    ahead = []
    for group, (_, dtype, step) in enumerate(plan.groups):
        points = code.value(interleaving.points_ahead(step, dtype, width))
        down = where(ny > 1, strides[2 * group + 1], strides[2 * group])
        ahead.append(where(nx <= _LONGEST_ROW_AHEAD, (points + nx - 1) // nx * down, points * step))
    in_row = (nx + (width - 1)) // width
    z, y = code.variable(first // in_row // ny), code.variable(first // in_row % ny)
    for row in code.loop(first // in_row, (last + in_row - 1) // in_row):
        rows = [
            start + (z.value * strides[2 * group] + y.value * strides[2 * group + 1])
            for group, start in enumerate(origin.starts)
        ]
        lead = _lead(plan, rows, offsets, width, nx)
        begin = maximum(first - row * in_row, 0) * width - lead
        end = where(last < (row + 1) * in_row, (last - row * in_row) * width - lead, nx)
        if width == 1 or always_masks:
            for x in code.loop(begin, end, width):
                compute(rows, x, masked=width > 1)
        else:
            start = where(begin < 0, begin + width, begin)
            stop = start + maximum(minimum(end, nx) - start, 0) // width * width
            for x in code.loop(start, stop, width):
                compute(rows, x, masked=False)
            for is_tail in code.loop(where(begin < 0, 0, 1), where(stop < end, 2, 1)):
                compute(rows, where(is_tail > 0, stop, begin), masked=True)
        y.value += 1
        with code.when(y.value.equals(ny)):
            y.value = 0
            z.value += 1
    return is_flagged.value


def _lead(plan: Plan, rows: Sequence[Pointer], offsets: Pointer, width: int, nx: Value) -> Index:
    """Return how many points before a row its vectors start, to align the first output."""
    if width == 1 or not plan.writes:
        return 0
    group = plan.writes[0].group
    step, size = plan.groups[group].step, Kind(plan.groups[group].dtype).itemsize
    if step.bit_count() != 1:
        return 0
    address = (rows[group] + offsets[len(plan.reads)]).address
    return where(nx >= _LONG_ROW * width, address // (step * size) % width, 0)
