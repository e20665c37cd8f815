"""Load a system's matrix and vectors into PETSc, and save its solution. All collective."""

import collections
import math
from collections.abc import Iterator

import numpy as np
import psutil
import scipy.sparse
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.io.formats import open_stored, vector_writer
from petsctorch.io.stored import FilePath, Stored, VectorStream, naming_file
from petsctorch.runtime.atomic import replacing
from petsctorch.runtime.launcher import ranks_on_node
from petsctorch.runtime.together import failing_together

_LARGEST_INDEX = int(np.iinfo(PETSc.IntType).max)
# The rows as read, and PETSc's copy of them.
_BYTES_PER_ENTRY = 2 * (np.dtype(PETSc.ScalarType).itemsize + np.dtype(PETSc.IntType).itemsize)


def load_matrix(path: FilePath, comm: MPI.Intracomm, *, block_size: int | None = None) -> PETSc.Mat:
    """Return the file's square matrix as AIJ, in whole blocks of rows per rank.

    Without `block_size`, the one that the file records is used, or else 1.
    """
    with failing_together(comm), naming_file(path):
        stored = open_stored(path)
        block_size = block_size or stored.block_size
        _check_matrix(stored, block_size, comm.size)
        size = stored.shape[0]
        share, extra = divmod(size // block_size, comm.size)
        start = block_size * (share * comm.rank + min(comm.rank, extra))
        own = block_size * (share + (comm.rank < extra))
        rows = _read_checked(stored, start, start + own)
        csr = (
            rows.indptr.astype(PETSc.IntType, copy=False),
            rows.indices.astype(PETSc.IntType, copy=False),
            rows.data,
        )
    matrix = PETSc.Mat().createAIJ(((own, size),) * 2, bsize=block_size, csr=csr, comm=comm)
    if stored.symmetric:
        matrix.setOption(PETSc.Mat.Option.SYMMETRIC, True)
    return matrix


def load_vector(path: FilePath, matrix: PETSc.Mat) -> PETSc.Vec:
    """Return the file's vector, laid out like the rows of `matrix`."""
    size = matrix.getSize()[0]
    with failing_together(matrix.comm.tompi4py()), naming_file(path):
        stored = open_stored(path, vector=True)
        if stored.shape[1] != 1:
            raise ValueError("it holds a {:,} × {:,} matrix, not a vector".format(*stored.shape))
        if stored.shape[0] != size:
            raise ValueError(f"it has {stored.shape[0]:,} values, but the matrix has {size:,} rows")
        values = _read_checked(stored, *matrix.getOwnershipRange()).toarray()
    vector = matrix.createVecLeft()
    vector.array[:] = values[:, 0]
    return vector


def save_vector(path: FilePath, vector: PETSc.Vec) -> None:
    """Write the vector in the format that the name's ending asks for.

    Rank 0 does the writing, and holds one other rank's values at a time.
    """
    comm = vector.comm.tompi4py().Dup()  # So that no message of the user's can be taken for ours.
    try:
        with failing_together(comm):
            if comm.rank == 0:
                _write_on_first_rank(path, vector, comm)
            elif comm.recv(source=0):
                comm.Send(vector.array_r, dest=0)
    finally:
        comm.Free()


def _write_on_first_rank(path: FilePath, vector: PETSc.Vec, comm: MPI.Intracomm) -> None:
    counts = np.diff(vector.getOwnershipRanges())
    waiting = collections.deque(range(1, comm.size))

    def pieces() -> Iterator[np.ndarray]:
        yield vector.array_r
        while waiting:
            piece = np.empty(counts[waiting[0]], PETSc.ScalarType)
            comm.send(True, dest=waiting[0])
            comm.Recv(piece, source=waiting.popleft())
            yield piece

    scalar = np.result_type(PETSc.ScalarType, np.float64)
    try:
        write = vector_writer(path)
        with naming_file(path), replacing(path) as partial, open(partial, "wb") as file:
            write(file, VectorStream(vector.size, scalar, np.dtype(PETSc.IntType), pieces()))
    finally:
        for rank in waiting:
            comm.send(False, dest=rank)


def _check_matrix(stored: Stored, block_size: int, ranks: int) -> None:
    rows, columns = stored.shape
    if rows != columns:
        raise ValueError(f"the matrix is not square: it is {rows:,} × {columns:,}")
    if rows == 0:
        raise ValueError("the matrix is empty: it has no rows")
    entries_per_rank = math.ceil(stored.entries / ranks)
    if max(rows, entries_per_rank) > _LARGEST_INDEX:
        raise ValueError(
            f"too large for this PETSc's indices, which end at {_LARGEST_INDEX:,}: "
            f"it has {rows:,} rows and {entries_per_rank:,} entries per rank"
        )
    # This also stops a tiny file from asking for a huge allocation.
    if stored.entries < rows:
        raise ValueError(
            f"{rows:,} rows are too many for {stored.entries:,} entries: some rows are empty, "
            "so the matrix is singular"
        )
    needed = _BYTES_PER_ENTRY * entries_per_rank * min(ranks, ranks_on_node())
    if needed > (present := psutil.virtual_memory().total):
        raise ValueError(
            f"too large: loading it takes {needed / 2**30:.1f} GiB on each node, "
            f"and this one has {present / 2**30:.1f} GiB"
        )
    if rows % block_size:
        raise ValueError(f"block size {block_size} does not divide its {rows:,} rows")


def _read_checked(stored: Stored, start: int, stop: int) -> scipy.sparse.csr_array:
    rows = stored.read_rows(start, stop)
    rows.sum_duplicates()
    if np.iscomplexobj(rows.data) and np.dtype(PETSc.ScalarType).kind != "c":
        if rows.data.imag.any():
            raise ValueError("its values are complex, but this PETSc is built for real numbers")
        rows.data = rows.data.real
    with np.errstate(over="ignore"):
        rows.data = np.ascontiguousarray(rows.data, PETSc.ScalarType)
    finite = np.isfinite(rows.data)
    if not finite.all():
        first = int(finite.argmin())
        place = f"row {start + np.searchsorted(rows.indptr, first, side='right') - 1}"
        if stored.shape[1] > 1:
            place += f", column {rows.indices[first]}"
        raise ValueError(f"the value in {place} (counted from 0) is not finite: {rows.data[first]}")
    return rows
