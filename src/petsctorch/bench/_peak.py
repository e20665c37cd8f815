"""Measure the peak memory of a call."""

from collections.abc import Callable
from pathlib import Path

from petsctorch.memory.probes import malloc_trim, peak_rss, rss


def peak_growth(call: Callable[[], object]) -> int:
    """Return by how many bytes resident memory rises during a call. Needs Linux."""
    malloc_trim()
    Path("/proc/self/clear_refs").write_text("5")
    before = rss()
    call()
    return peak_rss() - before
