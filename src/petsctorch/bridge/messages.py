"""Swap pieces of tensors between ranks, on any device, with or without GPU-aware MPI."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mpi4py import MPI
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.devices import HOST
from petsctorch.bridge.staging import host_buffer, wait_for
from petsctorch.runtime import libpetsc
from petsctorch.runtime.device import mpi_reads_gpu_memory


def new_tag(owner: PETSc.Object) -> int:
    """Return a tag that no other message on a PETSc object's communicator has. Collective."""
    tag = ctypes.c_int()
    libpetsc.call("PetscObjectGetNewTag", owner, ctypes.byref(tag))
    return tag.value


class Route(NamedTuple):
    """One message's other end, and its length in entries."""

    rank: int
    tag: int
    entries: int


# MPI may write to a swap's buffers even if the swap is dropped and never ended.
_in_flight: set["Swap"] = set()


class _Side:
    """The packed pieces of all messages in one direction, and the memory that MPI sees of them."""

    def __init__(self, routes: Sequence[Route], like: Tensor, staged: bool) -> None:
        self.routes, counts = routes, [route.entries for route in routes]
        self.packed = like.new_empty(sum(counts))
        self.pieces = self.packed.split(counts)
        self.seen = host_buffer(sum(counts), like.dtype, like.device) if staged else self.packed
        self.memory = [
            (MPI.buffer.fromaddress(piece.data_ptr(), piece.nbytes), MPI.BYTE)
            for piece in self.seen.split(counts)
        ]


class Swap:
    """A fixed set of messages of tensors on `device`, with their buffers. One runs at a time.

    Unless MPI can read the device, they pass through the host in one copy each way.
    """

    def __init__(
        self,
        sends: Sequence[Route],
        receives: Sequence[Route],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._device = device
        self.staged = device != HOST and not mpi_reads_gpu_memory()
        like = torch.empty(0, dtype=dtype, device=device)
        self._leaving, self._arriving = (_Side(r, like, self.staged) for r in (sends, receives))
        self._requests: list[MPI.Request] = []

    @property
    def nbytes(self) -> int:
        """The bytes of the buffers on the device."""
        return self._leaving.packed.nbytes + self._arriving.packed.nbytes

    @property
    def arrivals(self) -> Sequence[Tensor]:
        """The flat buffer of each route on which this rank receives."""
        return self._arriving.pieces

    def begin(self, comm: MPI.Intracomm, sent: Sequence[Tensor]) -> None:
        """Start sending one tensor, of any strides, on each route."""
        for piece, tensor in zip(self._leaving.pieces, sent, strict=True):
            piece.view(tensor.shape).copy_(tensor)
        self._start(comm, self._leaving, self._arriving)

    def wait(self) -> None:
        """Finish, and leave what came in `arrivals`."""
        self._finish(self._arriving)

    def end(self, received: Sequence[Tensor]) -> None:
        """Finish, and write what came on each route into a tensor of any strides."""
        self.wait()
        for tensor, piece in zip(received, self.arrivals, strict=True):
            tensor.copy_(piece.view(tensor.shape))

    def reverse(self, comm: MPI.Intracomm) -> Sequence[Tensor]:
        """Send `arrivals` back, and return the flat buffer of what came back on each route."""
        self._start(comm, self._arriving, self._leaving)
        self._finish(self._leaving)
        return self._leaving.pieces

    def _start(self, comm: MPI.Intracomm, outgoing: _Side, incoming: _Side) -> None:
        if self.staged:
            outgoing.seen.copy_(outgoing.packed, non_blocking=True)
        # MPI knows no streams. This also sees the last swap's arrivals out of their buffer.
        wait_for(self._device)
        self._requests = [
            start(memory, route.rank, route.tag)
            for start, side in ((comm.Irecv, incoming), (comm.Isend, outgoing))
            for memory, route in zip(side.memory, side.routes, strict=True)
        ]
        _in_flight.add(self)

    def _finish(self, incoming: _Side) -> None:
        MPI.Request.Waitall(self._requests)
        _in_flight.discard(self)
        if self.staged:
            incoming.packed.copy_(incoming.seen, non_blocking=True)
