"""Values on a Grid, with their ghosts, in one array."""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike
from petsc4py import PETSc

from petsctorch.grid import pool
from petsctorch.grid.communicators import free_dropped_objects, petsc_comm
from petsctorch.grid.halo import Pending
from petsctorch.grid.labels import Axis, Labels, as_dataset
from petsctorch.grid.limits import require_indexable
from petsctorch.grid.tensor_watch import TensorWatch
from petsctorch.memory import ledger
from petsctorch.runtime.gradients import warn_user
from petsctorch.runtime.partition import whole_number

if TYPE_CHECKING:
    import xarray

    from petsctorch.grid.grid import Grid


class Field:
    """`dof` values at each point of a grid, and `ghost` layers around each rank's part.

    `Grid.field` makes one. Ghosts past an edge that is not periodic are yours to fill: an exchange
    never writes them. A Field holds no PETSc object, so any rank may drop it at any time.
    """

    # A model's state has them, and so has a Field from a checkpoint.
    _labels: Labels | None = None
    __iter__ = None  # Or Python would iterate through `__getitem__`.

    def __init__(
        self,
        grid: Grid,
        dof: int = 1,
        ghost: int = 0,
        *,
        stencil: str = "box",
        dtype: DTypeLike | None = None,
        ghosted: np.ndarray | None = None,
    ) -> None:
        """As `Grid.field`, but not collective: nothing checks that the ranks agree."""
        self.grid = grid
        self.dof = whole_number("dof", dof, 1)
        self.ghost = whole_number("ghost", ghost, 0)
        self.stencil = stencil
        require_indexable(grid.sizes, self.dof)
        self._halo = grid._field_halo(self.ghost, stencil)
        shape = (*self._halo.plan.shape, self.dof)
        if ghosted is None:
            self.dtype = np.dtype(PETSc.ScalarType if dtype is None else dtype)
        else:
            _require_shareable(ghosted, shape, dtype)
            self.dtype = ghosted.dtype
        if self.dtype.kind not in "biufc":
            raise TypeError(f"a Field holds numbers, not {self.dtype}")
        whole = self._allocate(shape, self.dtype) if ghosted is None else ghosted
        self._views: tuple[Any, Any] | None = (whole, whole[self._halo.plan.interior])
        self._pending: Pending | None = None
        self._watch = TensorWatch()

    @property
    def ghosted(self) -> Any:
        """The whole C-contiguous array: (nz + 2 ghost, ny + 2 ghost, nx + 2 ghost, dof)."""
        return self._live_views()[0]

    @ghosted.setter
    def ghosted(self, values: Any) -> None:
        self._assign(self.ghosted, values)

    @property
    def array(self) -> Any:
        """A view of the owned points, of shape (nz, ny, nx, dof). Assigning to it copies in."""
        return self._live_views()[1]

    @array.setter
    def array(self, values: Any) -> None:
        self._assign(self.array, values)

    def __getitem__(self, key: Any) -> Any:
        """Return a view of this rank's values of a named component, (nz, ny, nx).

        Any other key indexes `array`.
        """
        if not isinstance(key, str):
            return self.array[key]
        if key not in (names := self._labelled().names):
            raise KeyError(f"there is no component {key!r}, only {list(names)}")
        return self.array[..., names.index(key)]

    def __setitem__(self, key: Any, values: Any) -> None:
        if isinstance(key, str):
            self._assign(self[key], values)
        else:
            self.array[key] = values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Give NumPy this rank's `array`: shared, unless it is on a GPU."""
        on_host = self.to_host()
        if copy is False and on_host is not self:
            raise ValueError("NumPy can only have a copy of a TensorField")
        values = on_host.array.astype(self.dtype if dtype is None else dtype, copy=bool(copy))
        if copy is False and values is not self.array:
            raise ValueError(f"NumPy can only have a copy of {self.dtype} values as {dtype}")
        return values

    def to_xarray(self, *, whole: bool = False) -> xarray.Dataset:
        """Return a copy of this rank's points, with a variable for each component.

        With `whole` it is collective, and every rank gets the whole grid.
        """
        return as_dataset(self, self._labelled(), None, whole)

    def _labelled(self) -> Labels:
        numbers = tuple(map(str, range(self.dof)))
        return self._labels or Labels(numbers, tuple(map(Axis, self.grid.sizes)))

    @property
    def nbytes(self) -> int:
        """The bytes that this rank holds."""
        return self._views[0].nbytes if self._views else 0

    def _live_views(self) -> tuple[np.ndarray, np.ndarray]:
        if self._views is None:
            raise RuntimeError("this Field has been freed")
        return self._views

    def exchange(self) -> None:
        """Fill the ghosts from the points' owners, in place, unseen by autograd. Collective."""
        self._require_idle("exchange")
        self._halo.exchange(self.ghosted)
        self._warn_if_followed()

    def exchange_begin(self) -> None:
        """Start an exchange. Collective.

        Until `exchange_end`, leave the ghosts alone and write no point within `ghost` of an edge.
        """
        self._require_idle("exchange_begin")
        self._pending = self._halo.begin(self.ghosted)

    def exchange_end(self) -> None:
        """Finish the exchange that `exchange_begin` started. Collective."""
        if self._pending is None:
            raise RuntimeError("exchange_end needs an exchange_begin before it")
        pending, self._pending = self._pending, None
        self._halo.end(pending)
        self._warn_if_followed()

    def _warn_if_followed(self) -> None:
        if self._is_followed():
            warn_user(
                "a tensor on this Field's memory requires a gradient, which will be wrong, since "
                "autograd does not see exchange(); use petsctorch.with_ghosts, or torch.no_grad()"
            )

    def _require_idle(self, call: str) -> None:
        if self._pending is not None:
            raise RuntimeError(f"{call} was called during an exchange; call exchange_end first")

    def to_vec(self, vec: PETSc.Vec | None = None) -> PETSc.Vec:
        """Copy the owned points into a global Vec, new or given, in a DMDA's order. Collective."""
        entries = math.prod(self.array.shape)
        if not np.can_cast(self.dtype, PETSc.ScalarType, "same_kind"):
            raise TypeError(
                f"a Vec of {np.dtype(PETSc.ScalarType)} cannot hold {self.dtype} values"
            )
        if vec is None:
            free_dropped_objects(self.grid.comm)
            vec = PETSc.Vec().create(petsc_comm(self.grid.comm))
            vec.setSizes((entries, math.prod(self.grid.sizes) * self.dof), self.dof)
            vec.setType(self._new_vec_type())
        else:
            self._require_matching(vec)
        self._write_to(vec)
        return vec

    def from_vec(self, vec: PETSc.Vec) -> Self:
        """Copy a global Vec into the owned points, leaving the ghosts stale. Collective."""
        self._require_matching(vec)
        self._read_from(vec)
        return self

    def _require_matching(self, vec: PETSc.Vec) -> None:
        # Every rank knows both layouts whole, so all reach one verdict without a message.
        if not isinstance(vec, PETSc.Vec):
            raise TypeError(f"expected a PETSc Vec, not {type(vec).__name__}")
        if not vec or vec.getType() in (None, PETSc.Vec.Type.NEST):
            raise ValueError("the Vec is destroyed, not set up or nested, so it has no array")
        offsets = vec.getOwnershipRanges()
        if offsets.tobytes() != self._vec_offsets.tobytes():
            found, wanted = (
                np.array2string(np.diff(o), threshold=8) for o in (offsets, self._vec_offsets)
            )
            raise ValueError(f"the Vec's ranks own {found} entries, but the Field's own {wanted}")
        if isinstance(dmda := vec.getDM(), PETSc.DMDA):
            ranges = tuple(tuple(counts.tolist()) for counts in dmda.getOwnershipRanges())
            if ranges != self.grid.ownership_ranges:
                raise ValueError(
                    f"the Vec's DMDA has ownership ranges {ranges}, "
                    f"but the Field's grid has {self.grid.ownership_ranges}"
                )

    @functools.cached_property
    def _vec_offsets(self) -> np.ndarray:
        points = np.ones(1, np.int64)
        for counts in self.grid.ownership_ranges:
            points = np.kron(counts, points)
        return np.cumsum(np.append(0, points) * self.dof, dtype=PETSc.IntType)

    def dmda(self) -> PETSc.DMDA:
        """Return the shared DMDA whose Vecs are laid out as `array` and `ghosted`. Collective."""
        return pool.dmda(**self._dmda_arguments())

    def lease_dmda(self) -> AbstractContextManager[PETSc.DMDA]:
        """Lend such a DMDA to one solver, as `petsctorch.lease_dmda` does. Collective."""
        return pool.lease_dmda(**self._dmda_arguments())

    def _dmda_arguments(self) -> dict[str, Any]:
        return {
            "sizes": self.grid.sizes,
            "dof": self.dof,
            "boundary_type": ["periodic" if wraps else "ghosted" for wraps in self.grid.periodic],
            "stencil_type": self.stencil,
            "stencil_width": self.ghost,
            "ownership_ranges": self.grid.ownership_ranges,
            "comm": self.grid.comm,
        }

    def copy(self) -> Field:
        """Return a Field with the same values and ghosts in new memory. Not collective."""
        self._require_idle("copy")
        twin = self._zeroed_twin()
        twin.ghosted, twin._labels = self.ghosted, self._labels
        return twin

    def to_host(self) -> Field:
        """Return a Field of these values in NumPy arrays: this one, unless it is a TensorField."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Field:
        # Copying attribute by attribute would detach `array` from `ghosted`.
        return self.copy()

    def free(self) -> None:
        """Let go of the memory now; views that you kept still hold it. Not collective."""
        self._require_idle("free")
        self._views = None
        ledger.forget(self, "fields")

    def __repr__(self) -> str:
        return f"Field({self.grid}, dof={self.dof}, ghost={self.ghost}, stencil={self.stencil!r})"

    @property
    def _label(self) -> str:
        return f"Field {'x'.join(map(str, self.grid.sizes))}, dof {self.dof}"

    # A TensorField replaces the rest.

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        ghosted = np.zeros(shape, dtype)
        ledger.register(self, "fields", ghosted.nbytes, allocator="numpy", label=self._label)
        return ghosted

    def _assign(self, target: Any, values: Any) -> None:
        if values is not target:  # After `field.array += 1` it is.
            target[...] = values

    def _is_followed(self) -> bool:
        return self._watch.finds_gradient(self._live_views())

    def _new_vec_type(self) -> str:
        return PETSc.Vec.Type.STANDARD

    def _write_to(self, vec: PETSc.Vec) -> None:
        # Closing the buffer tells PETSc that the values changed, so it forgets cached norms.
        with vec.getBuffer() as values:
            values.reshape(self.array.shape)[...] = self.array

    def _read_from(self, vec: PETSc.Vec) -> None:
        with vec.getBuffer(readonly=True) as values:
            np.copyto(self.array, values.reshape(self.array.shape))

    def _zeroed_twin(self) -> Field:
        return Field(self.grid, self.dof, self.ghost, stencil=self.stencil, dtype=self.dtype)


def _require_shareable(array: Any, shape: tuple[int, ...], dtype: DTypeLike | None) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"ghosted must be a NumPy array, not {type(array).__name__}")
    if array.shape != shape:
        raise ValueError(f"ghosted has shape {array.shape}, but this rank needs {shape}")
    if not (array.flags.c_contiguous and array.flags.writeable):
        raise ValueError("ghosted must be C-contiguous and writable, since it is never copied")
    if dtype is not None and array.dtype != dtype:
        raise TypeError(f"ghosted holds {array.dtype}, but dtype is {np.dtype(dtype)}")
