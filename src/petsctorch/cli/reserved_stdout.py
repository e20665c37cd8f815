"""Keep standard output for a command's result alone."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from petsctorch.runtime.output import drain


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
        drain(sys.stderr)
        return super().write(text)
