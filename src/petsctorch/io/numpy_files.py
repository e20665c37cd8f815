"""Read SciPy's `.npz` matrices and NumPy's `.npy` arrays. Nothing is ever unpickled."""

import math
import os
import tokenize
import zipfile
from typing import IO, Any

import numpy as np
import scipy.sparse

from petsctorch.io.stored import FilePath, Stored, as_column, require_within_limit


def _array_header(file: IO[bytes], size: int) -> tuple[int, ...]:
    """Return the shape of the `.npy` data in `file`, once it is known to fit in `size` bytes."""
    npy = np.lib.format
    try:
        version = npy.read_magic(file)
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise ValueError("the file is truncated or damaged within an array's header") from None
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled objects, which are never loaded; "
            "save a sparse matrix with scipy.sparse.save_npz"
        )
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    if needed > size:
        raise ValueError(
            f"the file is truncated: an array of shape {shape} needs {needed:,} bytes "
            f"but has {size:,}"
        )
    return shape


def _as_numbers(values: Any) -> Any:
    if values.dtype.kind not in "biufc":
        raise ValueError(f"it holds {values.dtype}, not numbers")
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def open_npy(path: FilePath, *, vector: bool) -> Stored:
    """Open a vector, which may be one row or one column, or a dense matrix."""
    with open(path, "rb") as file:
        shape = _array_header(file, os.path.getsize(path))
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
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                with archive.open(member) as file:
                    shape = _array_header(file, member.file_size)
                require_within_limit(max(math.prod(shape), member.file_size // 17), ".npz files")
        with np.load(path, allow_pickle=False) as arrays:
            names = arrays.files
        if "format" not in names:
            raise ValueError(
                f"it holds the arrays {names[:6]}, not a matrix from scipy.sparse.save_npz"
            )
    except (NotImplementedError, RuntimeError) as error:  # zipfile's words for a strange archive.
        raise ValueError(f"the archive is damaged or encrypted ({error})") from None
    try:
        matrix = scipy.sparse.load_npz(path)
        # SciPy's conversions trust the indices, and crash on wrong ones.
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    except (ValueError, LookupError, TypeError, OverflowError, NotImplementedError) as error:
        raise ValueError(f"the sparse matrix in it is damaged ({error})") from None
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
