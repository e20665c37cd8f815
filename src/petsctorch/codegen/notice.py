"""Say that a long compilation is running, so that it is not taken for a hang."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from petsctorch.runtime.launcher import launcher_rank
from petsctorch.runtime.output import say_on_stderr

_PATIENCE_SECONDS = 2.0


@contextmanager
def compiling(subject: str) -> Iterator[None]:
    """Write one line on standard error, on rank 0, if the block takes long."""
    timer = threading.Timer(_PATIENCE_SECONDS, say_on_stderr, [f"petsctorch: compiling {subject}"])
    if not launcher_rank():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
