"""Describe strided views of a box: what a kernel is compiled for, and what it is told."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from petsctorch.codegen.program import FLAG, Program

Views = Mapping[str, Sequence[torch.Tensor | None]]
Triple = tuple[int, int, int]

DTYPES = {torch.float32: "float32", torch.float64: "float64"}


class Group(NamedTuple):
    """The views of one array that have the same strides, of which `step` is that along x."""

    array: str
    dtype: str
    step: int


class Stream(NamedTuple):
    """Entries of a group that lie within one step: their places, and distances from the first."""

    group: int
    places: tuple[int, ...]
    positions: tuple[int, ...]


class Plan(NamedTuple):
    """What does not depend on the size of a box. A kernel takes `arguments` in order.

    Those in `numbers` are floats, and those in `shared` are the same at every point.
    """

    dtype: str
    arguments: tuple[str, ...]
    numbers: tuple[str, ...]
    shared: tuple[str, ...]
    groups: tuple[Group, ...]
    reads: tuple[Stream, ...]
    writes: tuple[Stream, ...]

    def entries(self) -> dict[tuple[str, str, int], tuple[int, int, int]]:
        """Map "read" or "write", an array and a place to their stream, group and position."""
        found = {}
        for number, (group, places, positions) in enumerate(self.reads + self.writes):
            move = "read" if number < len(self.reads) else "write"
            for place, position in zip(places, positions, strict=True):
                found[move, self.groups[group].array, place] = number, group, position
        return found


class Box(NamedTuple):
    """The rest, counted in entries: (z, y) strides of each group, and each stream's first entry."""

    shape: Triple
    strides: list[tuple[int, int]]
    offsets: list[int]

    def table(self) -> list[int]:
        return [*self.offsets, *self.shape, *(each for pair in self.strides for each in pair)]


def described(program: Program, views: Views, dtype: torch.dtype) -> tuple[Plan, Box]:
    """Gather the views that `program` uses into streams: first those read, then those written."""
    shape = _shape_of(views)
    outputs = {name: range(n) for name, n in program.outputs.items() if n and name != FLAG}
    numbers = tuple(name for name in program.inputs if name not in views)
    for name, length in (program.inputs | program.outputs).items():
        given = 1 if name in numbers else len(views.get(name, ()))
        if given != length and name != FLAG:
            raise ValueError(f"{name!r} has {length} entries, but {given} views or numbers")
    groups: dict[tuple[str, str, Triple], int] = {}
    offsets: list[int] = []

    def streams_of(used: Mapping[str, Sequence[int]], *, written: bool) -> tuple[Stream, ...]:
        streams = []
        for name, places in used.items():
            members: dict[Triple, list[tuple[int, int]]] = {}
            for place in places:
                view = views[name][place]
                assert view is not None, f"the program uses entry {place} of {name!r}"
                members.setdefault(_strides(view, shape), []).append(
                    (int(view.storage_offset()), place)
                )
            for strides, entries in members.items():
                if written and any(n > 1 and not s for n, s in zip(shape, strides, strict=True)):
                    raise ValueError(f"the output {name!r} must not be broadcast to {shape}")
                assert view is not None
                group = groups.setdefault((name, _name_of(view.dtype), strides), len(groups))
                for offset, stream in _interleaved(group, entries, strides[2]):
                    offsets.append(offset)
                    streams.append(stream)
        return tuple(streams)

    read = {name: places for name, places in program.places_read.items() if name in views}
    reads, writes = streams_of(read, written=False), streams_of(outputs, written=True)
    varying = {name for name, _, strides in groups if any(strides)} | set(outputs)
    plan = Plan(
        _name_of(dtype),
        tuple(program.inputs | outputs),
        numbers,
        tuple(name for name in read if name not in varying),
        tuple(Group(name, stored, strides[2]) for name, stored, strides in groups),
        reads,
        writes,
    )
    return plan, _with_long_rows(shape, [strides for _, _, strides in groups], offsets)


def _name_of(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise TypeError(f"a box takes float32 or float64, not {dtype}")
    return DTYPES[dtype]


def _shape_of(views: Views) -> Triple:
    shapes = {view.shape for some in views.values() for view in some if view is not None}
    box = [1, 1, 1]
    for shape in shapes:
        for axis, extent in enumerate(shape, 3 - len(shape)):
            if axis < 0 or (extent != 1 and box[axis] not in (1, extent)):
                raise ValueError(f"views of shapes {sorted(map(tuple, shapes))} are not of one box")
            if extent != 1:
                box[axis] = extent
    return box[0], box[1], box[2]


def _strides(view: torch.Tensor, shape: Triple) -> Triple:
    z, y, x = (view if view.shape == shape else view.expand(shape)).stride()
    return z, y, x


def _interleaved(group: int, entries: list[tuple[int, int]], step: int) -> list[tuple[int, Stream]]:
    """Make streams of (offset, place), in an order that does not depend on their offsets."""
    if step <= 1:
        return [(offset, Stream(group, (place,), (0,))) for offset, place in entries]
    runs: list[list[tuple[int, int]]] = []
    for offset, place in sorted(entries):
        if not runs or offset >= runs[-1][0][0] + step:
            runs.append([])
        runs[-1].append((offset, place))
    return [
        (run[0][0], Stream(group, tuple(p for _, p in run), tuple(o - run[0][0] for o, _ in run)))
        for run in sorted(runs, key=lambda run: run[0][1])
    ]


def _with_long_rows(shape: Triple, strides: list[Triple], offsets: list[int]) -> Box:
    """Join rows, and then planes, where they follow each other without a gap in every group."""
    nz, ny, nx = shape
    if ny > 1 and all(y == nx * x for _, y, x in strides):
        ny, nx = 1, ny * nx
    if ny == 1 and all(z == nx * x for z, _, x in strides):
        nz, nx = 1, nz * nx
    return Box((nz, ny, nx), [(z, y) for z, y, _ in strides], offsets)


def reaches(plan: Plan, box: Box) -> dict[str, int]:
    """Return how many entries of each array's storage the streams span, from its start."""
    nz, ny, nx = box.shape
    found: dict[str, int] = {}
    for stream, offset in zip(plan.reads + plan.writes, box.offsets, strict=True):
        (name, _, step), (z, y) = plan.groups[stream.group], box.strides[stream.group]
        last = offset + stream.positions[-1] + (nz - 1) * z + (ny - 1) * y + (nx - 1) * step
        found[name] = max(found.get(name, 0), last + 1)
    return found
