"""One of a state's arrays: q, aux, p or F."""

import copy
import weakref
from typing import Any

import numpy as np
from petsc4py import PETSc

from petsctorch.claw.geometry import owned_cells
from petsctorch.grid.grid import Grid


class Values:
    """This rank's part of an array of shape (values, nx, ny, nz).

    Assignment rebinds it, as in serial PyClaw, until it is asked for as a Vec. From then on it
    stays in the Vec's memory and assignment copies, as in PetClaw.
    """

    def __init__(self, partition: Grid) -> None:
        self._partition = partition
        # For reading only: it may be a snapshot that other states share.
        self.stored: Any = None
        self._is_shared = False
        self._snapshot: weakref.ref[np.ndarray] | None = None
        self._vec: PETSc.Vec | None = None

    @property
    def count(self) -> int:
        """The number of values in a cell."""
        return 0 if self.stored is None else self.stored.shape[0]

    @property
    def own_bytes(self) -> int:
        """The memory that neither a solver's array, a Vec nor another state accounts for."""
        is_own = self.stored is not None and self.stored.base is None and not self._is_shared
        return self.stored.nbytes if is_own else 0

    def get(self) -> Any:
        """Return the array, which the caller may change."""
        if self._is_shared:
            self.stored, self._is_shared = self.stored.copy("K"), False
        return self.stored

    def on_host(self, index: Any = ...) -> np.ndarray:
        """Return the array or a part of it in NumPy, even while a solver keeps it on a device."""
        return self.get()[index]

    def set(self, array: Any) -> None:
        """Take this rank's cells, or an array over the whole patch of which it keeps its own."""
        if array is not None:
            array = np.asanyarray(array)
            if self._partition.sizes == array.shape[1:] != self._partition.shape[::-1]:
                array = array[owned_cells(self._partition)].copy("F")
        if self._vec is not None and np.shape(array) == self.stored.shape:
            self.stored[...] = array
            self._vec.stateIncrease()
        else:
            self.stored, self._is_shared, self._vec = array, False, None

    def share_with(self, twin: "Values") -> None:
        """Give `twin` these values, as a snapshot that it copies only when they are asked for.

        Aux rarely changes, so all kept frames and Runge-Kutta stages can do with one copy.
        """
        if self.stored is None:
            return
        snapshot = self._snapshot() if self._snapshot else None
        if snapshot is None or not _same_bits(snapshot, self.stored):
            snapshot = self.stored.copy("K")
            self._snapshot = weakref.ref(snapshot)
        twin.stored, twin._is_shared, twin._snapshot = snapshot, True, self._snapshot

    def as_vec(self, dmda: PETSc.DMDA) -> PETSc.Vec:
        """Return a global Vec of `dmda` that shares the array's memory. Collective."""
        if self._vec is None:
            if PETSc.ScalarType is not np.float64:
                raise TypeError(
                    f"PyClaw computes in float64, but this PETSc's Vecs hold "
                    f"{np.dtype(PETSc.ScalarType).name}, so they cannot share its arrays"
                )
            vec = dmda.createGlobalVec()
            inside = vec.getArray().reshape(self.stored.shape, order="F")
            inside[...] = self.stored
            self.stored, self._is_shared, self._vec = inside, False, vec
        # PETSc caches norms, and cannot see what NumPy wrote since.
        self._vec.stateIncrease()
        # A reference of its own, so that the caller's destroy() does not free the array.
        return copy.copy(self._vec)


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return first.dtype == second.dtype == np.float64 and np.array_equal(
        first.view(np.int64), second.view(np.int64)
    )
