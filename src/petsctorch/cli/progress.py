"""Show on standard error how far a run has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from petsctorch.runtime.output import say_on_stderr


@contextmanager
def progress_to(
    end: float, start: float, label: str, *, shown: bool
) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with the simulated time: a bar on a terminal, else plain lines."""
    console = Console(stderr=True)
    if not shown:
        yield lambda now: None
    elif console.is_terminal:
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=end - start)
            yield lambda now: bar.update(task, completed=now - start)
    else:
        # Under mpiexec or in a batch job's log, a line for each tenth.
        began, tenths = time.monotonic(), 0

        def report(now: float) -> None:
            nonlocal tenths
            if end > start and (reached := int(10 * (now - start) / (end - start))) > tenths:
                tenths, elapsed = reached, time.monotonic() - began
                say_on_stderr(f"{label}: t = {now:.5g} of {end:g}, {elapsed:.1f} s")

        yield report
