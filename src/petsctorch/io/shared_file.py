"""Write distributed arrays into one file, in large blocks that no two ranks share.

A file system that caches pages, as NFS does, lets two nodes that write parts of one page undo
each other's bytes. So the file is cut into blocks of whole pages, and each block's values are
sent to the one rank that writes it.
"""

import contextlib
import errno
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from mpi4py import MPI

from petsctorch.io.parts import Part, boxes_between
from petsctorch.runtime.private_comms import private_comm
from petsctorch.runtime.together import failing_together

# Also the usual stripe of a parallel file system.
_BLOCK_BYTES = 1 << 20
# An array starts at a multiple of this, so that no number lies across two blocks.
ALIGNMENT = 32
# Above the tags of ghost exchanges and of `failing_together`, on the same communicator.
_TAG = 110


def write_arrays(
    path: Path, comm: MPI.Intracomm, arrays: Sequence[tuple[int, Part]], *, big_endian: bool = False
) -> None:
    """Write each (byte offset, this rank's part) into a file that exists, and sync it. Collective.

    A rank needs room for three blocks. A failure on any rank is an OSError on all.
    """
    with contextlib.ExitStack() as opened:
        with failing_together(comm):
            # An MPI_File_open that fails on only some ranks may never return on the rest.
            descriptor = opened.enter_context(open(os.open(path, os.O_WRONLY), "wb")).fileno()
            if ":" in str(path):  # ROMIO would take all before it for the name of a file system.
                opened.enter_context(contextlib.chdir(path.parent))
                path = Path(path.name)
        with failing_together(comm):
            file = _File(path, comm, descriptor)
        for offset, part in arrays:
            _write_array(file, private_comm(comm), offset, part, big_endian)
        with failing_together(comm):
            file.close()


class _File:
    """An MPI file that keeps its first error until `close`, so that the ranks stay in step."""

    def __init__(self, path: Path, comm: MPI.Intracomm, descriptor: int) -> None:
        self._descriptor = descriptor
        self._failure: OSError | None = None
        try:
            self._file = MPI.File.Open(comm, str(path), MPI.MODE_WRONLY)
        except MPI.Exception as error:
            raise _as_os_error(error) from None

    def write(self, place: int, block: np.ndarray) -> None:
        if self._failure is None:
            # Not Write_at_all, whose errors Open MPI prints and then reports as a success.
            with self._keeping_failure(lambda: self._write_plainly(place, block)):
                status = MPI.Status()
                self._file.Write_at(place, block, status)
                if status.Get_count() != len(block):
                    raise MPI.Exception(MPI.ERR_IO)

    def close(self) -> None:
        for collective in (self._file.Sync, self._file.Close):
            with self._keeping_failure(lambda: os.fsync(self._descriptor)):
                collective()
        if self._failure:
            raise self._failure
        if hasattr(os, "posix_fadvise"):  # What is read back must come from the disk.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def _write_plainly(self, place: int, block: np.ndarray) -> None:
        done = 0
        while done < len(block):
            done += os.pwrite(self._descriptor, block[done:].data, place + done)

    @contextlib.contextmanager
    def _keeping_failure(self, repeat: Callable[[], None]) -> Iterator[None]:
        """MPI hides the system's cause, so `repeat` meets it again. The file is lost anyway."""
        try:
            yield
        except MPI.Exception as error:
            cause = _as_os_error(error)
            try:
                repeat()
            except OSError as systems:
                cause = systems
            self._failure = self._failure or cause


def _as_os_error(error: MPI.Exception) -> OSError:
    return OSError(errno.EIO, f"MPI-IO failed: {' '.join(error.Get_error_string().split())}")


def _write_array(
    file: _File, comm: MPI.Intracomm, offset: int, part: Part, big_endian: bool
) -> None:
    """Gather and write a block on each rank at a time; block k is that of rank k modulo size."""
    dtype, count = part.values.dtype, math.prod(part.shape)
    corners = np.empty((comm.size, 2, len(part.shape)), np.int64)
    comm.Allgather(np.array([(s.start, s.stop) for s in part.slices], np.int64).T.copy(), corners)
    lowest, highest = (
        np.ravel_multi_index(tuple(corner), part.shape)
        for corner in corners[comm.rank] - [[0], [1]]
    )

    def entries(block: int) -> tuple[int, int]:
        start, stop = ((k * _BLOCK_BYTES - offset) // dtype.itemsize for k in (block, block + 1))
        return min(max(start, 0), count), min(stop, count)

    whole, scattered = np.empty((2, min(count, _BLOCK_BYTES // dtype.itemsize)), dtype)
    end = -(-(offset + count * dtype.itemsize) // _BLOCK_BYTES)
    for first in range(offset // _BLOCK_BYTES, end, comm.size):
        start, stop = entries(first + (comm.rank - first) % comm.size)
        own = whole[: stop - start]
        # Every receive is posted before any send, so the sends can go one at a time.
        arriving = list(_receive(comm, corners, part.shape, start, own, scattered))
        for block in range(first, min(first + comm.size, end)):
            low, high = entries(block)
            if low <= highest and lowest < high:
                _send(comm, block % comm.size, part, low, high)
        for request, values, target in arriving:
            request.Wait()
            target[...] = values
        if big_endian and dtype != dtype.newbyteorder(">"):
            own.byteswap(inplace=True)
        if len(own):
            file.write(offset + start * dtype.itemsize, own.view(np.uint8))


def _receive(
    comm: MPI.Intracomm,
    corners: np.ndarray,
    shape: tuple[int, ...],
    start: int,
    block: np.ndarray,
    room: np.ndarray,
) -> Iterator[tuple[MPI.Request, np.ndarray, np.ndarray]]:
    """Yield for each overlap a request, its buffer in `room`, and its place in `block`."""
    for low, high in boxes_between(shape, start, start + len(block)):
        extents = np.subtract(high, low)
        box, block = block[: extents.prod()].reshape(extents), block[extents.prod() :]
        lows, highs = np.maximum(corners[:, 0], low) - low, np.minimum(corners[:, 1], high) - low
        for rank in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            target = box[tuple(map(slice, lows[rank], highs[rank]))]
            values, room = room[: target.size], room[target.size :]
            yield (
                comm.Irecv(values.view(np.uint8), rank, _TAG),
                values.reshape(target.shape),
                target,
            )


def _send(comm: MPI.Intracomm, rank: int, part: Part, start: int, stop: int) -> None:
    for low, high in boxes_between(part.shape, start, stop):
        sides = zip(low, high, part.starts, strict=True)
        values = part.values[tuple(slice(max(a - at, 0), max(b - at, 0)) for a, b, at in sides)]
        if values.size:
            comm.Send(values.ravel().view(np.uint8), rank, _TAG)
