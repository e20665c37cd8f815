"""A PETSc Mat on a Grid whose coefficients are tensors."""

import math
import numbers
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import HOST
from petsctorch.bridge.scalars import SCALAR
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.grid.grid import Grid
from petsctorch.kernels.coefficients import as_coefficient
from petsctorch.kernels.pages import allocate
from petsctorch.runtime.device import usable_device
from petsctorch.runtime.gradients import warn_of_no_gradient
from petsctorch.runtime.together import failing_together, require_same
from petsctorch.solvers.mat.stencil.null_space import NullSpace, NullSpaces, checked_basis
from petsctorch.solvers.mat.stencil.product import Stencil, stencil_of
from petsctorch.solvers.mat.stencil.storage import Offset


class StencilMatrix(PETSc.Mat):
    """A matrix with no index arrays: (A x)[p] is the sum of coefficient[offset][p] x[p + offset].

    Offsets are in (x, y, z) order. A coefficient is a number, or a tensor or array whose leading
    axes are the rank's owned points, `grid.shape`, with 1 along any axis where it is constant.
    After them comes nothing for a scalar, (dof,) for a diagonal or (dof, dof) for a full block.
    Neighbours beyond a non-periodic edge are left out. Rows are ordered as in the grid's DMDA.

    Collective. The coefficients are copied; see `coefficients` for changing them. The matrix and
    its Vecs live on `device`: by default on the GPU if any coefficient is there.

    A singular matrix takes its `null_space`: "constant", for each unknown whose constant it takes
    to zero; or a real tensor, or a list of them, shaped like a solution. They are checked, and stay
    attached while they hold. The transpose's is found if it is the same, or constant. With that,
    a KSP solves in the sense of least squares.
    """

    def __init__(
        self,
        grid: Grid | None = None,
        coefficients: Mapping[Any, Any] | None = None,
        *,
        dof: int = 1,
        device: torch.device | str | None = None,
        null_space: NullSpace = None,
        transposed_null_space: NullSpace = None,
    ) -> None:
        if grid is None and coefficients is None:
            return  # petsc4py makes an empty instance for the result of duplicate() and the like.
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be a petsctorch.Grid, not {grid!r}; see Grid.from_dmda")
        with failing_together(grid.comm):
            _check_dof(grid, dof)
            owned = _owned_coefficients(grid, coefficients, int(dof), device)
            right = checked_basis(null_space, "null_space", grid.shape, dof)
            left = checked_basis(transposed_null_space, "transposed_null_space", grid.shape, dof)
            if right is None and left is not None:
                raise ValueError("transposed_null_space needs a null_space beside it")
            given = {f"the coefficient of offset {k}": v for k, v in (coefficients or {}).items()}
            given |= {"null_space": null_space, "transposed_null_space": transposed_null_space}
            warn_of_no_gradient("StencilMatrix", given, "use solve_stencil")
        kinds = {offset: values.ndim - grid.dim for offset, values in owned.items()}
        where = owned[(0,) * grid.dim].device.type
        agreed = {"grid": repr(grid), "dof": dof, "block_axes_by_offset": kinds, "device": where}
        counts = [len(b) if isinstance(b, torch.Tensor) else b for b in (right, left)]
        require_same(grid.comm, "StencilMatrix", **agreed, null_spaces=counts)
        free_dropped_objects(grid.comm)
        stencil = Stencil(grid._layout, int(dof), owned)
        stencil.become_context_of(self, grid.comm)
        if right is not None:
            stencil.null_spaces = NullSpaces(right, left, grid.comm)
            stencil.null_spaces.attach(stencil, self, must_hold=True)

    @property
    def coefficients(self) -> Mapping[Offset, torch.Tensor]:
        """The matrix's own tensors by offset, the centre's always among them.

        Write them in place, then call `assemble()` on all ranks so that solvers set up again.
        """
        return MappingProxyType(self._stencil.coefficients)

    @property
    def nbytes(self) -> int:
        """The bytes of the coefficients on this rank."""
        return self._stencil.nbytes

    def to_aij(self, *, out: PETSc.Mat | None = None) -> PETSc.Mat:
        """Return an assembled AIJ copy. Collective.

        With an earlier result as `out`, only its values are refreshed, which is much cheaper.
        """
        stencil = self._stencil
        comm = self.comm.tompi4py()
        require_same(comm, "to_aij", has_out=out is not None)
        if out is not None:
            with failing_together(comm):
                if not isinstance(out, PETSc.Mat) or not stencil.can_refresh(out):
                    raise ValueError("out must come from to_aij() of a matrix with this stencil")
        return stencil.to_aij(self, out)

    def convert(self, mat_type: Any = None, out: PETSc.Mat | None = None) -> PETSc.Mat:
        """Return a copy of another type, by way of AIJ; this matrix stays as it is. Collective."""
        require_same(self.comm.tompi4py(), "convert", mat_type=mat_type, has_out=out is not None)
        converted = self.to_aij().convert(mat_type, out)
        self._stencil.layout.attach_to(converted)
        return converted

    def coefficient_gradients(
        self, left: PETSc.Vec, right: PETSc.Vec
    ) -> dict[Offset, torch.Tensor]:
        """Return the derivative of leftᵀ A right by each of this rank's coefficients. Collective.

        Each has its coefficient's shape. Sum over ranks those that stand for one shared value.
        """
        rows = self.getLocalSize()[0]
        with failing_together(self.comm.tompi4py()):
            if (sizes := (left.getLocalSize(), right.getLocalSize())) != (rows, rows):
                raise ValueError(f"the Vecs have local sizes {sizes}; the matrix has {rows} rows")
        return self._stencil.gradients(left, right)

    @property
    def _stencil(self) -> Stencil:
        stencil = stencil_of(self) if self else None
        if stencil is None:
            raise ValueError("this Mat holds no stencil: it was destroyed, or made another way")
        return stencil


def _check_dof(grid: Grid, dof: Any) -> None:
    if not isinstance(dof, numbers.Integral) or dof < 1:
        raise ValueError(f"dof must be a positive integer, not {dof!r}")
    rows, most = math.prod(grid.sizes) * int(dof), np.iinfo(PETSc.IntType).max
    if rows > most:
        raise ValueError(f"the matrix would have {rows} rows; this PETSc's integers end at {most}")


def _owned_coefficients(
    grid: Grid, given: Any, dof: int, device: Any
) -> dict[Offset, torch.Tensor]:
    if not isinstance(given, Mapping):
        raise TypeError(f"coefficients must map offsets to values, not be a {type(given).__name__}")
    if device is None:
        places = (value.device for value in given.values() if isinstance(value, torch.Tensor))
        device = next((place for place in places if place.type == "cuda"), HOST)
    device = usable_device(device, "StencilMatrix", in_petsc=True)
    owned = {}
    for key, value in [((0,) * grid.dim, 0.0), *given.items()]:
        offset = key if isinstance(key, tuple) else (key,)
        if len(offset) != grid.dim or not all(isinstance(i, numbers.Integral) for i in offset):
            raise ValueError(f"an offset on this grid is {grid.dim} integers, not {key!r}")
        name = f"the coefficient of offset {key}"
        values = as_coefficient(value, name, grid.shape, dof, SCALAR)
        if not (values.is_cpu or values.is_cuda):
            raise ValueError(f"{name} is on {values.device}, but must be on the CPU or CUDA")
        copy = allocate(values.shape, SCALAR, device)
        owned[tuple(map(int, offset))] = copy.copy_(values.detach())
    return owned
