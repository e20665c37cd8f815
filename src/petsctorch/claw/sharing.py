"""Run a kernel on rank 0's whole arrays, with a slab of them on each rank.

Workers keep nothing from one call to the next. All else in a step is PyClaw's own code on whole
arrays, so a script may read or change anything at any time. Arrays are ghosted, in Fortran order,
of shape (values, nx, ny, nz). Slabs are cut along the last axis, and so travel with no packing.
"""

import contextlib
import itertools
import math
import pickle
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Protocol

import numpy as np
from mpi4py import MPI

from petsctorch.claw import compiled
from petsctorch.runtime.partition import split_evenly
from petsctorch.runtime.solo import Solo

_ARRAY_TAG, _REPORT_TAG = 2, 3
_HELD_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)
_one_thread_at_a_time = threading.Lock()


class Kernel(Protocol):
    """A computation in which each cell depends on its neighbours alone. It must pickle."""

    @property
    def num_ghost(self) -> int: ...

    @property
    def overlap(self) -> int:
        """The layers at an end of a slab, inside its ghosts, whose results are wrong."""

    @property
    def is_in_place(self) -> bool:
        """Whether the result is q itself."""

    @property
    def solvers(self) -> Sequence[ModuleType]:
        """The modules that a user may have written."""

    def run(self, q: np.ndarray, aux: np.ndarray) -> tuple[np.ndarray, float]:
        """Return a result in the shape of q, and the largest Courant number."""


class NotShareableError(Exception):
    """The kernel needs the whole grid in one process. The message says why."""


@dataclass(frozen=True)
class _Slab:
    """The layers of the ghosted whole that a rank gets, and those whose results it gives."""

    read: slice
    kept: slice

    @property
    def kept_of_read(self) -> slice:
        return slice(self.kept.start - self.read.start, self.kept.stop - self.read.start)


@dataclass(frozen=True)
class _Report:
    courant_number: float = math.nan
    obstacle: str | None = None

    @property
    def is_usable(self) -> bool:
        return self.obstacle is None and math.isfinite(self.courant_number)


def run_shared(
    alone: Solo, ranks: int, kernel: Kernel, q: np.ndarray, aux: np.ndarray
) -> tuple[np.ndarray, float] | None:
    """Return what `kernel.run(q, aux)` would, to the bit, from the first `ranks` ranks.

    None means that some result is not finite. A NaN resets the Fortran's running maximum, so only
    the whole grid has serial PyClaw's Courant number. Then, or on an error, q is as it was.
    """
    own, *others = _slabs(kernel, q.shape[-1], ranks)
    with _one_thread_at_a_time, _signals_held():
        comm, pickled, sends = alone.comm, compiled.dumps(kernel), []
        assert comm is not None
        mine = q[..., own.read]
        before = _buffer("before", mine.shape) if kernel.is_in_place else None
        for rank, slab in enumerate(others, 1):
            parts = (q[..., slab.read], aux[..., slab.read])
            alone.order([rank], _work, pickled, [part.shape for part in parts], slab.kept_of_read)
            sends += [comm.Isend(part, rank, _ARRAY_TAG) for part in parts]
        if before is not None:
            before[...] = mine
        MPI.Request.Waitall(sends)

        part, report = _attempt(kernel, mine, aux[..., own.read])
        reports = [report, *(comm.recv(None, rank, _REPORT_TAG) for rank in range(1, ranks))]
        is_usable = all(report.is_usable for report in reports)
        whole = np.empty_like(q) if is_usable and before is None else q
        for rank in range(1, ranks):
            comm.send(is_usable, rank, _REPORT_TAG)
        if is_usable:
            whole[..., own.kept] = part[..., own.kept]  # NumPy skips this if they are one array.
            takes = [
                comm.Irecv(whole[..., slab.kept], rank, _ARRAY_TAG)
                for rank, slab in enumerate(others, 1)
            ]
            MPI.Request.Waitall(takes)
            return whole, max(report.courant_number for report in reports)
        if before is not None:
            mine[...] = before
    if obstacle := next(filter(None, (report.obstacle for report in reports)), None):
        raise NotShareableError(obstacle)
    return None


def _slabs(kernel: Kernel, layers: int, ranks: int) -> list[_Slab]:
    ghost, reach = kernel.num_ghost, kernel.num_ghost + kernel.overlap
    seams = list(itertools.accumulate(split_evenly(layers - 2 * ghost, ranks), initial=ghost))
    return [
        _Slab(slice(max(start - reach, 0), min(stop + reach, layers)), slice(start, stop))
        for start, stop in itertools.pairwise([0, *seams[1:-1], layers])
    ]


def _work(comm: MPI.Intracomm, pickled: bytes, shapes: list[tuple[int, ...]], kept: slice) -> None:
    """Take a worker's part in `run_shared`."""
    q, aux = map(_buffer, ("q", "aux"), shapes)
    comm.Recv(q, 0, _ARRAY_TAG)
    comm.Recv(aux, 0, _ARRAY_TAG)
    try:
        kernel = pickle.loads(pickled)
    except ImportError as error:
        result, report = q, _Report(obstacle=f"rank {comm.rank} cannot load a module ({error})")
    else:
        result, report = _attempt(kernel, q, aux)
    comm.send(report, 0, _REPORT_TAG)
    if comm.recv(None, 0, _REPORT_TAG):
        comm.Send(result[..., kept], 0, _ARRAY_TAG)


def _attempt(kernel: Kernel, q: np.ndarray, aux: np.ndarray) -> tuple[np.ndarray, _Report]:
    variables = {solver: compiled.variables_of(solver) for solver in kernel.solvers}
    try:
        result, courant_number = kernel.run(q, aux)
    except Exception as error:  # If the script is at fault, rank 0 meets it again on its own.
        return q, _Report(obstacle=f"a part of the step raised {type(error).__name__}")
    if writers := [s.__name__ for s in variables if compiled.has_changed(s, variables[s])]:
        for solver, values in variables.items():
            compiled.restore(solver, values)
        return q, _Report(obstacle=f"{writers[0]} writes to its own variables")
    with np.errstate(all="ignore"):
        return result, _Report(courant_number) if np.isfinite(result.sum()) else _Report()


_buffers: dict[str, np.ndarray] = {}


def _buffer(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return an array that is used again, since fresh pages cost more than a copy."""
    if name not in _buffers or _buffers[name].shape != shape:
        _buffers.pop(name, None)
        _buffers[name] = np.empty(shape, order="F")
    return _buffers[name]


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Put off a script's handlers, as Fortran does: one that raised would strand the workers."""
    caught: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in _HELD_SIGNALS:
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda sent, _: caught.append(sent))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for sent in caught:
            signal.raise_signal(sent)
