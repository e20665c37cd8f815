"""Record a rank's levels, and trace its lines whenever they show steady growth."""

import contextlib
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from types import FrameType

from petsctorch.memory import probes
from petsctorch.memory.growth import accounts_for
from petsctorch.memory.imports import ImportAccount
from petsctorch.memory.journal import Journal
from petsctorch.memory.keeping import KeepingTrace
from petsctorch.memory.places import main_threads_lines
from petsctorch.memory.trend import Level, Trend, steady_growth

# Levels are written ever more rarely, so that a journal of days stays small.
_SHARE_OF_RUN_PER_LEVEL = 0.005
_SHARE_OF_TIME_FOR_SAMPLES, _SHARE_OF_TIME_FOR_TRENDS = 0.02, 0.003
_SHORTEST_TRACE_SECONDS = 0.3  # It sees whole steps of a loop, so a few would skew the shares.
_SHARE_OF_TIME_FOR_TRACES = 0.005
# Until a trace has found the lines, the next may cost this much more, in seconds.
_FIRST_BUDGET = 1.0
_MOST_ORIGINS = 24


class GrowthWatch:
    """`sample` belongs to the sampling thread, and the other methods to the main one."""

    def __init__(self, journal: Journal, account: ImportAccount) -> None:
        # The one other tracer that a trace can work beside. It leaves a debugger's alone.
        self.line_profile: Callable[..., object] | None = None
        self._journal, self._account = journal, account
        self._levels: list[Level] = []
        self._lowest: tuple[int, ...] = ()
        self._next_sample = self._next_trend = self._next_trace = self._spent = self._rate = 0.0
        self._trend: Trend | None = None
        self._trace: KeepingTrace | None = None
        self._last_traced = self._found_at = self._cost_of_finding = 0.0
        os.register_at_fork(after_in_child=self._abandon_trace)

    def worked(self) -> float:
        """Return the seconds so far, without those of imports, compiling, tracing and censuses."""
        spent = self._spent + (trace.cost if (trace := self._trace) else 0)
        return self._journal.seconds() - self._account.seconds - spent

    def sample(self) -> bool:
        """Measure the rank, and say whether `tend` has work."""
        now, start = self._journal.seconds(), time.thread_time()
        if self._account.busy:
            return False
        if now >= self._next_sample:
            self._add_level(now)
            self._next_sample = now + (time.thread_time() - start) / _SHARE_OF_TIME_FOR_SAMPLES
        if self._trace is None and now >= max(self._next_trend, self._next_trace):
            start = time.thread_time()
            self._trend = steady_growth(self._levels)
            self._next_trend = now + (time.thread_time() - start) / _SHARE_OF_TIME_FOR_TRENDS
        return bool(self._trend or self._trace)

    def _add_level(self, now: float) -> None:
        site = zlib.crc32(ascii(main_threads_lines()).encode())
        taken = self._account.taken
        mapped, rss = probes.mapped_and_rss()
        sizes = [rss, mapped, probes.allocated()]
        net = [size - taken[kind] for size, kind in zip(sizes, Level._fields[3:6], strict=True)]
        self._lowest = tuple(map(min, net, self._lowest or net))
        worked, last = self.worked(), self._levels[-1].worked if self._levels else 0.0
        if worked - last > _SHARE_OF_RUN_PER_LEVEL * worked:
            rss, mapped, allocated = self._lowest
            level = Level(
                round(now, 4), round(worked, 4), site, rss, mapped, allocated, taken["rss"]
            )
            self._levels.append(level)
            self._journal.write("level", **level._asdict())
            self._lowest = ()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the report's own work out of a trace, and out of the time that rates are per."""
        start = self.worked()
        with self._trace.paused() if self._trace else contextlib.nullcontext():
            yield
        self._spent += self.worked() - start

    @property
    def is_measuring(self) -> bool:
        """Whether the main thread is within the tracer, which must not be entered twice."""
        return bool(self._trace and self._trace.is_measuring)

    def tend(self, frame: FrameType | None, take_census: Callable[[], None]) -> None:
        """Start or end a trace if it is time. Censuses round it show which objects pile up."""
        now = self._journal.seconds()
        if self._trace and (now >= self._next_trace or not self._trace.is_running):
            self.end_trace()
            take_census()
        elif self._trend and now >= self._next_trace:
            trend, self._trend = self._trend, None
            seconds = max(_SHORTEST_TRACE_SECONDS, (now - trend.first.seconds) / 2)
            self._next_trace, self._rate = now + seconds, trend.rate
            take_census()
            if sys.gettrace() in (None, self.line_profile) and (budget := self._budget(trend)):
                self._trace = KeepingTrace(min(seconds / 2, budget))
                self._trace.start(frame)
        elif self._trace:
            # One line may run for the whole trace, and is charged bit by bit.
            with self._trace.paused():
                pass

    def _budget(self, trend: Trend) -> float:
        """Return the seconds that a trace may cost now."""
        saved_up = _SHARE_OF_TIME_FOR_TRACES * (self._journal.seconds() - self._last_traced)
        if self._found_at < trend.first.seconds:
            return _FIRST_BUDGET + saved_up
        # A trace that is cut shorter than the last good one would find nothing.
        return saved_up if saved_up > self._cost_of_finding else 0

    def end_trace(self) -> None:
        """Write what the trace has found, if there is one."""
        if (trace := self._trace) is None:
            return
        self._abandon_trace()
        self._spent += trace.cost
        kept = sorted(trace.kept().items(), key=lambda item: -item[1])[:_MOST_ORIGINS]
        span = max(0, trace.stopped - trace.started - trace.cost) / 2
        self._last_traced = self._journal.seconds()
        if accounts_for(sum(nbytes for _, nbytes in kept), self._rate * span):
            self._found_at, self._cost_of_finding = self._last_traced, trace.cost
        lines = [{"place": place, "phase": phase, "bytes": n} for (place, phase), n in kept]
        threads = threading.active_count() > 2  # The main one, and the one that samples.
        self._journal.write("kept", lines=lines, span=span, threads=threads, cost=trace.cost)

    def _abandon_trace(self) -> None:
        if self._trace:
            self._trace.stop()
        self._trace = None
