"""Turn Ctrl-C into the end of a solve, and not into an error inside one of PETSc's callbacks."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from petsctorch.models.stepping.system import System


@contextmanager
def interrupts_as_faults(system: System) -> Iterator[None]:
    """A second Ctrl-C interrupts at once. A handler of the program's own is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def note(*_: object) -> None:
        if isinstance(system.fault, KeyboardInterrupt):
            raise KeyboardInterrupt
        system.fault = KeyboardInterrupt()

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is note:
            signal.signal(signal.SIGINT, signal.default_int_handler)
