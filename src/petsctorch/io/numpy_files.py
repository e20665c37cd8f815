"""Read SciPy's `.npz` matrices and NumPy's `.npy` arrays. Nothing is ever unpickled."""

import io
import math
import os
import tokenize
import zipfile
from typing import IO, Any

import numpy as np
import scipy.sparse

from petsctorch.io.stored import FilePath, Stored, as_column, require_within_limit

_LONGEST_HEADER = 1 << 14
_LARGEST_ITEM = 16


def _array_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], int]:
    """Return the shape of the `.npy` data in `file` and its end, if that is within `size` bytes."""
    npy = np.lib.format
    # NumPy would set aside as much memory as the header says that it is long.
    start = io.BytesIO(file.read(_LONGEST_HEADER))
    try:
        version = npy.read_magic(start)
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(start)
        if min(shape, default=0) < 0:
            raise ValueError
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise ValueError("the file is truncated or damaged within an array's header") from None
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled objects, which are never loaded; "
            "save a sparse matrix with scipy.sparse.save_npz"
        )
    needed = start.tell() + math.prod(shape) * dtype.itemsize
    if needed > size:
        raise ValueError(
            f"the file is truncated: an array of shape {shape} needs {needed:,} bytes "
            f"but has {size:,}"
        )
    return shape, needed


def _as_numbers(values: Any) -> Any:
    if values.dtype.kind not in "biufc":
        raise ValueError(f"it holds {values.dtype}, not numbers")
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def open_npy(path: FilePath, *, vector: bool) -> Stored:
    """Open a vector, which may be one row or one column, or a dense matrix."""
    with open(path, "rb") as file:
        shape, end = _array_header(file, os.path.getsize(path))
        file.seek(end)
        # Several arrays may be saved to one file, of which NumPy too reads the first.
        if file.read(6) not in (b"", np.lib.format.MAGIC_PREFIX):
            raise ValueError(f"the file is damaged: it holds more than an array of shape {shape}")
    if not math.prod(shape):
        raise ValueError(f"it is empty, with shape {shape}")
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if vector and array.size == max(shape, default=1):
        flat = array.reshape(-1)
        return Stored((flat.size, 1), flat.size, lambda i, j: as_column(_as_numbers(flat[i:j])))
    if array.ndim != 2:
        raise ValueError(f"an array of shape {shape} is not a {'vector' if vector else 'matrix'}")
    require_within_limit(array.size, "a dense array")
    return Stored(
        array.shape, array.size, lambda i, j: scipy.sparse.csr_array(_as_numbers(array[i:j]))
    )


def open_npz(path: FilePath) -> Stored:
    """Load all of a matrix that `scipy.sparse.save_npz` wrote, in any of its formats."""
    try:
        _check_archive(path)
    except (NotImplementedError, RuntimeError) as error:  # zipfile's words for a strange archive.
        raise ValueError(f"the archive is damaged or encrypted ({error})") from None
    try:
        _check_indices(path)
        matrix = scipy.sparse.load_npz(path)
        # SciPy's conversions trust the indices, and crash on wrong ones.
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    except MemoryError:
        raise
    except Exception as error:  # SciPy takes the arrays on trust, and fails in many ways.
        cause = " ".join(str(error).split())
        raise ValueError(f"the sparse matrix in it is damaged ({cause})") from None
    if matrix.ndim != 2:
        raise ValueError(f"an array of shape {matrix.shape} is not a matrix")
    matrix.data = _as_numbers(matrix.data)
    height, width = getattr(matrix, "blocksize", (1, 1))
    return Stored(
        matrix.shape,
        matrix.data.size,
        lambda start, stop: scipy.sparse.csr_array(matrix)[start:stop],
        block_size=height if height == width else 1,
    )


def _check_archive(path: FilePath) -> None:
    """Refuse what is no matrix, or too large, from the headers alone."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if "format.npy" not in names:
            raise ValueError(
                f"it is a zip archive of {names[:6]}, not a matrix from scipy.sparse.save_npz"
            )
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("the archive is damaged, or was packed by another tool than NumPy")
            with archive.open(member) as file:
                shape, end = _array_header(file, member.file_size)
            # A checksum is tested only if its member is read to the end.
            if end != member.file_size:
                raise ValueError(f"it is damaged: {member.filename!r} is longer than its array")
            least = (member.file_size - _LONGEST_HEADER) // _LARGEST_ITEM
            require_within_limit(max(math.prod(shape), least), ".npz files")


def _check_indices(path: FilePath) -> None:
    """Refuse the indices that SciPy would round, wrap around, or pass over in its own check."""
    with np.load(path, allow_pickle=False) as arrays:
        longest = max(arrays["shape"])
        for name in sorted({"indices", "indptr", "row", "col", "coords", "offsets"} & {*arrays}):
            indices = arrays[name]
            if indices.dtype.kind not in "iu":
                raise ValueError(f"{name} holds {indices.dtype}, not integers")
            if name == "indptr" and (indices[1:] < indices[:-1]).any():
                raise ValueError("indptr decreases")
            if name == "offsets" and (abs(indices) >= max(longest, 2**31)).any():
                raise ValueError("a diagonal lies far outside it")
