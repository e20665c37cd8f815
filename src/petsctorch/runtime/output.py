"""Get what a rank prints past the launcher, whole."""

import contextlib
import fcntl
import os
import stat
import sys
import termios
import time
from typing import TextIO

# A reader may leave a stream for later.
_SECONDS_TO_DRAIN = 2.0


def drain(stream: TextIO) -> None:
    """Flush a stream, and if it is a pipe, give its reader a moment to empty it."""
    with contextlib.suppress(OSError, ValueError):  # It may be closed, or no file at all.
        stream.flush()
        deadline = time.monotonic() + _SECONDS_TO_DRAIN
        while _unread(stream.fileno()) and time.monotonic() < deadline:
            time.sleep(0.002)


def _unread(descriptor: int) -> bool:
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return False
    return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))


def say_on_stderr(line: str) -> None:
    """Write a line in one piece. `print` takes two, and Open MPI may move the first to stdout."""
    sys.stderr.write(f"{line}\n")
    sys.stderr.flush()
