"""Measure chosen functions line by line, for memory_profiler's `@profile` or by name.

memory_profiler's own tracer is not used. It keeps its results until the function returns, which a
killed rank never does; it misses a spike within a line; and it miscounts increments in loops.
"""

import builtins
import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

from petsctorch.memory import probes, workers
from petsctorch.memory.listing import Lines, Listing
from petsctorch.memory.recorder import Recorder

_RUNS_ANNOUNCED = 3


class LineProfile:
    """Writes each line's runs, highest RSS and summed change to the recorder's journal."""

    def __init__(self, recorder: Recorder, names: Sequence[str]) -> None:
        self._journal, self._recorder = recorder.journal, recorder
        self._names = {name.replace(":", "."): name for name in names}
        self._unseen, self._is_worker = set(names), False
        self._chosen: dict[CodeType, bool] = {}
        self._lines: dict[tuple[CodeType, int], dict[str, int]] = {}
        self._listings: dict[CodeType, Listing] = {}
        setattr(builtins, "profile", self._decorate)  # noqa: B010
        recorder.account.after_import["memory_profiler"] = self._replace_decorator
        recorder.growth.line_profile = self._on_call
        if util := sys.modules.get("multiprocessing.util"):
            workers.provide_profile(util)
        else:
            recorder.account.after_import["multiprocessing.util"] = workers.provide_profile
        os.register_at_fork(after_in_child=self._leave_to_rank)
        if names:
            sys.settrace(self._on_call)

    def _leave_to_rank(self) -> None:
        """Keep a forked worker's figures from passing for the rank's."""
        self._is_worker = True
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _replace_decorator(self, module: Any) -> None:
        module.profile = self._decorate

    def _decorate(
        self, func: Any = None, stream: Any = None, precision: int = 1, *_: object, **__: object
    ) -> Any:
        if func is None:
            return functools.partial(self._decorate, stream=stream, precision=precision)
        if (code := getattr(inspect.unwrap(func), "__code__", None)) and not self._is_worker:
            self._chosen[code] = True
            if stream is not None:
                self._listings[code] = Listing(code, stream, precision)
            self._recorder.growth.end_trace()
            sys.settrace(self._on_call)
        return func

    def _is_named(self, frame: FrameType) -> bool:
        code = frame.f_code
        script = os.path.basename(code.co_filename).removesuffix(".py")
        module = frame.f_globals.get("__name__")
        spellings = [f"{module}.{code.co_qualname}", f"{script}.{code.co_qualname}"]
        if module == "__main__":
            spellings += [code.co_qualname, code.co_name]
        given = {self._names[name] for name in spellings if name in self._names}
        self._unseen -= given
        return bool(given)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        code = frame.f_code
        if (chosen := self._chosen.get(code)) is None:
            chosen = self._chosen[code] = bool(self._names) and self._is_named(frame)
        if not chosen:
            return None
        line, rss, peak = 0, 0, 0
        listing = self._listings.get(code)
        of_call: Lines = {}

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            nonlocal line, rss, peak
            if event in ("line", "return"):
                status = probes.proc_figures("status")
                now = status.get("VmRSS") or probes.rss()
                now_peak = status.get("VmHWM") or probes.peak_rss()
                own = now - self._recorder.rss_of_censuses  # One may have run within the line.
                if line:
                    highest = now_peak if now_peak > peak else now
                    self._record(code, line, own - rss, highest)
                    if listing:
                        listing.add(of_call, line, own - rss, highest)
                line, rss, peak = frame.f_lineno, own, now_peak
                if event == "line":
                    self._announce(code, line)
                elif listing:
                    listing.write(of_call)
            return frame.f_trace  # A trace of growth may have wrapped this function meanwhile.

        return on_line

    def _announce(self, code: CodeType, line: int) -> None:
        # If this line kills the rank, the report can name it exactly.
        if self._lines.get((code, line), {"runs": 0})["runs"] < _RUNS_ANNOUNCED:
            self._journal.write("at", place=(code.co_filename, line), grew=0)

    def _record(self, code: CodeType, line: int, change: int, rss: int) -> None:
        figures = self._lines.setdefault((code, line), {"runs": 0, "rss": 0, "change": 0})
        is_news = rss > 1.005 * figures["rss"] or (figures["runs"] + 1).bit_count() == 1
        figures["runs"] += 1
        figures["rss"] = max(figures["rss"], rss)
        figures["change"] += change
        if is_news:
            self._write(code, line)

    def _write(self, code: CodeType, line: int) -> None:
        function = (code.co_filename, code.co_firstlineno, code.co_qualname)
        self._journal.write("line", function=function, line=line, **self._lines[code, line])

    def finish(self) -> None:
        """Stop tracing, and write the final figures."""
        self._recorder.growth.end_trace()
        if self._chosen:
            sys.settrace(None)
        for code, line in self._lines:
            self._write(code, line)
        idle = {code for code, chosen in self._chosen.items() if chosen}
        idle -= {code for code, _ in self._lines}
        for name in sorted({code.co_qualname for code in idle} | self._unseen):
            text = f"no function named {name} was called, except perhaps in a thread or a worker"
            self._journal.write("note", text=text, if_on_all_ranks=True)
