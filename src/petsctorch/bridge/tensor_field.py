"""A Field whose values are a tensor, on a GPU as a rule."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import PETSC_HAS_CUDA, allocator_of, device_of, vec_type_for
from petsctorch.bridge.halo import TensorHalo
from petsctorch.bridge.streams import one_stream
from petsctorch.bridge.tensor import export
from petsctorch.grid.field import Field
from petsctorch.grid.grid import Grid
from petsctorch.memory import ledger
from petsctorch.runtime.device import usable_device
from petsctorch.runtime.gradients import wants_gradient, warn_of_no_gradient
from petsctorch.runtime.together import failing_together, require_same


class TensorField(Field):
    """A Field on `device`, whose `array` and `ghosted` are tensors. Collective.

    The other arguments are those of `Grid.field`, and `dtype` may be torch's too. A bare "cuda" is
    this rank's own GPU. It works with a PETSc that has no CUDA as well; then its Vecs are copies
    on the host.
    """

    def __init__(
        self,
        grid: Grid,
        dof: int = 1,
        ghost: int = 0,
        *,
        device: torch.device | str,
        stencil: str = "box",
        dtype: Any = None,
    ) -> None:
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be a petsctorch.Grid, not {grid!r}")
        with failing_together(grid.comm):
            self.device = usable_device(device, "TensorField", in_petsc=False)
            if isinstance(dtype, torch.dtype):
                dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
            super().__init__(grid, dof, ghost, stencil=stencil, dtype=dtype)
        agreed = {"dof": dof, "ghost": ghost, "stencil": stencil, "dtype": self.dtype.name}
        require_same(grid.comm, "TensorField", grid=repr(grid), **agreed, device=self.device.type)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        as_torch = torch.from_numpy(np.empty(0, dtype)).dtype
        ghosted = torch.zeros(shape, dtype=as_torch, device=self.device)
        self._halo = halo = TensorHalo(self._halo, ghosted, self.device)  # type: ignore[assignment]
        held, allocator = ghosted.nbytes + halo.nbytes, allocator_of(self.device)
        ledger.register(self, "fields", held, allocator=allocator, label=self._label)
        return ghosted

    def _assign(self, target: Any, values: Any) -> None:
        if values is not target:
            if not isinstance(values, torch.Tensor):
                values = torch.from_numpy(np.array(values))
            warn_of_no_gradient("a TensorField", {"the assigned tensor": values})
            target.copy_(values.detach())

    def _is_followed(self) -> bool:
        return wants_gradient(self._live_views())

    def _new_vec_type(self) -> str:
        return vec_type_for(self.device) if PETSC_HAS_CUDA else super()._new_vec_type()

    def _write_to(self, vec: PETSc.Vec) -> None:
        warn_of_no_gradient("to_vec", {"the TensorField": self.array})
        with one_stream(device_of(vec)):
            export(vec, "w").view(self.array.shape).copy_(self.array)

    def _read_from(self, vec: PETSc.Vec) -> None:
        if not np.can_cast(PETSc.ScalarType, self.dtype, "same_kind"):
            raise TypeError(f"a Field of {self.dtype} cannot hold a Vec's values")
        with one_stream(device_of(vec)):
            self.array.copy_(export(vec, "r").view(self.array.shape))

    def to_host(self) -> Field:
        """Return a plain Field with a copy of the values and ghosts. Not collective."""
        self._require_idle("to_host")
        warn_of_no_gradient("to_host", {"the TensorField": self.ghosted})
        twin = Field(self.grid, self.dof, self.ghost, stencil=self.stencil, dtype=self.dtype)
        torch.from_numpy(twin.ghosted).copy_(self.ghosted)
        twin._labels = self._labels
        return twin

    def _zeroed_twin(self) -> Self:
        twin = object.__new__(type(self))
        twin.device = self.device
        Field.__init__(
            twin, self.grid, self.dof, self.ghost, stencil=self.stencil, dtype=self.dtype
        )
        return twin

    def free(self) -> None:
        super().free()
        self._halo = self.grid._field_halo(self.ghost, self.stencil)  # Without the buffers.

    def __repr__(self) -> str:
        return f"Tensor{super().__repr__()[:-1]}, device={str(self.device)!r})"
