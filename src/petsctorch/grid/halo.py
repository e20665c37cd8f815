"""Carry out an exchange plan in place on NumPy arrays, with no buffers and no indices."""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from petsctorch.grid.exchange_plan import Box, ExchangePlan, extents


class Pending(NamedTuple):
    """An exchange between its begin and its end."""

    array: np.ndarray
    requests: list[MPI.Request]


class _Datatypes(NamedTuple):
    """A subarray type for each of a plan's messages, with the rank at its other end."""

    sends: list[tuple[MPI.Datatype, int]]
    receives: list[tuple[MPI.Datatype, int]]


class _RunCopy(NamedTuple):
    """A plan's copy with each run along x as one element, which halves NumPy's time."""

    shape: tuple[int, ...]
    run: np.dtype
    strides: tuple[int, ...]
    source: int
    target: int


# Requests keep their array alive, which MPI may write to even if an exchange is never ended.
_in_flight: dict[int, list[MPI.Request]] = {}


class Halo:
    """Exchanges the ghosts of any C-contiguous array of the plan's shape plus one trailing axis.

    The methods are collective, and all ranks call them in the same order. `open_comm` returns the
    communicator, on which no other kind of message has this tag.
    """

    def __init__(
        self, plan: ExchangePlan, open_comm: Callable[[], MPI.Intracomm], tag: int = 0
    ) -> None:
        self.plan, self.open_comm, self.tag = plan, open_comm, tag
        self._communicates = bool(plan.sends or plan.receives)
        # Both are kept by the bytes of a point.
        self._datatypes: dict[int, _Datatypes] = {}
        self._copies: dict[int, list[_RunCopy]] = {}
        if self._communicates:
            # Freeing a datatype is not collective, so it may wait for the garbage collector.
            weakref.finalize(self, _free_datatypes, self._datatypes)

    def exchange(self, array: np.ndarray) -> None:
        """Fill the ghosts from their owners."""
        self.end(self.begin(array))

    def begin(self, array: np.ndarray) -> Pending:
        """Start an exchange."""
        self._require_fit(array)
        requests = []
        if self._communicates:
            comm, memory, tag = self.open_comm(), MPI.buffer(array), self.tag
            sends, receives = self._datatypes_for(array)
            for datatype, rank in receives:
                requests.append(comm.Irecv((memory, 1, datatype), rank, tag))
            for datatype, rank in sends:
                requests.append(comm.Isend((memory, 1, datatype), rank, tag))
            _in_flight[id(requests)] = requests
        return Pending(array, requests)

    def end(self, pending: Pending) -> None:
        """Finish an exchange."""
        array, requests = pending
        if requests:
            MPI.Request.Waitall(requests)
            _in_flight.pop(id(requests), None)
        if self.plan.copies:
            for shape, run, strides, source, target in self._copies_for(array):
                copied = np.ndarray(shape, run, array, source, strides)
                np.ndarray(shape, run, array, target, strides)[...] = copied

    def add_back(self, array: np.ndarray) -> None:
        """Add the ghosts to their owners' points, which is the transpose of an exchange.

        The ghosts hold nothing of use afterwards.
        """
        self._require_fit(array)
        for source, target in reversed(self.plan.copies):
            array[source] += array[target]
        if not self._communicates:
            return
        comm, memory, tag = self.open_comm(), MPI.buffer(array), self.tag
        edges = [array[message.box] for message in self.plan.sends]
        arrivals = [np.empty(edge.shape, edge.dtype) for edge in edges]
        requests = [
            comm.Irecv((arrival, MPI.BYTE), message.rank, tag)
            for arrival, message in zip(arrivals, self.plan.sends, strict=True)
        ]
        for datatype, rank in self._datatypes_for(array).receives:
            requests.append(comm.Isend((memory, 1, datatype), rank, tag))
        MPI.Request.Waitall(requests)
        for edge, arrival in zip(edges, arrivals, strict=True):
            edge += arrival

    def _require_fit(self, array: np.ndarray) -> None:
        if array.shape[:-1] != self.plan.shape:  # Reshaped in place; the datatypes would not fit.
            raise ValueError(f"ghosted has shape {array.shape}, not {self.plan.shape} + (dof,)")

    def _copies_for(self, array: np.ndarray) -> list[_RunCopy]:
        point_bytes = array.shape[-1] * array.itemsize
        if point_bytes not in self._copies:
            window = self.plan.shape
            strides = [point_bytes * math.prod(window[a + 1 :]) for a in range(len(window))]
            self._copies[point_bytes] = copies = []
            for copy in self.plan.copies:
                *shape, length = extents(copy.source)
                offsets = (int(np.dot([side.start for side in box], strides)) for box in copy)
                run = np.dtype((np.void, length * point_bytes))
                copies.append(_RunCopy(tuple(shape), run, tuple(strides[:-1]), *offsets))
        return self._copies[point_bytes]

    def _datatypes_for(self, array: np.ndarray) -> _Datatypes:
        point_bytes = array.shape[-1] * array.itemsize
        if point_bytes not in self._datatypes:
            point = MPI.BYTE.Create_contiguous(point_bytes)
            sends, receives = (
                [(_box_datatype(point, self.plan.shape, m.box), m.rank) for m in messages]
                for messages in (self.plan.sends, self.plan.receives)
            )
            self._datatypes[point_bytes] = _Datatypes(sends, receives)
            point.Free()
        return self._datatypes[point_bytes]


def _box_datatype(point: MPI.Datatype, shape: tuple[int, ...], box: Box) -> MPI.Datatype:
    return point.Create_subarray(shape, extents(box), [side.start for side in box]).Commit()


def _free_datatypes(datatypes: dict[int, _Datatypes]) -> None:
    if not MPI.Is_finalized():
        for both_ways in datatypes.values():
            for datatype, _ in itertools.chain(*both_ways):
                datatype.Free()
    datatypes.clear()
