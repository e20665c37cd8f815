"""Record, from within a rank, which lines raise its peak and who owns its memory."""

import _thread
import os
import resource
import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from petsctorch.memory import probes
from petsctorch.memory.census import take_census
from petsctorch.memory.growth_watch import GrowthWatch
from petsctorch.memory.imports import ImportAccount
from petsctorch.memory.journal import Journal
from petsctorch.memory.petsc_hooks import PetscWatch
from petsctorch.memory.places import is_users, main_threads_lines, users_line
from petsctorch.memory.pulse import Pulse

# Never really sent, so no system call is interrupted: it only has Python run a handler.
_CENSUS_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGVTALRM)
_GROWTH_FOR_CENSUS = 1.03
_SHARE_OF_TIME_FOR_CENSUSES = 0.003
# A leap gets a census whatever the time spent, or a short run might have none near its peak.
# There can be only a few, since each is a fraction of all growth so far.
_LEAP, _SMALLEST_LEAP = 0.4, 24 << 20
_SMALLEST_GROWTH = 2 << 20
_SHARE_FOR_LEAKS, _FREE_SECONDS = 0.005, 0.3
_LINE_SECONDS = 0.04
# A short run needs more samples for its trend.
_SHORTEST_WAIT, _SHARE_OF_RUN_PER_WAIT = 0.01, 0.01

active: "Recorder | None" = None


