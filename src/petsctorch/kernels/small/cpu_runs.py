"""Move entries between a Tile, which has one block in each lane, and plain memory."""

from collections.abc import Iterable, Iterator, Sequence

from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, joined
from petsctorch.kernels.small.cpu_products import stretches

_CACHE_LINE = 64


class Runs:
    """A run of entries for each lane: entry i of lane l is `pointer[(starts[l] + i) * stride]`.

    If the stride is the Python integer 1, several entries move at once and are transposed in
    registers. Nothing outside the runs is touched. Lanes may share a run.
    """

    def __init__(self, pointer: Pointer, starts: Sequence[Index], stride: Index = 1) -> None:
        self.pointer, self.starts, self.stride = pointer, starts, stride

    def __add__(self, entries: Index) -> "Runs":
        return Runs(self.pointer + entries * self.stride, self.starts, self.stride)

    def __getitem__(self, entry: Index) -> Value:
        return joined([first[0] for first in self._places(entry)])

    def __setitem__(self, entry: Index, value: Value) -> None:
        for first, lane in zip(self._places(entry), value.lanes(), strict=True):
            first[0] = lane

    def read(self, target: Tile, count: Index) -> None:
        """Copy the first `count` entries to a vector."""
        for at, width in self._pieces(count):
            kind = Kind(self.pointer.dtype, width)
            pieces = [first.load(0, kind) for first in self._places(at)]
            for j, value in enumerate(_by_entry(pieces)):
                target[at + j] = value

    def write(self, source: Tile, count: Index) -> None:
        """Copy a vector to the first `count` entries."""
        for at, width in self._pieces(count):
            pieces = _by_lane([source[at + j] for j in range(width)])
            for first, piece in zip(self._places(at), pieces, strict=True):
                first.store(0, piece)

    def prefetch(self, count: Index = 1) -> None:
        for at in _cache_lines(self.pointer, count):
            for first in self._places(at):
                first.prefetch(0)

    def read_through(self, count: Index) -> None:
        """Bring contiguous runs into the cache one after another, before they are interleaved."""
        if self._is_interleaved:
            for first in self._places(0):
                read_through(first, count)

    @property
    def _is_interleaved(self) -> bool:
        return isinstance(self.stride, int) and self.stride == 1 and len(self.starts) > 1

    def _places(self, entry: Index) -> list[Pointer]:
        return [(self + entry).pointer + start * self.stride for start in self.starts]

    def _pieces(self, count: Index) -> Iterator[tuple[Index, int]]:
        dense = self._is_interleaved
        widths = (1,) if not dense else (4, 2, 1) if isinstance(count, int) else (4, 1)
        for start, stop, width in stretches(count, widths):
            for at in self.pointer.code.span(start, stop, width):
                yield at, width


def prefetch(first: Pointer, count: Index) -> None:
    """Start to fetch `count` entries, which may lie outside any array."""
    for at in _cache_lines(first, count):
        first.prefetch(at)


def read_through(first: Pointer, count: Index, backwards: bool = False) -> None:
    """Load from each cache line in turn. Unlike a prefetch, a load is never dropped."""
    code, kind = first.code, Kind(first.dtype)
    for at in code.loop(0, count, _CACHE_LINE // kind.itemsize):
        # LLVM keeps an atomic load even if its result is not used.
        place = first + (count - 1 - at if backwards else at)
        code.builder.load_atomic(place.raw, "monotonic", kind.itemsize)


def _cache_lines(first: Pointer, count: Index) -> Iterable[Index]:
    return first.code.span(0, count, _CACHE_LINE // Kind(first.dtype).itemsize)


def _by_entry(pieces: list[Value]) -> list[Value]:
    """Transpose w entries of each lane to w vectors, by log₂ w rounds of parting odd from even."""
    lanes, width = len(pieces), pieces[0].kind.width
    share = lanes // width
    vectors = [joined(pieces[at : at + share]) for at in range(0, lanes, share)]
    for _ in range(width.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [a.shuffled(range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs]
    return vectors


def _by_lane(vectors: list[Value]) -> list[Value]:
    """Undo `_by_entry`."""
    lanes, width = vectors[0].kind.width, len(vectors)
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    for _ in range(width.bit_length() - 1):
        pairs = list(zip(vectors[: width // 2], vectors[width // 2 :], strict=True))
        vectors = [
            a.shuffled(half, b) for a, b in pairs for half in (zipped[:lanes], zipped[lanes:])
        ]
    return [v.shuffled(range(at, at + width)) for v in vectors for at in range(0, lanes, width)]
