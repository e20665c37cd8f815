"""Let the ranks meet as they exit, so that one that leaves early cannot hang the rest.

Leaving early is no fault in itself, since rank 0 may go on to plot for an hour. But a message of
petsctorch's that reaches a rank on its way out shows that another is waiting for it in vain.
"""

import atexit
import time
import zlib
from array import array

from mpi4py import MPI

from petsctorch.runtime.output import say_on_stderr
from petsctorch.runtime.private_comms import message_is_waiting, private_comm
from petsctorch.runtime.together import abort_job, can_abort_job

_POLL_SECONDS = 0.002
# How far apart ranks may be in meeting the same error, or in seeing that all have met.
_SKEW_SECONDS = 2.0


class _Meeting:
    """One reduction over the job, which each rank joins once, with its reason for leaving."""

    def __init__(self) -> None:
        self._comm = private_comm(MPI.COMM_WORLD)
        self._request: MPI.Request | None = None
        self._extremes = array("q", [0, 0])
        self.may_abort = True
        atexit.register(self._leave)

    def all_came(self, reason: int, seconds: float) -> bool:
        if self._request is None:
            self._extremes[:] = array("q", [reason, -reason])
            self._request = self._comm.Iallreduce(MPI.IN_PLACE, self._extremes, MPI.MAX)
        deadline = time.monotonic() + seconds
        while not self._request.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def reasons_agree(self) -> bool:
        return self._extremes[0] == -self._extremes[1]

    def _leave(self) -> None:
        while can_abort_job() and not self.all_came(0, 10 * _POLL_SECONDS):
            # A rank that has seen the meeting end may send from a later exit handler.
            if self.may_abort and message_is_waiting() and not self.all_came(0, _SKEW_SECONDS):
                say_on_stderr(
                    f"petsctorch: rank {MPI.COMM_WORLD.rank} has left the program, as by sys.exit, "
                    "but another rank waits for it in a collective call"
                )
                abort_job()


_meeting: _Meeting | None = None


def meet_at_exit() -> None:
    """Have each rank wait for the others as it exits. Collective over the job, the first time."""
    global _meeting
    if _meeting is None and can_abort_job():
        _meeting = _Meeting()


def never_abort() -> None:
    """Leave a job that waits for this rank to another watcher, who has a report to write first."""
    if _meeting is not None:
        _meeting.may_abort = False


def all_leave_with(message: str) -> bool:
    """Say whether, within moments, all ranks come here with this message. Exit afterwards."""
    if _meeting is None or not can_abort_job():
        return False
    reason = 1 + zlib.crc32(message.encode(errors="replace"))
    return _meeting.all_came(reason, _SKEW_SECONDS) and _meeting.reasons_agree()
