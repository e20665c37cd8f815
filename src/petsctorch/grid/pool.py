"""Real DMDAs, cached per communicator."""

import atexit
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.grid.communicators import channels_of, free_dropped_objects, user_comm
from petsctorch.grid.dmda_reset import reset
from petsctorch.grid.dmda_spec import DMDASpec, normalise
from petsctorch.memory import ledger
from petsctorch.memory.probes import malloc_trim
from petsctorch.runtime.partition import whole_number
from petsctorch.runtime.private_comms import PerCommunicator
from petsctorch.runtime.together import failing_together, require_same

_DEFAULT_BUDGET = 256 << 20


@dataclass(frozen=True)
class PoolStatistics:
    """The same on every rank. Bytes are estimates for the rank that owns the most points."""

    hits: int
    misses: int
    evictions: int
    dmdas: int
    leased: int
    nbytes: int
    budget: int


@dataclass(eq=False)
class _Entry:
    spec: DMDASpec
    dmda: PETSc.DMDA
    exclusive: bool
    leased: bool = False

    def in_use(self) -> bool:
        return self.leased if self.exclusive else self.dmda.getRefCount() > 1

    def abandon(self) -> None:
        """Let go, on this rank alone: PETSc destroys a dropped object once all ranks have."""
        ledger.forget(self, "dmdas")
        self.dmda = PETSc.DMDA()


def _total_bytes(entries: list[_Entry]) -> int:
    return sum(entry.spec.estimated_bytes() for entry in entries)


