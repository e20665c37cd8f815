"""Exchange ghosts in place. The plan is a few slices, whatever the size of the grid."""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from petsctorch.grid.communicators import Channels

# A box of a ghosted array, in its (z, y, x) order.
Box = tuple[slice, ...]


class Message(NamedTuple):
    """What this rank and one neighbour swap across one face, edge or corner."""

    rank: int
    send: Box
    receive: Box
    send_tag: int
    receive_tag: int


class Wrap(NamedTuple):
    """A copy along a periodic axis that lies on one rank."""

    source: Box
    target: Box


class Pending(NamedTuple):
    """An exchange between its begin and its end."""

    array: np.ndarray
    requests: list[MPI.Request]


# Requests keep their array alive, which MPI may write to even if an exchange is never ended.
_in_flight: dict[int, list[MPI.Request]] = {}


class Halo:
    """The plan of a ghost exchange, for any array of `shape` plus one trailing axis.

    First all `messages` travel, in any order. Then the `wraps` run in order; they carry received
    values on into the corners, which saves messages.
    """

    def __init__(
        self,
        channels: Channels,
        owned: tuple[int, ...],
        ghost: int,
        corners: bool,
        rank_at: Callable[[tuple[int, ...]], int | None],
    ) -> None:
        """`owned` and the steps given to `rank_at` are in (z, y, x) order."""
        self.shape = tuple(n + 2 * ghost for n in owned)
        self.interior: Box = tuple(slice(ghost, ghost + n) for n in owned)
        self.messages: list[Message] = []
        self.wraps: list[Wrap] = []
        self._channels = channels
        self._datatypes: dict[int, list[tuple[MPI.Datatype, MPI.Datatype]]] = {}
        self._copies: dict[int, list[Any]] = {}
        if ghost:
            self._plan(owned, ghost, corners, rank_at)
        if self.messages:
            # Freeing a datatype is not collective, so it may wait for the garbage collector.
            weakref.finalize(self, _free_datatypes, self._datatypes)

    def _plan(
        self,
        owned: tuple[int, ...],
        ghost: int,
        corners: bool,
        rank_at: Callable[[tuple[int, ...]], int | None],
    ) -> None:
        # Both are indexed by the axis, then by the step: 0, +1 or -1.
        edges = [
            (slice(ghost, ghost + n), slice(n, n + ghost), slice(ghost, 2 * ghost)) for n in owned
        ]
        ghosts = [
            (slice(ghost, ghost + n), slice(n + ghost, n + 2 * ghost), slice(0, ghost))
            for n in owned
        ]
        axes = range(len(owned))
        below, above = ([rank_at(tuple(s * (a == b) for b in axes)) for a in axes] for s in (-1, 1))
        wrapped = [rank == self._channels.private.rank for rank in above]

        # Ghosts that the wraps will overwrite may travel too, which makes messages contiguous.
        whole = [
            slice(0, n) if corners and w else None for n, w in zip(self.shape, wrapped, strict=True)
        ]
        directions = list(itertools.product(*((0,) if w else (-1, 0, 1) for w in wrapped)))
        for tag, steps in enumerate(directions):
            crossed = sum(map(abs, steps))
            if (crossed == 1 or (crossed and corners)) and (rank := rank_at(steps)) is not None:
                send, receive = (
                    tuple(whole[a] or sides[a][steps[a]] for a in axes) for sides in (edges, ghosts)
                )
                # The list of directions, reversed, is the list of their opposites.
                self.messages.append(Message(rank, send, receive, tag, len(directions) - 1 - tag))

        def with_ghosts(axis: int) -> slice:
            start = ghost if below[axis] is None else 0
            return slice(start, self.shape[axis] - (ghost if above[axis] is None else 0))

        filled = [with_ghosts(a) if corners and not wrapped[a] else self.interior[a] for a in axes]
        # The axis with the shortest runs goes first, while the slabs are still smallest.
        for axis in reversed(axes):
            if wrapped[axis]:
                before, after = filled[:axis], filled[axis + 1 :]
                for step in (-1, 1):
                    source = (*before, edges[axis][-step], *after)
                    self.wraps.append(Wrap(source, (*before, ghosts[axis][step], *after)))
                if corners:
                    filled[axis] = with_ghosts(axis)

    def open_comm(self) -> MPI.Intracomm:
        """Return the communicator on which `messages` travel."""
        self._channels.require_open()
        return self._channels.private

    def exchange(self, array: np.ndarray) -> None:
        """Fill the ghosts of a C-contiguous array in place. Collective."""
        self.end(self.begin(array))

    def begin(self, array: np.ndarray) -> Pending:
        """Start an exchange. Collective: all ranks begin their exchanges in the same order."""
        if array.shape[:-1] != self.shape:  # Reshaped in place; the datatypes would not fit it.
            raise ValueError(f"ghosted has shape {array.shape}, not {self.shape} + (dof,)")
        requests = []
        if self.messages:
            comm = self.open_comm()
            memory = MPI.buffer(array)
            datatypes = self._datatypes_for(array.shape[-1] * array.itemsize)
            for message, (_, received) in zip(self.messages, datatypes, strict=True):
                requests.append(
                    comm.Irecv((memory, 1, received), message.rank, message.receive_tag)
                )
            for message, (sent, _) in zip(self.messages, datatypes, strict=True):
                requests.append(comm.Isend((memory, 1, sent), message.rank, message.send_tag))
            _in_flight[id(requests)] = requests
        return Pending(array, requests)

    def end(self, pending: Pending) -> None:
        """Finish an exchange. Collective."""
        array, requests = pending
        if requests:
            MPI.Request.Waitall(requests)
            _in_flight.pop(id(requests), None)
        if self.wraps:
            for shape, run, strides, source, target in self._copies_for(array):
                copied = np.ndarray(shape, run, array, source, strides)
                np.ndarray(shape, run, array, target, strides)[...] = copied

    def _copies_for(self, array: np.ndarray) -> list[Any]:
        """Describe the wraps with each run along x as one element, which halves NumPy's time."""
        point_bytes = array.shape[-1] * array.itemsize
        if point_bytes not in self._copies:
            strides = [point_bytes * math.prod(self.shape[a + 1 :]) for a in range(len(self.shape))]
            self._copies[point_bytes] = copies = []
            for wrap in self.wraps:
                *shape, length = _extents(wrap.source)
                offsets = (int(np.dot([side.start for side in box], strides)) for box in wrap)
                run = np.dtype((np.void, length * point_bytes))
                copies.append((tuple(shape), run, tuple(strides[:-1]), *offsets))
        return self._copies[point_bytes]

    def _datatypes_for(self, point_bytes: int) -> list[tuple[MPI.Datatype, MPI.Datatype]]:
        if point_bytes not in self._datatypes:
            point = MPI.BYTE.Create_contiguous(point_bytes)
            self._datatypes[point_bytes] = [
                (
                    _box_datatype(point, self.shape, m.send),
                    _box_datatype(point, self.shape, m.receive),
                )
                for m in self.messages
            ]
            point.Free()
        return self._datatypes[point_bytes]


def _extents(box: Box) -> list[int]:
    return [side.stop - side.start for side in box]


def _box_datatype(point: MPI.Datatype, shape: tuple[int, ...], box: Box) -> MPI.Datatype:
    return point.Create_subarray(shape, _extents(box), [side.start for side in box]).Commit()


def _free_datatypes(datatypes: dict[int, Any]) -> None:
    if not MPI.Is_finalized():
        for pairs in datatypes.values():
            for datatype in itertools.chain(*pairs):
                datatype.Free()
    datatypes.clear()
