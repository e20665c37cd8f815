"""The solution on this rank's cells of a patch."""

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from clawpack import pyclaw
from petsc4py import PETSc

from petsctorch.claw import adoption, ghosts
from petsctorch.claw.geometry import Domain, Patch, require_parallel
from petsctorch.claw.slabs import gather_whole
from petsctorch.claw.values import Values
from petsctorch.memory import ledger
from petsctorch.runtime.threads import limit_torch_threads

if TYPE_CHECKING:
    import torch


def _array(name: str) -> property:
    return property(
        lambda state: state._values[name].get(),
        lambda state, array: state._values[name].set(array),
        doc=f"This rank's cells of {name}, of shape (values, nx, ny, nz).",
    )


def _dmda(name: str) -> property:
    return property(
        lambda state: state._dmda_of(name),
        doc=f"The pooled, periodic DMDA that matches {name}, or None. Collective.",
    )


def _vec(name: str) -> property:
    def vec(state: "State") -> PETSc.Vec | None:
        matching = state._dmda_of(name)
        return None if matching is None else state._values[name].as_vec(matching)

    return property(vec, doc=f"A global Vec that shares memory with {name}, or None. Collective.")


class State(pyclaw.State):
    """PyClaw's state, of which each rank holds its own cells in plain NumPy arrays.

    It builds no PETSc object until one is asked for, so making or copying one is not collective.
    """

    q, aux, p, F = map(_array, ("q", "aux", "p", "F"))
    q_da, aux_da = map(_dmda, ("q", "aux"))
    gqVec, gauxVec, gpVec, gFVec = map(_vec, ("q", "aux", "p", "F"))

    def __init__(self, geom: Patch | Domain, num_eqn: int, num_aux: int = 0) -> None:
        if num_eqn is None:
            raise TypeError(
                "num_eqn is None; give the number of equations, which a solver knows before its "
                "setup only for Clawpack's own Riemann solvers"
            )
        patch = geom.patch if isinstance(geom, pyclaw.Domain) else geom
        self._make_room(patch)
        super().__init__(patch, num_eqn, num_aux)

    def _make_room(self, patch: Patch) -> None:
        require_parallel("State", patch, Patch)
        patch._follow_dimensions()
        self._values = {name: Values(patch.partition) for name in ("q", "aux", "p", "F")}
        self._num_ghost = 0
        ledger.register(self, "fields", _own_bytes, allocator="numpy", label="PyClaw state")

    @property
    def num_aux(self) -> int:
        return self._values["aux"].count

    @property
    def q_tensor(self) -> "torch.Tensor":
        """q as a tensor of the same shape and memory. Ask again after a step, as for q itself."""
        import torch

        limit_torch_threads()
        return torch.as_tensor(stored(self, "q"))

    def _dmda_of(self, name: str) -> PETSc.DMDA | None:
        count, ghost = self._values[name].count, self._num_ghost if name in ("q", "aux") else 0
        return self.patch._dmda(count, ghost) if count else None

    def is_valid(self) -> bool:
        """Accept any order in memory, since the solvers work on their own ghosted copy."""
        return True

    def set_num_ghost(self, num_ghost: int) -> None:
        self._num_ghost = num_ghost

    def get_qbc_from_q(self, num_ghost: int, qbc: np.ndarray) -> np.ndarray:
        """Fill `qbc`, but for the ghosts beyond the domain, and return it. Collective."""
        return self._ghosted("q", num_ghost, qbc)

    def get_auxbc_from_aux(self, num_ghost: int, auxbc: np.ndarray) -> np.ndarray:
        """Fill `auxbc`, but for the ghosts beyond the domain, and return it. Collective."""
        return self._ghosted("aux", num_ghost, auxbc)

    def _ghosted(self, name: str, num_ghost: int, ghosted: np.ndarray) -> np.ndarray:
        # NumPy copies nothing when the values already are this view.
        interior(ghosted, num_ghost)[...] = self._values[name].stored
        ghosts.exchange(self.patch.partition, ghosted, num_ghost)
        return ghosted

    def sum_F(self, i: int) -> float:
        """Return the sum of |F[i]| over the whole patch. Collective."""
        return self.patch.partition.comm.allreduce(super().sum_F(i))

    def get_q_global(self) -> np.ndarray | None:
        """Return a copy of q over the whole patch on rank 0, and None elsewhere. Collective."""
        return gather_whole(self.patch.partition, self.q)

    def get_aux_global(self) -> np.ndarray | None:
        """Return a copy of aux over the whole patch on rank 0, and None elsewhere. Collective."""
        return gather_whole(self.patch.partition, stored(self, "aux")) if self.num_aux else None

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = vars(self) | {name: values.get() for name, values in self._values.items()}
        del attributes["_values"], attributes["_num_ghost"]
        return adoption.as_serial(self, State, attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self._make_room(attributes["patch"])
        for name, value in attributes.items():
            setattr(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = type(self)(copy.deepcopy(self.patch), self.num_eqn, self.num_aux)
        twin.q = self.q.copy("K")
        self._values["aux"].share_with(twin._values["aux"])
        twin.t, twin.index_capa, twin._num_ghost = self.t, self.index_capa, self._num_ghost
        twin.problem_data = copy.deepcopy(self.problem_data)
        return twin


def stored(state: State, name: str) -> np.ndarray:
    """Return q, aux, p or F for reading only, since other states may share it."""
    return state._values[name].stored


def interior(ghosted: np.ndarray, num_ghost: int) -> np.ndarray:
    """Return the view of a solver's array that leaves out its ghosts."""
    return ghosted[(slice(None), *(slice(num_ghost, -num_ghost),) * (ghosted.ndim - 1))]


def _own_bytes(state: State) -> int:
    return sum(values.own_bytes for values in state._values.values())
