"""Describe strided views of a box: what a kernel is compiled for, and what it is told."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from petsctorch.codegen.program import FLAG, Program

Triple = tuple[int, int, int]

# A stencil reaches so many points, rows or planes, and has so many streams in a plane.
_NEAR, _MOST_BETWEEN = 2, 9

DTYPES = {torch.float32: "float32", torch.float64: "float64"}


class Shifts(NamedTuple):
    """Views that are laid out as `first`, at `offsets` in its storage. They are quick to bind."""

    first: torch.Tensor
    offsets: Sequence[int]


Views = Mapping[str, Sequence[torch.Tensor | None] | Shifts]


def tensors_in(views: Sequence[torch.Tensor | None] | Shifts) -> list[torch.Tensor]:
    return [views.first] if isinstance(views, Shifts) else [v for v in views if v is not None]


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

    def leaders(self, plan: Plan) -> tuple[int, ...]:
        """Return the streams that meet new memory. Each other one closely follows one of them."""
        found: list[int] = []
        streams: list[dict[int, int]] = [{} for _ in plan.groups]
        for number, stream in enumerate(plan.reads + plan.writes):
            streams[stream.group][self.offsets[number]] = number
        for own, (z, y), group in zip(streams, self.strides, plan.groups, strict=True):
            leads = _leads(z * (self.shape[0] > 1), y * (self.shape[1] > 1), group.step)
            later: list[int] = []
            for offset in sorted(own, reverse=True):
                if leads.isdisjoint([other - offset for other in later[-_MOST_BETWEEN:]]):
                    found.append(own[offset])
                later.append(offset)
        return tuple(sorted(found))

    def table(self) -> list[int]:
        return [*self.offsets, *self.shape, *(each for pair in self.strides for each in pair)]


@functools.lru_cache(maxsize=256)
def _leads(z: int, y: int, x: int) -> frozenset[int]:
    steps = itertools.product(range(-_NEAR, _NEAR + 1), repeat=3)
    return frozenset(i * z + j * y + k * x for i, j, k in steps)


def described(program: Program, views: Views, dtype: torch.dtype) -> tuple[Plan, Box]:
    """Gather the views that `program` uses into streams: first those read, then those written."""
    shape = _shape_of(views)
    outputs = {name: range(n) for name, n in program.outputs.items() if n and name != FLAG}
    numbers = tuple(name for name in program.inputs if name not in views)
    for name, length in (program.inputs | program.outputs).items():
        some = views.get(name, ())
        given = 1 if name in numbers else len(some.offsets if isinstance(some, Shifts) else some)
        if given != length and name != FLAG:
            raise ValueError(f"{name!r} has {length} entries, but {given} views or numbers")
    groups: dict[tuple[str, str, Triple], int] = {}
    offsets: list[int] = []

    def streams_of(used: Mapping[str, Sequence[int]], *, written: bool) -> tuple[Stream, ...]:
        streams = []
        for name, places in used.items():
            dtype_name = _name_of(tensors_in(views[name])[0].dtype) if places else ""
            for strides, entries in _by_strides(views[name], places, shape).items():
                if written and any(n > 1 and not s for n, s in zip(shape, strides, strict=True)):
                    raise ValueError(f"the output {name!r} must not be broadcast to {shape}")
                group = groups.setdefault((name, dtype_name, strides), len(groups))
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


def _by_strides(
    views: Sequence[torch.Tensor | None] | Shifts, places: Sequence[int], shape: Triple
) -> dict[Triple, list[tuple[int, int]]]:
    """Return the (offset, place) of the views that have each (z, y, x) strides."""
    if isinstance(views, Shifts):
        return {_strides(views.first, shape): [(views.offsets[at], at) for at in places]}
    found: dict[Triple, list[tuple[int, int]]] = {}
    for place in places:
        view = views[place]
        assert view is not None, f"the program uses entry {place}, which has no view"
        found.setdefault(_strides(view, shape), []).append((int(view.storage_offset()), place))
    return found


def _name_of(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise TypeError(f"a box takes float32 or float64, not {dtype}")
    return DTYPES[dtype]


def _shape_of(views: Views) -> Triple:
    shapes = {view.shape for some in views.values() for view in tensors_in(some)}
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
    spans = [
        (nz - 1) * z + (ny - 1) * y + (nx - 1) * group.step + 1
        for group, (z, y) in zip(plan.groups, box.strides, strict=True)
    ]
    found: dict[str, int] = {}
    for (group, _, positions), offset in zip(plan.reads + plan.writes, box.offsets, strict=True):
        name, end = plan.groups[group].array, offset + positions[-1] + spans[group]
        if end > found.get(name, 0):
            found[name] = end
    return found
