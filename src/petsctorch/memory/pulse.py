"""What a rank's monitor can see of its progress, without stopping it. Reading needs Linux."""

import ctypes
import mmap
import os
import time
from pathlib import Path
from typing import NamedTuple


class Reading(NamedTuple):
    """A rank's counters at one moment. Times are in seconds."""

    # Python steps, PETSc's flops, and the main thread's page faults and file traffic.
    progress: tuple[object, ...]
    is_runnable: bool  # the main thread
    in_kernel: float  # of the main thread
    in_all: float  # of all threads, in the kernel or not
    taken_at: float


class _Shared(ctypes.Structure):
    _fields_ = (("wanted", ctypes.c_bool), ("beats", ctypes.c_uint64), ("flops_at", ctypes.c_int64))


class Pulse:
    """A few words that a rank and its monitor share. Make it before they fork."""

    def __init__(self) -> None:
        self._shared = _Shared.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Shared)))

    @property
    def is_wanted(self) -> bool:
        """Whether the monitor has begun to read, so that the rank should beat."""
        return self._shared.wanted

    def beat(self) -> None:
        """Show that the rank's main thread runs Python."""
        self._shared.beats += 1

    def follow_flops(self, petsc: ctypes.CDLL) -> None:
        """Show PETSc's count of flops, which rises while petsc4py keeps Python from running."""
        counter = getattr(petsc, "petsc_TotalFlops", 0)
        # Without one, every reading fails, and the rank is never taken to wait.
        self._shared.flops_at = ctypes.cast(counter, ctypes.c_void_p).value or -1

    def read(self, process: int) -> Reading:
        """Return the counters of the rank, which is a child of this process, or raise OSError."""
        self._shared.wanted = True
        whole, main = Path(f"/proc/{process}"), Path(f"/proc/{process}/task/{process}")
        flops = b""
        if self._shared.flops_at:
            with open(whole / "mem", "rb", buffering=0) as memory:
                flops = os.pread(memory.fileno(), 8, self._shared.flops_at)
        own, of_all = _status(main), _status(whole)
        progress = self._shared.beats, flops, own.faults, (main / "io").read_bytes()
        in_all = of_all.user + of_all.system
        return Reading(progress, own.state == b"R", own.system, in_all, time.monotonic())


class _Status(NamedTuple):
    state: bytes
    faults: int
    user: float
    system: float


def _status(task: Path) -> _Status:
    """Read the fields that proc_pid_stat(5) describes, which follow the program's name."""
    state, *fields = (task / "stat").read_bytes().rpartition(b")")[2].split()
    minor, _, major, _, user, system = map(int, fields[6:12])
    ticks = os.sysconf("SC_CLK_TCK")
    return _Status(state, minor + major, user / ticks, system / ticks)
