"""Pick a reader by a file's content, and a writer by its name."""

import gzip
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from petsctorch.io import matrix_market, numpy_files, petsc_binary
from petsctorch.io.stored import FilePath, Stored, VectorStream
from petsctorch.io.text import GZIP_START

VectorWriter = Callable[[BinaryIO, VectorStream], None]

_START_BYTES = 512
# What people may well take for a matrix file, by how it starts.
_UNREAD = {
    rb"(?s).{257}ustar": "a tar archive; unpack it, and name the .mtx file in it",
    rb"BZh[1-9]": "compressed with bzip2; unpack it, or use gzip",
    rb"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    rb"MATLAB \d": "a MATLAB file; convert it with scipy.io.loadmat and scipy.sparse.save_npz",
    rb"\x89HDF": "an HDF5 file; save it as Matrix Market, PETSc binary, .npz or .npy",
}


def open_stored(path: FilePath, *, vector: bool = False) -> Stored:
    """Read the header of a matrix or vector file in any supported format."""
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise ValueError("every rank opens the file, so it cannot be a pipe or a device")
    with open(path, "rb") as file:
        start = file.read(_START_BYTES)
    gzipped = start.startswith(GZIP_START)
    if gzipped:
        with gzip.open(path) as unpacked:
            start = unpacked.read(_START_BYTES)
    is_petsc = petsc_binary.index_type(start) is not None
    if not (is_petsc or start.startswith((b"\x93NUMPY", b"PK"))):
        for signature, kind in _UNREAD.items():
            if re.match(signature, start):
                raise ValueError(f"it is {kind}")
        return matrix_market.open_matrix_market(path, vector=vector)
    if gzipped:
        raise ValueError("only Matrix Market files are read gzipped; gunzip this one first")
    if is_petsc:
        return petsc_binary.open_petsc_binary(path, vector=vector)
    if start.startswith(b"PK"):
        return numpy_files.open_npz(path)
    return numpy_files.open_npy(path, vector=vector)


def _write_npy(file: BinaryIO, vector: VectorStream) -> None:
    header = {"descr": vector.scalar.str, "fortran_order": False, "shape": (vector.size,)}
    np.lib.format.write_array_header_1_0(file, header)
    for piece in vector.pieces:
        file.write(piece.astype(vector.scalar, copy=False).data)


def _write_text(file: Any, vector: VectorStream) -> None:
    is_complex = vector.scalar.kind == "c"
    field = "complex" if is_complex else "real"
    file.write(f"%%MatrixMarket matrix array {field} general\n{vector.size} 1\n".encode())
    for piece in vector.pieces:
        np.savetxt(file, np.c_[piece.real, piece.imag] if is_complex else piece, fmt="%.16e")


def _write_gzipped_text(file: BinaryIO, vector: VectorStream) -> None:
    with gzip.GzipFile("", "wb", fileobj=file) as packed:
        _write_text(packed, vector)


_WRITERS: dict[str, VectorWriter] = {
    ".npy": _write_npy,
    ".mtx": _write_text,
    ".mtx.gz": _write_gzipped_text,
    **dict.fromkeys((".bin", ".dat", ".petsc", ".vec"), petsc_binary.write_vector),
}


def vector_writer(path: FilePath) -> VectorWriter:
    """Return the writer that the file's ending asks for. No ending means PETSc binary."""
    for ending, writer in _WRITERS.items():
        if str(path).lower().endswith(ending):
            return writer
    if not Path(path).suffix:
        return petsc_binary.write_vector
    raise ValueError(f"{path}: the name must end in one of {', '.join(_WRITERS)}")
