"""What the readers and writers of matrix and vector files share, and how they name a fault."""

from __future__ import annotations

import contextlib
import gzip
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import scipy.sparse

# For the formats that every rank must read from end to end.
_ENTRY_LIMIT = 100_000_000

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Stored:
    """A file whose header has been read. A vector is a matrix with one column.

    `read_rows(start, stop)` returns those rows with all columns. It is not collective.
    """

    shape: tuple[int, int]
    entries: int
    read_rows: Callable[[int, int], scipy.sparse.csr_array]
    block_size: int = 1
    symmetric: bool = False


@dataclass(frozen=True)
class VectorStream:
    """A vector to write, in consecutive pieces, with the types that the file is to have."""

    size: int
    scalar: np.dtype
    index: np.dtype
    pieces: Iterable[np.ndarray]


def require_within_limit(entries: int, kind: str) -> None:
    """Refuse a file that is too large for a format that cannot be read in parts."""
    if entries > _ENTRY_LIMIT:
        raise ValueError(
            f"{entries:,} entries are too many: the limit for {kind} is {_ENTRY_LIMIT:,}; "
            "PETSc binary files may be larger"
        )


def as_column(values: np.ndarray) -> scipy.sparse.csr_array:
    """Return a vector's values as rows of one entry each."""
    import scipy.sparse  # Late, since PyClaw's frames need this module and no SciPy.

    starts = np.arange(len(values) + 1)
    return scipy.sparse.csr_array((values, 0 * starts[1:], starts), shape=(len(values), 1))


@contextlib.contextmanager
def naming_file(path: FilePath) -> Iterator[None]:
    """Put the file's name before the cause of any failure to read it."""
    try:
        yield
    except EOFError:
        raise ValueError(f"{path}: the file is truncated") from None
    except (gzip.BadGzipFile, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(f"{path}: the compressed data is truncated or damaged ({error})") from None
    except OSError as error:
        raise type(error)(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise MemoryError(f"{path}: too large for this machine's memory") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
