"""Notice that a job can never end: some ranks' scripts are over, and the rest wait in MPI.

A rank that ends well before the others proves nothing, since rank 0 may plot for an hour. So a rank
counts as waiting only if it shows no progress at all and keeps offering its core to others, as MPI
does between polls. A long computation offers nothing, and a sleep uses no time. In any doubt the
job runs on, as it would under plain `python`.
"""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

from petsctorch.memory.pulse import Pulse, Reading

PATIENCE_SECONDS = 10.0
_LOOKS = 5
# An MPI that yields spends 70% to 85% of a wait in the kernel.
_SHARE_IN_KERNEL = 1 / 3
# Time is counted in hundredths of a second, so less says nothing about that share.
_LEAST_SECONDS_USED = 0.045
_PYTHON_MPI = re.compile(rb"/mpi4py/MPI\.|/petsc4py/lib/.*PETSc\.")


class DeadlockWatch:
    """Each rank that has ended, or has long waited, keeps a file in a folder that all share."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self.pulse = Pulse()
        self._folder, self._size = folder, size
        self._ended, self._waiting = folder / f"ended-{rank}", folder / f"waiting-{rank}"
        self._without_mpi = folder / f"serial-{rank}"
        self._next_look = 0.0
        self._last: Reading | None = None
        self._looks_waiting = 0
        for mark in (self._ended, self._waiting, self._without_mpi):
            with contextlib.suppress(OSError):
                mark.unlink()

    def make_waits_visible(self) -> None:
        """Have Open MPI yield as it waits, which costs it little. Call it before MPI starts."""
        if self._size > 1:
            os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")

    def mark_ended(self, *, without_mpi: bool = False) -> None:
        """Say that this rank's script is over."""
        if self._size > 1:
            with contextlib.suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                self._ended.touch()
                if without_mpi:
                    self._without_mpi.touch()

    def remove(self) -> None:
        """Remove all ranks' files, once the job is over."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def awaited_ranks(self, process: int) -> list[int]:
        """Look at the rank. Return those that have ended, if every other waits in vain."""
        now = time.monotonic()
        if now < self._next_look or self._size == 1:
            return []
        self._next_look = now + PATIENCE_SECONDS / _LOOKS
        if not self._folder.exists() or self._ended.exists():
            return []
        with contextlib.suppress(OSError):
            if (has_waited := self._has_waited(process)) is not None:
                self._looks_waiting = self._looks_waiting + 1 if has_waited else 0
            if self._looks_waiting < _LOOKS:
                self._waiting.unlink(missing_ok=True)
                return []
            self._waiting.touch()
            marks = [name.partition("-") for name in os.listdir(self._folder)]
            if len({rank for _, _, rank in marks}) == self._size:
                return sorted(int(rank) for kind, _, rank in marks if kind == "ended")
        return []

    def _has_waited(self, process: int) -> bool | None:
        """Say whether the rank has only waited since the last verdict; None if it is too soon."""
        last, now = self._last, self.pulse.read(process)
        self._last = now
        if last is None or last.progress != now.progress:
            return False
        used = now.in_all - last.in_all
        if used > _LEAST_SECONDS_USED:
            return now.in_kernel - last.in_kernel > _SHARE_IN_KERNEL * used
        # It may yield to other programs and get little time, or nap between its polls.
        naps = now.in_kernel > last.in_kernel and now.taken_at - last.taken_at < 1
        if now.is_runnable or naps:
            self._last = last
            return None
        # Starting MPI is a sleep, which never ends if one rank has left without doing so.
        return any(self._folder.glob("serial-*")) and _has_python_mpi(process)


def _has_python_mpi(process: int | str) -> bool:
    return bool(_PYTHON_MPI.search(Path(f"/proc/{process}/maps").read_bytes()))


def never_started_mpi() -> bool:
    """Say whether this process is known to have loaded neither mpi4py nor petsc4py."""
    try:
        return not _has_python_mpi("self")
    except OSError:
        return False
