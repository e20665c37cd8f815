"""Pick a reader by a file's content, and a writer by its name."""

import gzip
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from petsctorch.io import matrix_market, numpy_files, petsc_binary
from petsctorch.io.stored import FilePath, Stored

VectorWriter = Callable[[BinaryIO, np.ndarray, np.dtype], None]


def open_stored(path: FilePath, *, vector: bool = False) -> Stored:
    """Read the header of a matrix or vector file in any supported format."""
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise ValueError("every rank opens the file, so it cannot be a pipe or a device")
    with open(path, "rb") as file:
        start = file.read(8)
    gzipped = start.startswith(b"\x1f\x8b")
    if gzipped:
        with gzip.open(path) as unpacked:
            start = unpacked.read(8)
    is_petsc = petsc_binary.index_type(start) is not None
    if not (is_petsc or start.startswith((b"\x93NUMPY", b"PK"))):
        return matrix_market.open_matrix_market(path, vector=vector)
    if gzipped:
        raise ValueError("only Matrix Market files are read gzipped; gunzip this one first")
    if is_petsc:
        return petsc_binary.open_petsc_binary(path, vector=vector)
    if start.startswith(b"PK"):
        return numpy_files.open_npz(path)
    return numpy_files.open_npy(path, vector=vector)


def _write_npy(file: BinaryIO, values: np.ndarray, index: np.dtype) -> None:
    np.save(file, values, allow_pickle=False)


def _write_text(file: Any, values: np.ndarray, index: np.dtype) -> None:
    is_complex = np.iscomplexobj(values)
    field = "complex" if is_complex else "real"
    file.write(f"%%MatrixMarket matrix array {field} general\n{len(values)} 1\n".encode())
    np.savetxt(file, np.c_[values.real, values.imag] if is_complex else values, fmt="%.16e")


def _write_gzipped_text(file: BinaryIO, values: np.ndarray, index: np.dtype) -> None:
    with gzip.GzipFile("", "wb", fileobj=file) as packed:
        _write_text(packed, values, index)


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