class Recorder:
    """Installs its hooks when made, and writes to the journal until `finish`."""

    def __init__(self, journal: Journal, script: str, pulse: Pulse) -> None:
        global active
        self.journal = journal
        self.account = ImportAccount(os.path.dirname(os.path.realpath(script)))
        self.petsc = PetscWatch(self.account, pulse)
        self.growth = GrowthWatch(journal, self.account)
        self._pulse = pulse
        self.process = os.getpid()
        self.rss_of_censuses = 0
        self._fullest = self._allocated_at_census = 0
        self._census_seconds = self._leak_seconds = self._thread_seconds = 0.0
        self._in_census = self._in_handler = self._stopped = False
        self._unexplained = 0
        self._to_repeat: tuple[int, float] | None = None  # A census's RSS, and its time.
        self.account.watch()
        signal.signal(_CENSUS_SIGNAL, self._between_steps)
        threading.Thread(target=self._follow_peak, daemon=True).start()
        active = self

    def _between_steps(self, _: int, frame: FrameType | None) -> None:
        self._pulse.beat()
        # Python may run this handler within itself, or within the tracer.
        if self._in_handler or self.growth.is_measuring:
            return
        self._in_handler = True
        try:
            self.census_if_fuller(frame)
            if self._is_idle() and not self.petsc.is_making_dmda(frame):
                self.growth.tend(frame, lambda: self._census_if_grown(frame))
        finally:
            self._in_handler = False

    def census(self, frame: FrameType | None, *, trim: bool = False) -> dict[str, Any]:
        """Take a census in the main thread, and record it."""
        start, rss, began = time.thread_time(), probes.rss(), self.journal.seconds()
        self._in_census, again = True, self._should_repeat()
        try:
            with self.growth.paused():
                census = take_census(frame, self.account, self.petsc, trim=trim)
                place = users_line(frame)
                self.journal.write("census", **census, place=place, began=began, again=again)
        finally:
            self._in_census = False
            self.rss_of_censuses += probes.rss() - rss
            self._census_seconds += time.thread_time() - start
        self._fullest = max(self._fullest, census["rss"])
        self._allocated_at_census = probes.allocated()
        # A census often comes just as a call returns a large array, which no variable holds yet.
        before, self._unexplained = self._unexplained, census["owners"]["unexplained"]["bytes"]
        is_early = self._unexplained - before > _SMALLEST_LEAP and not again
        self._to_repeat = (census["rss"], self.journal.seconds()) if is_early else None
        return census

    def _should_repeat(self) -> bool:
        """Say whether the rank has moved on from a census that explained little, at that size."""
        if (early := self._to_repeat) is None:
            return False
        rss, seconds = early
        is_later = self.journal.seconds() - seconds > _SHORTEST_WAIT
        return is_later and not self._stopped and abs(probes.rss() - rss) < 0.01 * rss

    def census_if_fuller(self, frame: FrameType | None) -> None:
        """Take a census if the rank has outgrown the last one and there is time for it."""
        if self._wants_census() and not self.petsc.is_making_dmda(frame):
            self._census_without_harm(frame, trim=False)

    def _census_if_grown(self, frame: FrameType | None) -> None:
        # Many small objects make a census slow, and the other ranks wait for it.
        has_time = self._leak_seconds < _SHARE_FOR_LEAKS * self.growth.worked() + _FREE_SECONDS
        if has_time and abs(probes.allocated() - self._allocated_at_census) > _SMALLEST_GROWTH:
            start = time.thread_time()
            self._census_without_harm(frame, trim=False)
            self._leak_seconds += time.thread_time() - start

    def _is_due(self, rss: int) -> bool:
        if self._should_repeat():
            return True
        if self._census_seconds < _SHARE_OF_TIME_FOR_CENSUSES * self.journal.seconds():
            return rss > _GROWTH_FOR_CENSUS * self._fullest
        known = max(self._fullest, self.account.taken["rss"])
        return rss - known > max(_SMALLEST_LEAP, _LEAP * (known - self.account.taken["rss"]))

    def _is_idle(self) -> bool:
        return not (self._in_census or self.account.busy or self._stopped)

    def _wants_census(self) -> bool:
        return self._is_idle() and self._is_due(probes.rss())

    def _census_without_harm(self, frame: FrameType | None, *, trim: bool) -> None:
        try:
            self.census(frame, trim=trim)
        except Exception as error:  # It runs in the midst of the user's code.
            self._fullest, self._to_repeat = probes.rss(), None
            self.journal.write("note", text=f"a census failed: {error!r}")

    def _follow_peak(self) -> None:
        peak, written_at = probes.peak_rss(), 0.0
        # After a call that holds the GIL, this wakes while the rank is still on that call's line.
        while True:
            wait = max(_SHORTEST_WAIT, _SHARE_OF_RUN_PER_WAIT * self.growth.worked())
            time.sleep(_LINE_SECONDS if self.account.busy else min(_LINE_SECONDS, wait))
            if self._stopped:
                return
            grew = max(0, probes.peak_in(resource.getrusage(resource.RUSAGE_SELF)) - peak)
            now = self.journal.seconds()
            if grew or now - written_at > 0.25 + now / 200:
                place = next(iter(main_threads_lines()), None)
                self.journal.write("at", place=place, grew=grew)
                peak, written_at = peak + grew, now
            is_growing = not self._in_census and self.growth.sample()
            if is_growing or self._pulse.is_wanted or (self._is_due(peak) and self._wants_census()):
                # Only between the main thread's own steps is PETSc's memory safe to read.
                _thread.interrupt_main(_CENSUS_SIGNAL)
            self._thread_seconds = time.thread_time()

    def finish(self, code: int) -> None:
        """Take the last census. While an exception is being handled, its frames count too."""
        self._stopped = True
        self.growth.end_trace()
        raised_in = [(f, line) for f, line in traceback.walk_tb(sys.exc_info()[2]) if is_users(f)]
        frame, line = raised_in[-1] if raised_in else (None, 0)
        if frame:
            self.journal.write("at", place=(frame.f_code.co_filename, line), grew=0)
        start = time.thread_time()
        pss, uss = probes.pss_and_uss()
        self.journal.write("shares", rss=probes.rss(), pss=pss, uss=uss)
        self._census_seconds += time.thread_time() - start
        self._census_without_harm(frame, trim=True)
        self.journal.write("end", code=code, cost=self._census_seconds + self._thread_seconds)
