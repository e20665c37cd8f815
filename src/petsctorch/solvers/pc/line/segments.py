"""Exchange the ends of lines that cross ranks."""

from mpi4py import MPI
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.messages import Route, Swap, new_tag
from petsctorch.grid.layout import Layout
from petsctorch.kernels.lines import Segments


def segments_along(pc: PETSc.PC, layout: Layout, axis: int) -> Segments:
    """Return how this rank's lines along `axis` meet their other segments. Collective."""
    tag = new_tag(pc)
    peers = layout.ranks_along(axis)
    if len(peers) < 2 or not layout.points:
        return Segments()
    lines = layout.points // layout.shape[-1 - axis]
    return _RankSegments(pc.comm.tompi4py(), tag, peers, lines)


class _RankSegments(Segments):
    """Each rank along the lines joins an equal share of them, so its work stays its own size."""

    def __init__(self, comm: MPI.Intracomm, tag: int, peers: list[int], lines: int) -> None:
        self._comm, self._tag, self._peers, self._lines = comm, tag, peers, lines
        self.count = count = len(peers)
        self._shares = [lines * (at + 1) // count - lines * at // count for at in range(count)]

    def collect(self, per_line: Tensor) -> Tensor:
        share = self._shares[self._peers.index(self._comm.rank)]
        arriving = per_line.new_empty((self.count, share, *per_line.shape[1:]))
        self._exchange(per_line.split(self._shares), arriving.unbind())
        return arriving.transpose(0, 1)

    def spread(self, per_segment: Tensor) -> Tensor:
        arriving = per_segment.new_empty((self._lines, *per_segment.shape[2:]))
        self._exchange(per_segment.unbind(1), arriving.split(self._shares))
        return arriving

    def _exchange(self, leaving: tuple[Tensor, ...], arriving: tuple[Tensor, ...]) -> None:
        sends, receives = (
            [Route(peer, self._tag, p.numel()) for peer, p in zip(self._peers, parts, strict=True)]
            for parts in (leaving, arriving)
        )
        swap = Swap(sends, receives, leaving[0].dtype, leaving[0].device)
        swap.begin(self._comm, leaving)
        swap.end(arriving)
