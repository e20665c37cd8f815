"""Let rank 0 read or write a frame in ordinary serial code, while the other ranks serve it.

No rank holds a whole array, and an error in rank 0's file work is raised on all ranks.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from clawpack.pyclaw import Dimension
from mpi4py import MPI

from petsctorch.claw import slabs
from petsctorch.claw.geometry import Patch
from petsctorch.claw.slabs import Box
from petsctorch.claw.state import State, stored
from petsctorch.runtime.together import failing_together

# If no file holds aux, nothing bears out their number, and a false one would claim all memory.
_MOST_UNSET_AUX = 256


@dataclass
class Header:
    """All that a file says about a state, but for its arrays."""

    dimensions: list[Dimension]
    t: float
    num_eqn: int
    num_aux: int
    level: int = 1
    patch_index: int = 1
    # As `metadata.loads` returns it.
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        names = [dim.name for dim in self.dimensions]
        if not 1 <= len(set(names)) == len(names) <= 3:
            raise ValueError(f"a patch cannot have the dimensions {names}")
        if self.num_eqn < 1 or self.num_aux < 0 or not math.isfinite(self.t):
            raise ValueError(
                f"it announces {self.num_eqn} equations and {self.num_aux} aux fields "
                f"at time {self.t}"
            )
        capacity = self.metadata.get("index_capa", -1)
        if not (isinstance(capacity, int) and capacity < self.num_aux):
            raise ValueError(f"index_capa is {capacity!r:.20}, with {self.num_aux} aux fields")

    @property
    def cells(self) -> tuple[int, ...]:
        """The number of cells along each axis."""
        return tuple(dim.num_cells for dim in self.dimensions)

    def check_unset_aux(self) -> None:
        """Raise ValueError unless it is safe to make aux that no file is going to fill."""
        if self.num_aux > _MOST_UNSET_AUX:
            raise ValueError(
                f"it announces {self.num_aux:,} aux fields, but they are not read from any file; "
                f"at most {_MOST_UNSET_AUX} can be left unset"
            )


class Team:
    """The ranks that share some states. Only `lead` is called on all; the rest, on rank 0."""

    def __init__(self, comm: MPI.Intracomm, states: list[State]) -> None:
        self.comm = comm
        self.states = states

    def lead(self, work: Callable[[], object]) -> None:
        """Run `work` on rank 0, and answer its calls on the others. Collective."""
        failure = None
        if self.comm.rank == 0:
            try:
                work()
            except Exception as error:
                failure = error
            self.comm.bcast(None)
        else:
            while request := self.comm.bcast(None):
                name, arguments = request
                getattr(self, name)(*arguments)
        with failing_together(self.comm):
            if failure is not None:
                raise failure

    def _call_on_all(self, method: Callable[..., Any], *arguments: Any, **only_here: Any) -> Any:
        self.comm.bcast((method.__name__, arguments))
        return method(*arguments, **only_here)

    def slabs_of(
        self, state: State, name: str, order: str = "F"
    ) -> Iterator[tuple[Box, np.ndarray]]:
        """Yield the whole of q, aux or p in slabs that follow one another in this order."""
        for box in _boxes(state, name, order):
            yield box, self._call_on_all(self._gather, self.states.index(state), name, box)

    def _gather(self, number: int, name: str, box: Box) -> np.ndarray | None:
        state = self.states[number]
        return slabs.gather(state.patch.partition, stored(state, name), box)

    def fill(
        self, state: State, name: str, read: Callable[[Box], np.ndarray], order: str = "F"
    ) -> None:
        """Fill q or aux with the slabs that `read` returns, for boxes in this order."""
        for box in _boxes(state, name, order):
            slab = read(box).reshape(slabs.box_shape(len(stored(state, name)), box), order="F")
            self._call_on_all(self._scatter, self.states.index(state), name, box, slab=slab)

    def _scatter(self, number: int, name: str, box: Box, slab: np.ndarray | None = None) -> None:
        state = self.states[number]
        slabs.scatter(state.patch.partition, getattr(state, name), box, slab)

    def add_state(self, header: Header) -> State:
        """Make a state on all ranks, with NaN for aux until it is filled."""
        self.comm.bcast((self._follow_add_state.__name__, (header,)))
        return self._add_state(header)

    def _follow_add_state(self, header: Header) -> None:
        # It fails on all ranks or on none, and rank 0's error comes back through `lead`.
        with contextlib.suppress(Exception):
            self._add_state(header)

    def _add_state(self, header: Header) -> State:
        patch = Patch(header.dimensions, comm=self.comm)
        patch.level, patch.patch_index = header.level, header.patch_index
        with failing_together(self.comm):
            state = State(patch, header.num_eqn, header.num_aux)
            state.t = header.t
            state.problem_data = header.metadata.get("problem_data", {})
            state.index_capa = header.metadata.get("index_capa", -1)
            if "mapc2p" in header.metadata:
                state.grid.mapc2p = header.metadata["mapc2p"]
            if header.num_aux:
                state.aux[...] = np.nan
        self.states.append(state)
        return state


def _boxes(state: State, name: str, order: str) -> Iterator[Box]:
    return slabs.slab_boxes(state.patch.partition.sizes, len(stored(state, name)), order)


def dimension(name: str, lower: float, upper: float, cells: int) -> Dimension:
    """Return a dimension read from a file, or raise ValueError if it cannot be one."""
    if not (cells > 0 and cells == int(cells) and 0 < upper - lower < np.inf):
        raise ValueError(f"{name} cannot have {cells} cells from {lower} to {upper}")
    return Dimension(lower, upper, cells, name=name)
