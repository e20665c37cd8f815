"""Read a range of rows from PETSc's binary format, and write vectors in it.

`MatLoad` is not used: it trusts the header, and a damaged file fails on rank 0 alone while the
others wait. Files from builds with either index width, real or complex, are read.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from petsctorch.io.stored import FilePath, Stored, VectorStream, as_column

if TYPE_CHECKING:
    import scipy.sparse

REAL, _COMPLEX = np.dtype(">f8"), np.dtype(">c16")

_MATRIX, _VECTOR, _INDEX_SET = 1211216, 1211214, 1211218
# PETSc numbers all its kinds of stored object in this range.
_CLASS_IDS = range(1211211, 1211231)
_DENSE = -1
_CHUNK = 1 << 20


@dataclass(frozen=True)
class _Record:
    kind: int
    shape: tuple[int, int]
    entries: int
    sparse: bool
    index: np.dtype
    scalar: np.dtype
    body: int  # Where the row lengths start, in bytes.
    values: int

    @property
    def end(self) -> int:
        return self.values + self.entries * self.scalar.itemsize


def index_type(start: bytes) -> np.dtype | None:
    """Return the index type of a file that starts with these 8 bytes, if it is PETSc's."""
    for width in (4, 8):
        if len(start) >= width and int.from_bytes(start[:width]) in _CLASS_IDS:
            return np.dtype(f">i{width}")
    return None


def open_petsc_binary(path: FilePath, *, vector: bool) -> Stored:
    """Find the first matrix, or the first vector, in a file that may hold several objects."""
    with open(path, "rb") as file:
        for record in _records(file):
            if record.kind == (_VECTOR if vector else _MATRIX):
                read = functools.partial(_read_rows, path, record)
                return Stored(record.shape, record.entries, read, block_size=_block_size(path))
    raise ValueError(f"this PETSc binary file holds no {'vector' if vector else 'matrix'}")


def real_vectors(file: BinaryIO, lengths: Sequence[int]) -> list[int]:
    """Return where each Vec's `REAL` values start, in a file of just such Vecs of these lengths."""
    if index_type(file.read(8)) is None:
        raise ValueError("it does not hold a Vec in PETSc's binary format")
    try:
        records = list(itertools.islice(_records(file), len(lengths) + 1))
    except EOFError:
        raise ValueError("the file is truncated") from None
    for record, length in zip(records, lengths, strict=False):
        if record.kind != _VECTOR or record.scalar != REAL:
            raise ValueError("it holds a matrix or complex values, where a real Vec is needed")
        if record.entries != length:
            raise ValueError(f"its Vec has {record.entries} values, where {length} are needed")
    if len(records) != len(lengths):
        amount = "more" if len(records) > len(lengths) else "fewer"
        raise ValueError(f"it holds {amount} values than those of the {len(lengths)} Vec(s) needed")
    return [record.values for record in records]


def write_vector(file: BinaryIO, vector: VectorStream) -> None:
    """Write a vector as `VecView` does."""
    file.write(np.array([_VECTOR, vector.size], vector.index.newbyteorder(">")).tobytes())
    for piece in vector.pieces:
        file.write(piece.astype(vector.scalar.newbyteorder(">")).data)


def _block_size(path: FilePath) -> int:
    try:
        options = Path(f"{path}.info").read_text(errors="replace")
    except OSError:
        return 1
    found = re.search(r"-matload_block_size ([1-9][0-9]*)", options)
    return int(found[1]) if found else 1


def _read(file: BinaryIO, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
    file.seek(offset)
    numbers = np.fromfile(file, dtype, count)
    if len(numbers) < count:
        raise EOFError
    return numbers.astype(dtype.newbyteorder("="))


def _records(file: BinaryIO) -> Iterator[_Record]:
    size, offset = os.fstat(file.fileno()).st_size, 0
    file.seek(0)
    index = index_type(file.read(8))
    assert index is not None
    while offset < size:
        kind, rows = map(int, _read(file, offset, index, 2))
        if kind == _MATRIX:
            columns, entries = map(int, _read(file, offset + 2 * index.itemsize, index, 2))
        elif kind == _VECTOR:
            columns, entries = 1, _DENSE
        elif kind == _INDEX_SET and rows >= 0:
            offset += (2 + rows) * index.itemsize
            continue
        else:
            raise ValueError(f"it holds an object of class {kind}, which cannot be read or skipped")
        if min(rows, columns, entries - _DENSE) < 0:
            raise ValueError(f"the header is damaged: {rows} × {columns} with {entries} entries")
        body = offset + (4 if kind == _MATRIX else 2) * index.itemsize
        sparse = entries != _DENSE
        entries = entries if sparse else rows * columns
        values = body + sparse * (rows + entries) * index.itemsize
        scalar = _scalar_type(file, size, index, values, entries)
        record = _Record(kind, (rows, columns), entries, sparse, index, scalar, body, values)
        yield record
        offset = record.end


def _scalar_type(file: BinaryIO, size: int, index: np.dtype, values: int, count: int) -> np.dtype:
    """The format does not name its scalars, so take the type whose end meets the next object."""
    needed = values + 8 * count
    if needed > size:
        raise ValueError(
            f"the file is truncated: its header announces {count:,} values, which need "
            f"{needed:,} bytes, but it has {size:,} (single precision is not read)"
        )
    for scalar in (REAL, _COMPLEX):
        end = values + scalar.itemsize * count
        if end == size or (end < size and int(_read(file, end, index, 1)[0]) in _CLASS_IDS):
            return scalar
    raise ValueError(
        f"the file is truncated or damaged: its {size:,} bytes fit neither real nor complex "
        f"double precision, and hold more values than the {count:,} real ones in its header"
    )


def _sum_of_lengths(file: BinaryIO, record: _Record, start: int, stop: int) -> int:
    total = 0
    for first in range(start, stop, _CHUNK):
        offset = record.body + first * record.index.itemsize
        lengths = _read(file, offset, record.index, min(_CHUNK, stop - first))
        if lengths.min() < 0 or lengths.max() > record.entries:
            raise ValueError("the file is damaged: a row has an impossible length")
        total += int(lengths.sum(dtype=np.int64))
    return total


def _read_rows(path: FilePath, record: _Record, start: int, stop: int) -> scipy.sparse.csr_array:
    import scipy.sparse  # Late, since PyClaw's frames need this module and no SciPy.

    (rows, width), index, scalar = record.shape, record.index, record.scalar
    with open(path, "rb") as file:
        if not record.sparse:
            offset = record.values + start * width * scalar.itemsize
            values = _read(file, offset, scalar, (stop - start) * width)
            if record.kind == _VECTOR:
                return as_column(values)
            return scipy.sparse.csr_array(values.reshape(stop - start, width))

        before = _sum_of_lengths(file, record, 0, start)
        total = before + _sum_of_lengths(file, record, start, rows)
        if total != record.entries:
            raise ValueError(
                f"the file is damaged: its rows hold {total:,} entries, "
                f"but its header says {record.entries:,}"
            )
        lengths = _read(file, record.body + start * index.itemsize, index, stop - start)
        starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        count = int(starts[-1])
        columns = _read(file, record.body + (rows + before) * index.itemsize, index, count)
        values = _read(file, record.values + before * scalar.itemsize, scalar, count)
    outside = columns[(columns < 0) | (columns >= width)]
    if len(outside):
        raise ValueError(f"the file is damaged: column {outside[0]} in a matrix of {width} columns")
    # Starts as wide as the columns spare SciPy a widened copy of those.
    starts = starts.astype(columns.dtype)
    return scipy.sparse.csr_array((values, columns, starts), shape=(stop - start, width))
