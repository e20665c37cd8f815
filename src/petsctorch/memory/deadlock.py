"""Notice that a job can never end: some ranks' scripts are over, and the rest wait in MPI.

A rank that ends well before the others proves nothing, since rank 0 may plot for an hour. And a
waiting rank cannot speak for itself, since petsc4py holds the GIL. So its monitor stops it for an
instant to see where it is. That needs Linux, and an MPI that spins while it waits, as most do.
"""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import time
from pathlib import Path

PATIENCE_SECONDS = 10.0
_LOOK_SECONDS = 0.25
_MPI_CODE = re.compile(r"/(lib(mpi|open-pal|pmix|uc[pstm]|fabric|psm|mlx|ibverbs)|mca_)[^/]*$")
# Waiting and working both pass through these.
_ANYONES_CODE = re.compile(r"/(libc|libpthread|ld)[-.][^/]*$|\[vdso\]$")
_PYTHON_MPI = re.compile(rb"/mpi4py/MPI\.|/petsc4py/lib/.*PETSc\.")
_YIELD_BYTES = 32


class DeadlockWatch:
    """Each rank that has ended, or has long waited, keeps a file in a folder that all share."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self._folder, self._size = folder, size
        self._ended, self._waiting = folder / f"ended-{rank}", folder / f"waiting-{rank}"
        self._without_mpi = folder / f"serial-{rank}"
        self._next_look = self._since = 0.0
        self._looks = self._in_mpi = 0
        self._traffic = ""
        self._unmark(self._ended, self._waiting, self._without_mpi)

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
        if not self._folder.exists() or self._ended.exists():
            # Asked seldom, since the file system is shared.
            self._next_look = self._since = now + PATIENCE_SECONDS / 5
            return []
        self._next_look = now + _LOOK_SECONDS
        try:
            if not self._has_long_waited(process, now):
                return []
            self._waiting.touch()
            marks = [name.partition("-") for name in os.listdir(self._folder)]
        except OSError:
            return []
        if len({rank for _, _, rank in marks}) < self._size:
            return []
        return sorted(int(rank) for kind, _, rank in marks if kind == "ended")

    def _has_long_waited(self, process: int, now: float) -> bool:
        if _is_running(process):
            in_mpi = _spins_in_mpi(process)
        else:  # Starting MPI is a sleep, which never ends if one rank has left without doing so.
            in_mpi = any(self._folder.glob("serial-*")) and _has_python_mpi(process)
        # MPI also reads and writes files. So does the recorder, but in a thread of its own.
        traffic = Path(f"/proc/{process}/task/{process}/io").read_text()
        if in_mpi is False or traffic != self._traffic:
            if now - self._since > PATIENCE_SECONDS:
                self._unmark(self._waiting)
            self._since, self._looks, self._in_mpi, self._traffic = now, 0, 0, traffic
            return False
        self._looks += 1
        self._in_mpi += bool(in_mpi)
        return now - self._since > PATIENCE_SECONDS and 4 * self._in_mpi > self._looks

    @staticmethod
    def _unmark(*marks: Path) -> None:
        for mark in marks:
            with contextlib.suppress(OSError):
                mark.unlink()


def _is_running(process: int) -> bool:
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"R"


def _has_python_mpi(process: int | str) -> bool:
    return bool(_PYTHON_MPI.search(Path(f"/proc/{process}/maps").read_bytes()))


def never_started_mpi() -> bool:
    """Say whether this process is known to have loaded neither mpi4py nor petsc4py."""
    try:
        return not _has_python_mpi("self")
    except OSError:
        return False


def _spins_in_mpi(process: int) -> bool | None:
    """Say whether a child's main thread is running MPI's code; None if it may be anyone's."""
    files = Path(f"/proc/{process}")
    os.kill(process, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, process, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        counter = int((files / "syscall").read_text().split()[-1], 16)
    except ValueError:
        return None
    finally:
        os.kill(process, signal.SIGCONT)
    # Ranks that share a core yield as they spin. A fork has its parent's addresses.
    yielding = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
    if 0 <= counter - yielding < _YIELD_BYTES:
        return True
    for mapping in (files / "maps").read_text(errors="replace").splitlines():
        start, stop = (int(end, 16) for end in mapping.partition(" ")[0].split("-"))
        if start <= counter < stop:
            return None if _ANYONES_CODE.search(mapping) else bool(_MPI_CODE.search(mapping))
    return None
