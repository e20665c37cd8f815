"""Read and write files without letting go of the GIL.

petsc4py holds the GIL for the whole of a solve. Each time the sampling thread let go, it would wait
for one more solve, and a loop of solves would be sampled too rarely to show a trend.
"""

import ctypes
import os

_LIBC = ctypes.PyDLL(None)
_START_BYTES = 256


def read_start(path: bytes) -> bytes:
    """Return the start of a text file, or nothing if it cannot be read."""
    text = ctypes.create_string_buffer(_START_BYTES)
    if (file := _LIBC.open(path, os.O_RDONLY | os.O_CLOEXEC)) >= 0:
        _LIBC.read(file, text, ctypes.c_size_t(_START_BYTES))
        _LIBC.close(file)
    return text.value


def write(file: int, data: bytes) -> None:
    """Write to a file descriptor in one call, and ignore a failure."""
    _LIBC.write(file, data, ctypes.c_size_t(len(data)))
