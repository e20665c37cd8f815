"""Write and read HDF5 files from many ranks, with a serial h5py.

Rank 0 lays out contiguous datasets, and all ranks fill them through MPI-IO.
"""

import contextlib
import io
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
from mpi4py import MPI

from petsctorch.io.parts import Part
from petsctorch.io.shared_file import ALIGNMENT, write_arrays
from petsctorch.runtime.atomic import naming_output, replacing
from petsctorch.runtime.together import failing_together

StrPath = str | os.PathLike[str]

# The 1.8 format is the oldest with checksums on its metadata.
CHECKSUMMED = ("v108", "v108")
# Strings of variable length lie in a heap with no checksum, as a rule near the start of the file.
_HEAP_START, _HEAP_SEARCH_BYTES = b"GCOL\1\0\0\0", 1 << 16
# An entry's number and size. The heap's own header ends with its size in the same place.
_HEAP_ENTRY = struct.Struct("<H6xQ")


def write_hdf5(
    path: StrPath,
    comm: MPI.Intracomm,
    parts: Mapping[str, Part],
    describe: Callable[[h5py.File], None],
    verify: Callable[[Path], None],
) -> None:
    """Replace `path` atomically by a file with one dataset for each part. Collective.

    Rank 0 calls `describe` once the datasets exist, to add attributes and small data. All ranks
    call `verify` on the finished file, which takes the place of the old one unless they raise.
    """
    with contextlib.ExitStack() as replacement:
        layout = None
        with failing_together(comm), naming_output(path):
            if comm.rank == 0:
                partial = replacement.enter_context(replacing(path))
                layout = partial, _lay_out(partial, parts, describe)
        partial, offsets = comm.bcast(layout)
        try:
            write_arrays(partial, comm, [(offsets[name], part) for name, part in parts.items()])
            verify(partial)
        except OSError:  # All ranks are here.
            with failing_together(comm), naming_output(path):
                raise
        with failing_together(comm), naming_output(path):
            replacement.close()


class _ForgivingFile(io.FileIO):
    """Keeps write errors from HDF5, which after one can no longer close the file."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        try:
            while left:
                left = left[super().write(left) :]
        except OSError as error:
            self.failure = error
        return memoryview(data).nbytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = error
            return 0


def _lay_out(
    partial: Path, parts: Mapping[str, Part], describe: Callable[[h5py.File], None]
) -> dict[str, int]:
    offsets = {}
    with _ForgivingFile(partial, "x+") as raw:
        with h5py.File(raw, "w", libver=CHECKSUMMED, alignment_interval=ALIGNMENT) as file:
            for name, part in parts.items():
                creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
                dataset = file.create_dataset(name, part.shape, part.values.dtype, dcpl=creation)
                offsets[name] = dataset.id.get_offset()
            describe(file)
        if raw.failure:
            raise raw.failure
        os.fsync(raw.fileno())
    return offsets


def open_hdf5(path: StrPath) -> h5py.File:
    """Open a file to read it. Not collective."""
    _check_string_heap(path)
    try:
        # Many parallel file systems have no locks, and writers only ever replace the file.
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        # The program has it open too, and HDF5 insists on the same setting for both.
        return h5py.File(path, "r")


def _check_string_heap(path: StrPath) -> None:
    """Refuse a heap whose entries do not lead to its end: HDF5 would walk it for ever."""
    with open(path, "rb") as file:
        content = file.read(_HEAP_SEARCH_BYTES)
    start = content.find(_HEAP_START)
    if not 0 <= start <= len(content) - _HEAP_ENTRY.size:
        return
    end, place = start + _HEAP_ENTRY.unpack_from(content, start)[1], start + _HEAP_ENTRY.size
    while place + _HEAP_ENTRY.size <= min(end, len(content)):
        number, size = _HEAP_ENTRY.unpack_from(content, place)
        # Number 0 is the free space, whose size includes its header. Others are padded to 8 bytes.
        step = _HEAP_ENTRY.size + size + -size % 8 if number else size
        if not 0 < step <= end - place:
            raise OSError("its table of strings is damaged")
        place += step


def holds_values(dataset: Any, shape: tuple[int, ...]) -> bool:
    """Say whether this is a dataset of that shape whose values are all there, in its own file.

    A chunked one can claim any shape, and gives zeros for what was never written.
    """
    return (
        isinstance(dataset, h5py.Dataset)
        and dataset.shape == shape
        and dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED
        and not (dataset.external or dataset.is_virtual)
    )


@contextlib.contextmanager
def reading_hdf5(path: StrPath, comm: MPI.Intracomm) -> Iterator[h5py.File]:
    """Open a file on every rank, for a body that makes no collective call. Collective.

    If the file is missing or damaged, or the body raises, all ranks get one error naming it.
    """
    with failing_together(comm):
        if not os.path.isfile(path):
            kind = "not a regular file" if os.path.exists(path) else "missing"
            raise FileNotFoundError(f"cannot read {path}: it is {kind}")
        try:
            with open_hdf5(path) as file:
                yield file
        except PermissionError:
            raise PermissionError(f"cannot read {path}: permission denied") from None
        except (OSError, KeyError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise OSError(f"{path} is damaged or not an HDF5 file: {cause}") from None


def read_part(dataset: h5py.Dataset, part: Part) -> None:
    """Fill a part's values from a dataset of any storage layout. Not collective."""
    for piece in part.pieces():
        piece.values[...] = dataset[piece.slices]
