"""One rank's part of a global array, taken in pieces so that no copy of it is ever whole."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_PIECE_BYTES = 1 << 19


class Part(NamedTuple):
    """`values`, which may have any strides, lie at `starts` in a C-ordered array of `shape`."""

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    values: np.ndarray

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.starts, self.values.shape, strict=True))

    def pieces(self) -> Iterator["Part"]:
        """Yield small parts, views of this one, that cover it."""
        if self.values.nbytes <= _PIECE_BYTES:
            if self.values.size:
                yield self
            return
        axis = next(a for a, n in enumerate(self.values.shape) if n > 1)
        length = self.values.shape[axis]
        step = max(1, _PIECE_BYTES * length // self.values.nbytes)
        for first in range(0, length, step):
            starts = tuple(start + first * (a == axis) for a, start in enumerate(self.starts))
            values = self.values[(slice(None),) * axis + (slice(first, first + step),)]
            yield from Part(self.shape, starts, values).pieces()

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return where each unbroken run starts in the global array, and its values as a row."""
        extents = self.values.shape
        split = max((a for a, n in enumerate(extents) if n != self.shape[a]), default=0)
        firsts = np.zeros(1, np.int64)
        for axis, start in enumerate(self.starts[: split + 1]):
            places = np.arange(start, start + (extents[axis] if axis < split else 1))
            firsts = np.add.outer(firsts, places * math.prod(self.shape[axis + 1 :])).ravel()
        return firsts, np.ascontiguousarray(self.values).reshape(len(firsts), -1)

    def checksum(self) -> int:
        """Return the sum of word i times 2i + 1, which ranks can add up modulo 2⁶⁴.

        Words are the little-endian 32-bit ones of the global array, or its elements if smaller.
        Unlike a CRC, the total does not depend on the partition.
        """
        dtype = self.values.dtype.newbyteorder("<")
        word = np.dtype(f"<u{min(4, dtype.itemsize)}")
        total = 0
        for piece in self.pieces():
            firsts, rows = piece.runs()
            words = rows.astype(dtype, copy=False).view(word).astype(np.uint64)
            along_row = words.sum(axis=0) @ np.arange(1, 2 * words.shape[1], 2, dtype=np.uint64)
            first_words = firsts.astype(np.uint64) * (dtype.itemsize // word.itemsize)
            total += int(along_row) + 2 * int(words.sum(axis=1) @ first_words)
        return total


def boxes_between(
    shape: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yield, in order, the corners of a few boxes that make up `array.flat[start:stop]`.

    The second corner of each lies just outside it, as a slice's stop does.
    """
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        low = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(a for a, n in enumerate(strides) if start % n == 0 and start + n <= stop)
        length = min(shape[axis] - low[axis], (stop - start) // strides[axis])
        yield low, (*(index + 1 for index in low[:axis]), low[axis] + length, *shape[axis + 1 :])
        start += length * strides[axis]
