"""Give `@profile(stream=...)` the listing that it asks for, with memory_profiler's own printer."""

from types import CodeType
from typing import TextIO

from petsctorch.memory.units import MIB

# As memory_profiler keeps them: by line, the summed change and highest RSS in MiB, and the runs.
Lines = dict[int, tuple[float, float, int]]


class Listing:
    """Writes one function's figures to the script's stream, for each call."""

    def __init__(self, code: CodeType, stream: TextIO, precision: int) -> None:
        import memory_profiler  # Only now: it brings asyncio and pdb into the rank's memory.

        self._show, self._stream, self._precision = memory_profiler.show_results, stream, precision
        self._profiler = memory_profiler.LineProfiler()
        self._profiler.code_map.add(code)
        self._shown: Lines = self._profiler.code_map.get(code, {})

    @staticmethod
    def add(lines: Lines, line: int, change: int, rss: int) -> None:
        """Count one run of a line, given in bytes."""
        summed, highest, runs = lines.get(line, (0, 0, 0))
        lines[line] = summed + change / MIB, max(highest, rss / MIB), runs + 1

    def write(self, lines: Lines) -> None:
        self._shown.clear()
        self._shown.update(lines)
        self._show(self._profiler, self._stream, self._precision)
