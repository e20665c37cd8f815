"""Record, from within a rank, which lines raise its peak and who owns its memory."""

import _thread
import os
import resource
import signal
import sys
import sysconfig
import threading
import time
import traceback
from types import FrameType
from typing import Any

from petsctorch.memory import probes
from petsctorch.memory.census import take_census
from petsctorch.memory.imports import ImportAccount
from petsctorch.memory.journal import Journal
from petsctorch.memory.petsc_hooks import PetscWatch
from petsctorch.memory.pulse import Pulse
from petsctorch.runtime.script import run_script

# Never really sent, so no system call is interrupted: it only has Python run a handler.
_CENSUS_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGVTALRM)
_GROWTH_FOR_CENSUS = 1.03
_SHARE_OF_TIME_FOR_CENSUSES = 0.003
# A leap gets a census whatever the time spent, or a short run might have none near its peak.
# There can be only a few, since each is a fraction of all growth so far.
_LEAP, _SMALLEST_LEAP = 0.4, 24 << 20
_LINE_SECONDS = 0.04
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)

active: "Recorder | None" = None


def _is_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    is_script = frame.f_globals.get("__name__") == "__main__"
    # Frames of Cython code and of `exec` have no file to show.
    return os.path.isabs(path) and (is_script or not path.startswith(_LIBRARIES))


def users_line(frame: FrameType | None) -> tuple[str, int] | None:
    """Return the file and line of the innermost frame that is not a library's."""
    while frame and not _is_users(frame):
        frame = None if frame.f_code is run_script.__code__ else frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else None


class Recorder:
    """Installs its hooks when made, and writes to the journal until `finish`."""

    def __init__(self, journal: Journal, script: str, pulse: Pulse) -> None:
        global active
        self.journal = journal
        self.account = ImportAccount(os.path.dirname(os.path.realpath(script)))
        self.petsc = PetscWatch(self.account, pulse)
        self._pulse = pulse
        self.process = os.getpid()
        self._fullest = 0
        self._census_seconds = self._thread_seconds = 0.0
        self._in_census = self._stopped = False
        self.account.watch()
        signal.signal(_CENSUS_SIGNAL, self._between_steps)
        threading.Thread(target=self._follow_peak, daemon=True).start()
        active = self

    def _between_steps(self, _: int, frame: FrameType | None) -> None:
        self._pulse.beat()
        self.census_if_fuller(frame)

    def census(self, frame: FrameType | None, *, trim: bool = False) -> dict[str, Any]:
        """Take a census in the main thread, and record it."""
        start = time.thread_time()
        self._in_census = True
        try:
            census = take_census(frame, self.account, self.petsc, trim=trim)
            self.journal.write("census", **census, place=users_line(frame))
        finally:
            self._in_census = False
            self._census_seconds += time.thread_time() - start
        self._fullest = max(self._fullest, census["rss"])
        return census

    def census_if_fuller(self, frame: FrameType | None) -> None:
        """Take a census if the rank has outgrown the last one and there is time for it."""
        if self._wants_census() and not self.petsc.is_making_dmda(frame):
            self._census_without_harm(frame, trim=False)

    def _is_due(self, rss: int) -> bool:
        if self._census_seconds < _SHARE_OF_TIME_FOR_CENSUSES * self.journal.seconds():
            return rss > _GROWTH_FOR_CENSUS * self._fullest
        known = max(self._fullest, self.account.taken["rss"])
        return rss - known > max(_SMALLEST_LEAP, _LEAP * (known - self.account.taken["rss"]))

    def _wants_census(self) -> bool:
        idle = not (self._in_census or self.account.busy or self._stopped)
        return idle and self._is_due(probes.rss())

    def _census_without_harm(self, frame: FrameType | None, *, trim: bool) -> None:
        try:
            self.census(frame, trim=trim)
        except Exception as error:  # It runs in the midst of the user's code.
            self._fullest = probes.rss()
            self.journal.write("note", text=f"a census failed: {error!r}")

    def _follow_peak(self) -> None:
        main = threading.main_thread().ident or 0
        peak, written_at = probes.peak_rss(), 0.0
        # After a call that holds the GIL, this wakes while the rank is still on that call's line.
        while True:
            time.sleep(_LINE_SECONDS)
            if self._stopped:
                return
            grew = max(0, probes.peak_in(resource.getrusage(resource.RUSAGE_SELF)) - peak)
            now = self.journal.seconds()
            if grew or now - written_at > 0.25 + now / 200:
                place = users_line(sys._current_frames().get(main))
                self.journal.write("at", place=place, grew=grew)
                peak, written_at = peak + grew, now
            if self._pulse.is_wanted or (self._is_due(peak) and self._wants_census()):
                # Only between the main thread's own steps is PETSc's memory safe to read.
                _thread.interrupt_main(_CENSUS_SIGNAL)
            self._thread_seconds = time.thread_time()

    def finish(self, code: int) -> None:
        """Take the last census. While an exception is being handled, its frames count too."""
        self._stopped = True
        raised_in = [(f, line) for f, line in traceback.walk_tb(sys.exc_info()[2]) if _is_users(f)]
        frame, line = raised_in[-1] if raised_in else (None, 0)
        if frame:
            self.journal.write("at", place=(frame.f_code.co_filename, line), grew=0)
        start = time.thread_time()
        pss, uss = probes.pss_and_uss()
        self.journal.write("shares", rss=probes.rss(), pss=pss, uss=uss)
        self._census_seconds += time.thread_time() - start
        self._census_without_harm(frame, trim=True)
        self.journal.write("end", code=code, cost=self._census_seconds + self._thread_seconds)
