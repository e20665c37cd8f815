"""A rank's child process, as in a `multiprocessing.Pool`, is no rank and must send no message."""

import os
import signal
import sys
from collections.abc import Callable, Hashable

from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.grid.communicators import channels_of
from petsctorch.grid.exchange_plan import ExchangePlan
from petsctorch.grid.grid import Grid
from petsctorch.grid.halo import Halo

# How a new process would reach the launcher, and join the job under this rank's name.
_LAUNCHERS_ADDRESS = ("PMIX_", "PMI_FD", "PMI_PORT")


class Partition(Grid):
    """A Grid that refuses its communicator to a forked copy of one of its ranks."""

    _is_in_fork = False

    @property
    def comm(self) -> MPI.Intracomm:
        self._require_rank()
        return super().comm

    def axis_comm(self, axis: int) -> MPI.Intracomm:
        self._require_rank()
        return super().axis_comm(axis)

    def _halo(self, plan: Callable[..., ExchangePlan], *arguments: Hashable) -> Halo:
        self._require_rank()
        return super()._halo(plan, *arguments)

    def _require_rank(self) -> None:
        if self._is_in_fork and max(self.proc_sizes) > 1:
            raise RuntimeError(
                "a forked process, as of a multiprocessing.Pool, cannot use a Domain that the "
                "ranks share: make the Domain in that process"
            )


def give_children_their_own_domains() -> None:
    """Have a forked or spawned process hold whole the domains that it makes."""
    for name in [name for name in os.environ if name.startswith(_LAUNCHERS_ADDRESS)]:
        if name != "PMIX_RANK":  # It is no address, and may be all that tells this rank's number.
            del os.environ[name]
    channels_of(MPI.COMM_SELF)  # Making communicators takes MPI's threads, which a fork lacks.
    os.register_at_fork(after_in_child=_stand_alone)


def _stand_alone() -> None:
    Partition._is_in_fork = True
    if not PETSc.Sys.isFinalized():
        PETSc.Sys.setDefaultComm(PETSc.COMM_SELF)
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)  # GNU's OpenMP would wait for the parent's threads.
    if signal.getsignal(signal.SIGTERM) in (None, signal.SIG_DFL):
        # PETSc's handler, unknown to Python, would abort the job when a pool ends its processes.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
