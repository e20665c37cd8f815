"""Record, from within a rank, which lines raise its peak and who owns its memory."""

import _thread
import os
import resource
import signal
import sys
import sysconfig
import threading
import time
from types import FrameType
from typing import Any

from petsctorch.memory import probes
from petsctorch.memory.census import take_census
from petsctorch.memory.imports import ImportAccount
from petsctorch.memory.journal import Journal
from petsctorch.memory.monitor import SAMPLE_SECONDS
from petsctorch.memory.petsc_hooks import PetscWatch

# Never really sent, so no system call is interrupted: it only has Python run a handler.
_CENSUS_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGVTALRM)
_GROWTH_FOR_CENSUS = 1.03
_SHARE_OF_TIME_FOR_CENSUSES = 0.008
# Enough for a few censuses, without which a short run would have no owners at its peak.
_FREE_SECONDS = 0.05
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)

active: "Recorder | None" = None


def users_line(frame: FrameType | None) -> tuple[str, int] | None:
    """Return the file and line of the innermost frame that is not a library's."""
    while frame:
        path = frame.f_code.co_filename
        is_script = frame.f_globals.get("__name__") == "__main__"
        # Frames of Cython code and of `exec` have no file to show.
        if os.path.isabs(path) and (is_script or not path.startswith(_LIBRARIES)):
            return path, frame.f_lineno or 0
        frame = frame.f_back
    return None


class Recorder:
    """Installs its hooks when made, and writes to the journal until `finish`."""

    def __init__(self, journal: Journal, script: str) -> None:
        global active
        self.journal = journal
        self.account = ImportAccount(os.path.dirname(os.path.realpath(script)))
        self.petsc = PetscWatch(self.account)
        self.process = os.getpid()
        self._fullest = 0
        self._census_seconds = self._thread_seconds = 0.0
        self._stop = threading.Event()
        self._in_census = False
        self.account.watch()
        signal.signal(_CENSUS_SIGNAL, lambda _, frame: self.census_if_fuller(frame))
        threading.Thread(target=self._follow_peak, daemon=True).start()
        active = self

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
        if self._wants_census():
            self._census_without_harm(frame, trim=False)

    def _wants_census(self) -> bool:
        allowed = _FREE_SECONDS + _SHARE_OF_TIME_FOR_CENSUSES * self.journal.seconds()
        return (
            not (self._in_census or self.account.busy or self._stop.is_set())
            and self._census_seconds < allowed
            and probes.rss() > _GROWTH_FOR_CENSUS * self._fullest
        )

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
        while not self._stop.is_set():
            time.sleep(SAMPLE_SECONDS)
            grew = max(0, probes.peak_in(resource.getrusage(resource.RUSAGE_SELF)) - peak)
            now = self.journal.seconds()
            if grew or now - written_at > 0.25 + now / 200:
                place = users_line(sys._current_frames().get(main))
                self.journal.write("at", place=place, grew=grew)
                peak, written_at = peak + grew, now
            if peak > _GROWTH_FOR_CENSUS * self._fullest and self._wants_census():
                # Only between the main thread's own steps is PETSc's memory safe to read.
                _thread.interrupt_main(_CENSUS_SIGNAL)
            self._thread_seconds = time.thread_time()

    def finish(self, code: int) -> None:
        """Take the last census. While an exception is being handled, its frames count too."""
        self._stop.set()
        frame, trace = None, sys.exc_info()[2]
        while trace:
            frame, trace = trace.tb_frame, trace.tb_next
        if code and (place := users_line(frame)):
            self.journal.write("at", place=place, grew=0)
        start = time.thread_time()
        pss, uss = probes.pss_and_uss()
        self.journal.write("shares", rss=probes.rss(), pss=pss, uss=uss)
        self._census_seconds += time.thread_time() - start
        self._census_without_harm(frame, trim=True)
        self.journal.write("end", code=code, cost=self._census_seconds + self._thread_seconds)
