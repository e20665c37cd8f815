"""The CPU kernel that runs a program at every point of a box, with a run along x in each vector."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from petsctorch.codegen.boxwise import Argument, Runner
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

# AVX-512 masks any move cheaply, so one body may serve whole vectors and the ends of rows. A short
# program that interleaves is still 1.5 times as fast without masks, which pays on a large box.
_MASKS_ARE_CHEAP = VECTOR_BYTES == 64
_MOST_STEPS_UNMASKED, _FEWEST_POINTS_UNMASKED = 200, 1 << 15
# So many rows of one or two points are worth a kernel of their own, with no vectors.
_MANY_ROWS = 500
# In a row of so many vectors, one more is a fair price for stores that cross no cache line.
_LONG_ROW = 32
# A stream of more entries moves in a loop, since its shuffles would be slow to compile.
_MOST_UNROLLED = 32


def runner(program: Program, plan: Plan, box: Box, constants: torch.Tensor) -> Runner:
    nz, ny, nx = box.shape
    width = 1 if nx <= 2 and nz * ny >= _MANY_ROWS else Kind.native(plan.dtype).width
    always_masks = _MASKS_ARE_CHEAP and not (
        len(program.steps) <= _MOST_STEPS_UNMASKED
        and any(group.step > 1 for group in plan.groups)
        and nz * ny * nx >= _FEWEST_POINTS_UNMASKED
    )
    kernel, table = over_box(program, plan, width, always_masks), array.array("q", box.table())
    count = nz * ny * -(-nx // width)
    entries = sum(len(stream.places) for stream in plan.reads + plan.writes)
    work = nz * ny * nx * (4 * entries + len(program.steps))
    has_flag = FLAG in program.outputs

    def run(arguments: Sequence[Argument], _: torch.Tensor | None) -> bool:
        given = [each if type(each) is float else each.data_ptr() for each in arguments]  # type: ignore[union-attr]
        fixed = table.buffer_info()[0], constants.data_ptr()
        if not has_flag:
            run_split(kernel, count, work, *fixed, *given)
            return False
        flagged: list[int] = []
        run_split(lambda *share: flagged.append(kernel(*share, *fixed, *given)), count, work)
        return any(flagged)

    return run


class _Streams:
    """Moves a plan's streams. Those that are written wait in a tile until all has been read.

    Others are loaded where they are first needed, so that few vectors are alive at once.
    """

    def __init__(self, plan: Plan, width: int) -> None:
        self._plan, self._width, self._entries = plan, width, plan.entries()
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
        interleaving.prefetch(
            start + run.ahead[self._streams[number].group], step, positions, self._width
        )
        return interleaving.loaded(start, step, positions, self._width, run.live)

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
                interleaving.prefetch(
                    start + run.ahead[self._streams[number].group], step, positions, self._width
                )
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
def over_box(code: Code, program: Program, plan: Plan, width: int, always_masks: bool) -> Value:
    """Take a range of vectors, the box's table, the constants, and the plan's arguments.

    Returns whether any point was flagged.
    """
    kind, streams = Kind(plan.dtype, width), _Streams(plan, width)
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

    def aheads(x: Value) -> tuple[Value, ...]:
        return tuple(where(x < turn, near, far) for turn, near, far in leaps)

    def compute(
        rows: Sequence[Pointer], x: Value, live: interleaving.Live, ahead: tuple[Value, ...]
    ) -> None:
        starts = tuple(at + x * group.step for at, group in zip(rows, plan.groups, strict=True))
        run = origin._replace(starts=starts, live=live, ahead=ahead)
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
    # Rows may have gaps between them, which a prefetch must leap over.
    leaps = []
    for group, (_, dtype, step) in enumerate(plan.groups):
        points, down = (
            code.value(interleaving.points_ahead(step, dtype, width)),
            strides[2 * group + 1],
        )
        down = where(ny > 1, down, strides[2 * group])
        near = points // nx * down + points % nx * step
        leaps.append((nx - points % nx, near, near + down - nx * step))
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
                live = maximum(-x, 0), minimum(nx - x, width)
                compute(rows, x, live if width > 1 else None, aheads(x))
        else:
            # Whole vectors get a loop of their own, which lasts while their prefetches stay alike.
            next_x = code.variable(begin)
            with code.repeat() as stretches:
                stretches.break_if((x := next_x.value) >= end)
                stop, ahead = where(x < 0, x, minimum(end, nx - (width - 1))), aheads(x)
                for turn, _, _ in leaps:
                    stop = where(x < turn, minimum(stop, turn), stop)
                for is_whole in code.either(x < stop):
                    if is_whole:
                        for each in code.loop(x, stop, width):
                            compute(rows, each, None, ahead)
                        next_x.value = x + (stop - x + (width - 1)) // width * width
                    else:
                        compute(rows, x, (maximum(-x, 0), minimum(nx - x, width)), ahead)
                        next_x.value = x + width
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
