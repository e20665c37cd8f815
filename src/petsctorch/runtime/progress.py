"""Show on standard error how far a solve has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from petsctorch.runtime.output import say_on_stderr

Report = Callable[[float], None]

# A shorter solve needs no bar.
_PATIENCE_SECONDS = 2.0


@contextmanager
def progress_to(end: float, start: float, *, bar: bool, lines: bool) -> Iterator[Report]:
    """Yield a function to call with the simulated time.

    It draws a `bar` on a terminal; else it prints `lines`, one for each tenth, as suits a log.
    """
    if end > start and bar and sys.stderr is not None and sys.stderr.isatty():
        with ExitStack() as stack:
            yield _late_bar(stack, end, start)
    else:
        yield _tenths(end, start) if end > start and lines else lambda now: None


def _late_bar(stack: ExitStack, end: float, start: float) -> Report:
    began, shown = time.monotonic(), None

    def report(now: float) -> None:
        nonlocal shown
        if shown is None and time.monotonic() - began >= _PATIENCE_SECONDS:
            shown = _bar(stack, end, start)
        if shown is not None:
            shown(now)

    return report


def _bar(stack: ExitStack, end: float, start: float) -> Report:
    from rich.console import Console
    from rich.progress import Progress

    # Rich puts what the program prints above the bar, which must not take it out of a pipe.
    bar = Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    )
    task = bar.add_task("", total=1)
    stack.enter_context(bar)
    return lambda now: bar.update(
        task, description=f"t = {now:<9.4g}", completed=(now - start) / (end - start)
    )


def _tenths(end: float, start: float) -> Report:
    began, tenths = time.monotonic(), 0

    def report(now: float) -> None:
        nonlocal tenths
        if (reached := int(10 * ((now - start) / (end - start)))) > tenths:
            tenths = reached
            say_on_stderr(f"t = {now:.5g} of {end:g}, {time.monotonic() - began:.1f} s")

    return report