class DMDAPool:
    """The DMDAs cached on one communicator; `dmda_pool` returns it.

    All ranks hold the same entries in the same order, so they hit, miss and evict together.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = MPI.Intracomm(comm)
        self._channels = channels_of(comm)
        self._petsc_comm = self._channels.petsc_comm
        self._entries: list[_Entry] = []  # The least recently used comes first.
        self._budget = _DEFAULT_BUDGET
        self._hits = self._misses = self._evictions = 0
        _live_pools.add(self)

    def statistics(self) -> PoolStatistics:
        """Return the counts since the pool began, and its size now. Not collective."""
        entries = [entry for entry in self._entries if entry.dmda]
        return PoolStatistics(
            hits=self._hits,
            misses=self._misses,
            evictions=self._evictions,
            dmdas=len(entries),
            leased=sum(entry.leased for entry in entries),
            nbytes=_total_bytes(entries),
            budget=self._budget,
        )

    def set_budget(self, nbytes: int) -> None:
        """Evict idle DMDAs, oldest first, whenever a rank's exceed `nbytes`. Collective."""
        self._channels.require_open()
        with failing_together(self._comm):
            nbytes = whole_number("the budget", nbytes, 0)
        require_same(self._comm, "set_budget", nbytes=nbytes)
        self._budget = nbytes
        self._make_room(0)

    def clear(self) -> None:
        """Empty the pool. DMDAs that are in use live on until their holders let go. Collective."""
        self._channels.require_open()
        self._drop(list(self._entries))

    def _close(self) -> None:
        if self._entries and not PETSc.Sys.isFinalized():
            self._drop(list(self._entries))

    def _agreed_spec(
        self, call: str, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> DMDASpec:
        """Normalise the arguments; a rank that hit while another missed would hang the job."""
        if self._comm.size == 1:
            return normalise(1, *arguments, **named)
        try:
            spec = normalise(self._comm.size, *arguments, **named)
            digest = hash((spec, call == "dmda")) >> 1
        except (TypeError, ValueError):
            spec, digest = None, 0
        extremes = np.array([digest, -digest], np.int64)
        self._comm.Allreduce(MPI.IN_PLACE, extremes, MPI.MAX)
        if spec is None or extremes[0] != -extremes[1]:
            with failing_together(self._comm):
                spec = normalise(self._comm.size, *arguments, **named)
            require_same(self._comm, call, function=call, **spec._asdict())
        return spec

    def _take(self, spec: DMDASpec, exclusive: bool) -> _Entry:
        for entry in reversed(self._entries):
            if (
                entry.spec == spec
                and entry.exclusive == exclusive
                and not entry.leased
                and entry.dmda
            ):
                self._hits += 1
                self._entries.remove(entry)
                break
        else:
            self._make_room(spec.estimated_bytes())
            entry = _Entry(spec, spec.create(self._comm), exclusive)
            self._misses += 1
            ledger.register(
                entry,
                "dmdas",
                spec.estimated_bytes(entry.dmda.getCorners()[1]),
                allocator="petsc",
                estimated=True,
                label=f"pooled DMDA {'x'.join(map(str, spec.sizes))}, dof {spec.dof}",
            )
        self._entries.append(entry)
        return entry

    @contextmanager
    def _lease(self, spec: DMDASpec) -> Iterator[PETSc.DMDA]:
        entry = self._take(spec, exclusive=True)
        entry.leased = True
        try:
            yield copy.copy(entry.dmda)
        except BaseException:
            # The other ranks may not have raised, so nothing collective may run now.
            entry.abandon()
            raise
        entry.leased = False
        if entry.dmda:  # Unless the pool was cleared meanwhile.
            # Solvers that were dropped must go first: their clean-up touches the DM.
            free_dropped_objects(self._petsc_comm)
            if not self._comm.allreduce(reset(entry.dmda, spec), MPI.LAND):
                self._drop([entry])
            self._make_room(0)

    def _make_room(self, needed: int) -> None:
        """Drop what any rank has abandoned, then evict until `needed` more bytes fit."""
        if abandoned := self._on_any_rank(lambda entry: not entry.dmda):
            self._drop(abandoned)
        excess = _total_bytes(self._entries) + needed - self._budget
        if excess <= 0:
            return
        free_dropped_objects(self._petsc_comm)  # A dropped Vec holds its DMDA until then.
        busy, evicted = self._on_any_rank(_Entry.in_use), []
        for entry in self._entries:
            if excess > 0 and entry not in busy:
                evicted.append(entry)
                excess -= entry.spec.estimated_bytes()
        if evicted:
            self._evictions += len(evicted)
            self._drop(evicted)

    def _on_any_rank(self, holds: Callable[[_Entry], bool]) -> list[_Entry]:
        found = np.array([holds(entry) for entry in self._entries], bool)
        self._comm.Allreduce(MPI.IN_PLACE, found, MPI.LOR)
        return list(itertools.compress(self._entries, found))

    def _drop(self, entries: list[_Entry]) -> None:
        self._entries = [entry for entry in self._entries if entry not in entries]
        for entry in entries:
            entry.abandon()
        free_dropped_objects(self._petsc_comm)
        malloc_trim()  # Without it the freed index arrays stay in the resident set.


_live_pools: weakref.WeakSet[DMDAPool] = weakref.WeakSet()
_pool_of = PerCommunicator(DMDAPool, DMDAPool._close)


@atexit.register
def _let_go_before_petsc_ends() -> None:
    # petsc4py's own exit handler runs after this one and destroys what was dropped.
    for pool in list(_live_pools):
        for entry in pool._entries:
            entry.abandon()


def dmda_pool(comm: Any = None) -> DMDAPool:
    """Return a communicator's pool, for its statistics, budget and `clear`. Collective."""
    return _pool_of(user_comm(comm))


def dmda(*arguments: Any, comm: Any = None, **named: Any) -> PETSc.DMDA:
    """Return a shared DMDA from the pool; the arguments are `PETSc.DMDA.create`'s. Collective.

    `destroy()` on the result harms no other holder. Coordinates, field names and solver callbacks
    are shared by all of them, so to set any of those use `lease_dmda`.
    """
    pool = dmda_pool(comm)
    return copy.copy(pool._take(pool._agreed_spec("dmda", arguments, named), exclusive=False).dmda)


@contextmanager
def lease_dmda(*arguments: Any, comm: Any = None, **named: Any) -> Iterator[PETSc.DMDA]:
    """Lend a DMDA that nobody else holds; the arguments are `PETSc.DMDA.create`'s. Collective.

    On leaving it loses its callbacks, coordinates, names and settings, and returns to the pool.
    Vecs and Mats made from it stay valid; a solver that used it must not run again.
    """
    pool = dmda_pool(comm)
    with pool._lease(pool._agreed_spec("lease_dmda", arguments, named)) as leased:
        yield leased
