"""Move entries that alternate in memory to and from vectors that each hold one kind of them."""

import functools
from collections.abc import Iterator, Sequence

from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value

# For each lane of a vector, the distance in memory of what it holds, or None for anything.
Labels = Sequence[int | None]
# The first lane that is moved and the one after the last, or None for all.
Live = tuple[Index, Index] | None

# The processor follows only a few streams by itself, so kernels with many fetch this far ahead.
_AHEAD_BYTES, _LINE_BYTES = 3072, 64


def loaded(
    start: Pointer, step: int, positions: Sequence[int], width: int, live: Live = None
) -> list[Value]:
    """Return a vector of `start[lane * step + position]` for each position, in ascending order.

    Lanes that are not `live` are 0. Nothing beyond the last entry is read.
    """
    kind, last = Kind(start.dtype, width), (width - 1) * step + positions[-1]
    sources = []
    for first, labels in _windows(step, tuple(positions), width):
        is_whole = live is None and first + width - 1 <= last
        mask = None if is_whole else _mask(start, labels, step, live)
        sources.append((start.load(first, kind, mask), labels))
    return _routed(sources, [range(at, at + width * step, step) for at in positions], width)


def store(
    start: Pointer,
    step: int,
    positions: Sequence[int],
    vectors: Sequence[Value],
    live: Live = None,
) -> None:
    """Do the reverse of `loaded`. The entries between those written are not touched."""
    width = vectors[0].kind.width
    windows = _windows(step, tuple(positions), width)
    sources: list[tuple[Value, Labels]] = [
        (vector.to(start.dtype), range(at, at + width * step, step))
        for vector, at in zip(vectors, positions, strict=True)
    ]
    routed = _routed(sources, [labels for _, labels in windows], width)
    for (first, labels), vector in zip(windows, routed, strict=True):
        is_whole = live is None and None not in labels
        start.store(first, vector, None if is_whole else _mask(start, labels, step, live))


def load_rows(start: Pointer, step: int, length: int, tile: Tile, live: Live = None) -> None:
    """Do as `loaded` for the first `length` positions, in a loop whose code does not grow.

    `tile` has room for `length` rounded up to whole vectors.
    """
    for first, rows in _squares(start, step, length, tile.kind.width, live):
        kind = tile.kind.of(start.dtype)
        for at, vector in enumerate(_transposed([row.load(0, kind, mask) for row, mask in rows])):
            tile[first + at] = vector


def store_rows(start: Pointer, step: int, length: int, tile: Tile, live: Live = None) -> None:
    """Do the reverse of `load_rows`."""
    for first, rows in _squares(start, step, length, tile.kind.width, live):
        vectors = _transposed([tile[first + at] for at in range(len(rows))])
        for (row, mask), vector in zip(rows, vectors, strict=True):
            row.store(0, vector, mask)


def _squares(
    start: Pointer, step: int, length: int, width: int, live: Live
) -> Iterator[tuple[Value, list[tuple[Pointer, Value]]]]:
    """Loop over runs of `width` positions. Yield the first, and each lane's place and mask."""
    code = start.code
    low, high = (code.value(end) for end in live or (0, width))
    for first in code.loop(0, length, width):
        exists = code.lane_numbers(width).to("int32") < (length - first).to("int32")
        rows = [start + (first + lane * step) for lane in range(width)]
        for row in rows:
            row.prefetch(width * step, soon=False)
        yield first, [(row, exists & (low <= at) & (high > at)) for at, row in enumerate(rows)]


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    n = len(vectors)
    sources = [(vector, range(at * n, at * n + n)) for at, vector in enumerate(vectors)]
    return _routed(sources, [range(at, n * n, n) for at in range(n)], n)


def points_ahead(step: int, dtype: str, width: int) -> int:
    """Return how far ahead of a vector to `prefetch`."""
    return width * -(-_AHEAD_BYTES // (width * max(step, 1) * Kind(dtype).itemsize))


def prefetch(start: Pointer, step: int, positions: Sequence[int], width: int) -> None:
    """Ask for what `loaded` or `store` will move from `start`."""
    size = Kind(start.dtype).itemsize
    entries = (lane * step + position for lane in range(width) for position in positions)
    for line in sorted({entry * size // _LINE_BYTES for entry in entries}):
        start.prefetch(line * _LINE_BYTES // size, soon=False)


@functools.cache
def _windows(step: int, positions: tuple[int, ...], width: int) -> list[tuple[int, Labels]]:
    """Cover the entries with as few runs of `width` as can be."""
    wanted = {lane * step + position for lane in range(width) for position in positions}
    windows: list[tuple[int, Labels]] = []
    for first in sorted(wanted):
        if not windows or first >= windows[-1][0] + width:
            run = range(first, first + width)
            windows.append((first, [at if at in wanted else None for at in run]))
    return windows


def _mask(start: Pointer, labels: Labels, step: int, live: Live) -> Value:
    code, kind = start.code, Kind("int32", len(labels))
    numbers = [kind.width if at is None else at // step for at in labels]
    ends = live or (0, kind.width)

    def write() -> Value:
        lanes, (low, high) = Value(code, kind.llvm(numbers), kind), ends
        return (lanes >= code.value(low, kind)) & (lanes < code.value(high, kind))

    return code.once((_mask, *numbers, *(getattr(end, "raw", end) for end in ends)), write)


def _routed(
    sources: Sequence[tuple[Value, Labels]], targets: Sequence[Labels], width: int
) -> list[Value]:
    """Make the vectors `targets` from n `sources`, in about n log n shuffles of two vectors.

    Each half of the sources packs what the targets need from it into as few vectors as it can.
    """
    halves = [half for half in (sources[: len(sources) // 2], sources[len(sources) // 2 :]) if half]
    picks: list[list[tuple[Value, Labels]]] = [[] for _ in targets]
    for half in halves:
        held = {at for _, labels in half for at in labels if at is not None}
        packs: list[list[int | None]] = []
        pack_of = {}
        for number, target in enumerate(targets):
            if part := [at for at in target if at in held]:
                if not packs or len(packs[-1]) + len(part) > width:
                    packs.append([])
                # A target that needs nothing else is made in its final order.
                is_all = len(part) == sum(at is not None for at in target)
                packs[-1] += target if is_all and not packs[-1] else part
                pack_of[number] = len(packs) - 1
        if len(half) == 1:
            packed = [half[0]] * len(packs)
        else:
            packs = [pack + [None] * (width - len(pack)) for pack in packs]
            packed = list(zip(_routed(half, packs, width), packs, strict=True))
        for number, pack in pack_of.items():
            picks[number].append(packed[pack])
    return [_picked(pair, target) for pair, target in zip(picks, targets, strict=True)]


def _picked(pair: Sequence[tuple[Value, Labels]], target: Labels) -> Value:
    lanes = {at: lane for lane, at in enumerate(at for _, labels in pair for at in labels)}
    order = [lane if at is None else lanes[at] for lane, at in enumerate(target)]
    if order == list(range(len(order))):
        return pair[0][0]
    return pair[0][0].shuffled(order, pair[-1][0])
