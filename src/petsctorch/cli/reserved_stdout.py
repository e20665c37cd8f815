"""Keep standard output for a command's result alone."""

import contextlib
import fcntl
import io
import os
import stat
import sys
import termios
import time
from collections.abc import Iterator
from typing import TextIO

# A reader may leave standard error for later.
_SECONDS_TO_DRAIN = 2.0


@contextlib.contextmanager
def reserved_stdout(reserve: bool) -> Iterator[TextIO]:
    """Yield the stream for the command's result.

    With `reserve`, all else that goes to standard output from now on goes to standard error,
    even PETSc's monitors and what it prints at exit.
    """
    if not reserve:
        yield sys.stdout
        return
    sys.stdout.flush()
    with _AfterStandardError(os.fdopen(os.dup(1), "wb")) as result:
        os.dup2(2, 1)
        yield result


class _AfterStandardError(io.TextIOWrapper):
    """Writes only once the launcher has taken all of standard error. Write none afterwards.

    Open MPI reads a rank's output in pieces, and joins a piece that ends within a line to the next
    that it reads from that rank, on either stream.
    """

    def write(self, text: str) -> int:
        sys.stderr.flush()
        deadline = time.monotonic() + _SECONDS_TO_DRAIN
        while _unread(2) and time.monotonic() < deadline:
            time.sleep(0.002)
        return super().write(text)


def _unread(descriptor: int) -> bool:
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return False
    return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
