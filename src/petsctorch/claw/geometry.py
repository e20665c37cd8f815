"""A patch that the ranks share, and each rank's part of it."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from clawpack.pyclaw import geometry as serial
from clawpack.pyclaw.geometry import Dimension
from petsc4py import PETSc

from petsctorch.claw import adoption, fit
from petsctorch.claw.forks import Partition
from petsctorch.claw.gauges import GaugedGrid
from petsctorch.grid.grid import Grid
from petsctorch.grid.pool import dmda
from petsctorch.runtime.together import mpi_comm


class OwnedDimension(Dimension):
    """Cells `start` to `stop` of a dimension, with its very spacing and coordinates.

    Computing these again from the part's own ends would change their last bits, and with them
    the side of a jump on which a cell's centre lies.
    """

    def __init__(self, whole: Dimension, start: int, stop: int) -> None:
        is_last = stop == whole.num_cells
        super().__init__(
            whole.lower + start * whole.delta,
            whole.upper if is_last else whole.lower + stop * whole.delta,
            stop - start,
            name=whole.name,
            on_lower_boundary=start == 0,
            on_upper_boundary=is_last,
            units=whole.units,
        )
        self._whole, self._start, self._stop = whole, start, stop
        self._centers = self._at(np.arange(start, stop) + 0.5)
        self._nodes = self._at(np.arange(start, stop + 1))

    def _at(self, cells: np.ndarray) -> np.ndarray:
        return self._whole.lower + cells * self._whole.delta

    @property
    def delta(self) -> float:
        return self._whole.delta

    # PyClaw's own formulas, for the cells in question alone.
    def centers_with_ghost(self, num_ghost: int) -> np.ndarray:
        cells = np.arange(self._start - num_ghost, self._stop + num_ghost)
        beyond = cells - self._whole.num_cells
        past_upper = self._whole.upper + self.delta * (beyond + 0.5)
        return np.where(beyond < 0, self._at(cells + 0.5), past_upper)

    def nodes_with_ghost(self, num_ghost: int) -> np.ndarray:
        whole, width = self._whole, num_ghost * self.delta
        below = np.linspace(whole.lower - width, whole.lower - self.delta, num_ghost)
        above = np.linspace(whole.upper + self.delta, whole.upper + width, num_ghost)
        first, last = self._start - num_ghost, self._stop + num_ghost
        within = self._at(np.arange(max(first, 0), min(last, whole.num_cells) + 1))
        return np.hstack((below[self._start :], within, above[: max(last - whole.num_cells, 0)]))


class Patch(serial.Patch):
    """PyClaw's patch, shared among the ranks of `comm`. Creation is collective; copying is not.

    `dimensions` and the `*_global` attributes describe the whole patch, `grid` describes this
    rank's cells, and `partition` is the `petsctorch.Grid` that says who owns which.
    """

    def __init__(self, dimensions: Dimension | Sequence[Dimension], *, comm: Any = None) -> None:
        super().__init__(dimensions)
        if comm is None:
            fit.choose_for_patch(math.prod(self.num_cells_global), self.num_dim)
        options = PETSc.Options()
        ranks = [options.getInt(f"da_processors_{axis}", PETSc.DECIDE) for axis in "xyz"]
        is_shared = mpi_comm(comm).size > 1
        self._take_part(
            Partition(
                self.num_cells_global,
                comm=comm,
                proc_sizes=ranks[: self.num_dim] if is_shared else None,
            )
        )

    def _take_part(self, partition: Grid) -> None:
        self.partition = partition
        owned = [
            whole if stop - start == whole.num_cells else OwnedDimension(whole, start, stop)
            for whole, (start, stop) in zip(self.dimensions, partition.ranges, strict=True)
        ]
        self.grid = GaugedGrid(owned, self.dimensions, partition)

    def _follow_dimensions(self) -> None:
        """Take up a `num_cells` that the script has changed since, as serial PyClaw does."""
        cells = tuple(self.num_cells_global)
        if cells == self.partition.sizes:
            return
        if max(self.partition.proc_sizes) > 1:
            raise ValueError(
                f"the ranks share this patch as {self.partition.sizes} cells, but its dimensions "
                f"have been changed to {cells}: make a new Domain"
            )
        self.partition = self.grid._partition = Partition(cells, comm=PETSc.COMM_SELF)

    @property
    def _da(self) -> PETSc.DMDA:
        """PetClaw's DMDA of the patch, with one value a cell and no ghosts. Collective."""
        return self._dmda(1, 0)

    def _dmda(self, values: int, num_ghost: int) -> PETSc.DMDA:
        return dmda(
            sizes=self.partition.sizes,
            dof=values,
            boundary_type=("periodic",) * self.num_dim,
            stencil_type="box",
            stencil_width=num_ghost,
            ownership_ranges=self.partition.ownership_ranges,
            comm=self.partition.comm,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        adoption.require_whole(self.partition)
        attributes = {name: value for name, value in vars(self).items() if name != "partition"}
        return adoption.as_serial(self, Patch, attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self.partition = Partition(self.num_cells_global, comm=PETSc.COMM_SELF)
        self.grid.__class__ = GaugedGrid
        self.grid._whole, self.grid._partition = self.dimensions, self.partition

    def __copy__(self) -> Self:
        return adoption.shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self._follow_dimensions()
        twin = object.__new__(type(self))
        serial.Patch.__init__(twin, copy.deepcopy(self.dimensions))
        twin._take_part(self.partition)
        twin.grid.mapc2p = self.grid.mapc2p
        twin.level, twin.patch_index = self.level, self.patch_index
        return twin


class Domain(serial.Domain):
    """PyClaw's domain, from dimensions, from patches or from (lower, upper, cells). Collective."""

    def __init__(self, *geometry: Any, comm: Any = None) -> None:
        super().__init__(*geometry)
        if "patches" not in vars(self):
            raise TypeError(f"a Domain is made of dimensions or patches, not of {geometry[0]!r}")
        for given in geometry[0] if isinstance(geometry[0], list | tuple) else geometry:
            adoption.adopt(given, Patch)  # A state that came with it must keep the same patch.
        self.patches: Sequence[Patch] = [
            patch if isinstance(patch, Patch) else _shared(patch, comm) for patch in self.patches
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return adoption.as_serial(self, Domain, self.__dict__)

    def __copy__(self) -> Self:
        return adoption.shallow_copy(self)


def _shared(whole: serial.Patch, comm: Any) -> Patch:
    patch = Patch(whole.dimensions, comm=comm)
    patch.level, patch.patch_index = whole.level, whole.patch_index
    patch.grid.mapc2p = whole.grid.mapc2p
    return patch


def owned_cells(partition: Grid) -> tuple[slice, ...]:
    """Return the index of this rank's part in a whole array of shape (values, nx, ny, nz)."""
    return (slice(None), *partition.slices[::-1])


def require_parallel(user: str, part: object, kind: type) -> None:
    """Raise TypeError if a script hands one of serial PyClaw's objects to a parallel one."""
    adoption.adopt(part, kind)
    if not isinstance(part, kind):
        raise TypeError(
            f"a parallel {user} needs a {kind.__name__} from petsctorch.claw, not a "
            f"{type(part).__module__}.{type(part).__name__}"
        )
