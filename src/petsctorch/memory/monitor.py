"""Watch a rank from its parent process.

A thread within the rank would not do: petsc4py holds the GIL for the whole of a solve, and a
SIGKILL ends the thread too. The parent learns how the rank ended, and its exact peak.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

from petsctorch.memory import probes
from petsctorch.memory.deadlock import DeadlockWatch
from petsctorch.memory.journal import Journal
from petsctorch.runtime.output import say_on_stderr

SAMPLE_SECONDS = 0.1
_NOTABLE_CHANGE = 0.005
_SHARE_OF_TIME_FOR_PSS = 0.001
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


def fork_rank() -> int:
    """Return 0 in a new process that is to be the rank, and that process's id in the monitor."""
    sys.stdout.flush()
    sys.stderr.flush()
    rank = os.fork()
    if rank == 0 and sys.platform == "linux":
        # The launcher knows only the monitor. If it kills that, the rank must not stay behind.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    return rank


def _rss_and_peak(rank: int) -> tuple[int | None, int | None]:
    if sys.platform == "linux":
        status = probes.proc_figures("status", rank)
        return status.get("VmRSS"), status.get("VmHWM")
    import psutil

    try:
        return psutil.Process(rank).memory_info().rss, None
    except psutil.Error:
        return None, None


def _wait_unless_child_ends(seconds: float) -> None:
    if sys.platform == "linux":
        signal.sigtimedwait([signal.SIGCHLD], seconds)
    else:
        time.sleep(seconds)


def monitor(rank: int, journal: Journal, deadlock: DeadlockWatch) -> int:
    """Sample the process until it ends; return its exit code, or minus its fatal signal."""

    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank, number)

    # A terminal sends Ctrl-C to both processes.
    previous = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    previous |= {number: signal.signal(number, forward) for number in _FORWARDED}
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    started = time.process_time()
    written = written_peak = shared_at = 0
    written_at = pss_seconds = 0.0
    awaited: list[int] = []
    while not (ended := os.wait4(rank, os.WNOHANG))[0]:
        rss, peak = _rss_and_peak(rank)
        now = journal.seconds()
        if rss:
            change = max(abs(rss - written), (peak or 0) - written_peak)
            # The wait grows with the run, so that a journal of days stays small.
            wait = now * 1e-4 if (peak or rss) <= written_peak else 0
            if now - written_at > (wait if change > _NOTABLE_CHANGE * rss else 1 + now / 200):
                journal.write("sample", rss=rss, peak_rss=peak)
                written, written_peak, written_at = rss, peak or 0, now
            if rss > 1.1 * shared_at and pss_seconds < _SHARE_OF_TIME_FOR_PSS * now:
                start = time.thread_time()
                pss, uss = probes.pss_and_uss(rank)
                journal.write("shares", rss=rss, pss=pss, uss=uss)
                shared_at = rss
                pss_seconds += time.thread_time() - start
        if sys.platform == "linux" and (awaited := deadlock.awaited_ranks(rank)):
            finding = f"the script ended on rank {awaited[0]} while others wait for it in MPI"
            say_on_stderr(f"petsctorch memory: {finding}; ending the job")
            journal.write("note", text=finding)
            journal.write("abandoned")
            os.kill(rank, signal.SIGKILL)
            ended = os.wait4(rank, 0)
            break
        _wait_unless_child_ends(min(SAMPLE_SECONDS, now / 20 + 0.02))

    _, status, usage = ended
    code = 1 if awaited else os.waitstatus_to_exitcode(status)
    cost = time.process_time() - started
    journal.write("exit", code=code, peak_rss=probes.peak_in(usage), cost=cost)
    for number, handler in previous.items():
        # A launcher that is ending the job leaves a moment to write the report.
        signal.signal(number, signal.SIG_IGN if code and number == signal.SIGTERM else handler)
    return code
