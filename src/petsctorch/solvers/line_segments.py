"""Exchange the ends of lines that cross ranks."""

import ctypes

import torch
from mpi4py import MPI
from petsc4py import PETSc
from torch import Tensor

from petsctorch.kernels._line_solver import Segments
from petsctorch.runtime import libpetsc
from petsctorch.solvers.layout import Layout


def segments_along(pc: PETSc.PC, layout: Layout, axis: int) -> Segments:
    """Return how this rank's lines along `axis` meet their other segments. Collective."""
    tag = ctypes.c_int()
    libpetsc.call("PetscObjectGetNewTag", pc, ctypes.byref(tag))
    peers = layout.ranks_along(axis)
    if len(peers) < 2 or not layout.points:
        return Segments()
    lines = layout.points // layout.shape[-1 - axis]
    return _RankSegments(pc.comm.tompi4py(), tag.value, peers, lines)


class _RankSegments(Segments):
    """Each rank along the lines joins an equal share of them, so its work stays its own size."""

    def __init__(self, comm: MPI.Intracomm, tag: int, peers: list[int], lines: int) -> None:
        self._comm, self._tag, self._peers, self._lines = comm, tag, peers, lines
        self.count = count = len(peers)
        self._shares = [lines * (at + 1) // count - lines * at // count for at in range(count)]

    def collect(self, per_line: Tensor) -> Tensor:
        share = self._shares[self._peers.index(self._comm.rank)]
        arriving = torch.empty((self.count, share, *per_line.shape[1:]), dtype=per_line.dtype)
        self._exchange(per_line.cpu().contiguous().split(self._shares), arriving.unbind())
        return arriving.to(per_line.device).transpose(0, 1)

    def spread(self, per_segment: Tensor) -> Tensor:
        arriving = torch.empty((self._lines, *per_segment.shape[2:]), dtype=per_segment.dtype)
        leaving = per_segment.transpose(0, 1).cpu().contiguous()
        self._exchange(leaving.unbind(), arriving.split(self._shares))
        return arriving.to(per_segment.device)

    def _exchange(self, leaving: tuple[Tensor, ...], arriving: tuple[Tensor, ...]) -> None:
        MPI.Request.Waitall(
            [
                start(part.numpy(), peer, self._tag)
                for start, parts in ((self._comm.Irecv, arriving), (self._comm.Isend, leaving))
                for part, peer in zip(parts, self._peers, strict=True)
            ]
        )
