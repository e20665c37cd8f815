"""Find the grid behind a matrix: on the matrix, in a DMDA, or in the options."""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.bridge.tensor import export
from petsctorch.grid.layout import Layout
from petsctorch.solvers.mat.stencil.product import stencil_of
from petsctorch.solvers.pc.options import Option, positive_integer

AXES = "xyz"


def _words(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.lower().replace(",", " ").split()
    return list(value) if isinstance(value, list | tuple) else [value]


def axis_numbers(value: Any) -> tuple[int, ...]:
    """Read "x,z", "xz" or a sequence of such letters."""
    letters = "".join(map(str, _words(value)))
    if not letters or set(letters) - set(AXES):
        raise ValueError("some of x, y and z, such as x,y")
    return tuple(map(AXES.index, letters))


def _sizes(value: Any) -> tuple[int, ...]:
    words = _words(value)
    whole = all(isinstance(w, numbers.Integral) or str(w).lstrip("-").isdecimal() for w in words)
    sizes = tuple(map(int, words)) if whole else ()
    if (
        not 1 <= len(sizes) <= 3
        or min(sizes[:-1], default=1) < 1
        or not (sizes[-1] > 0 or sizes[-1] == -1)
    ):
        raise ValueError("1 to 3 positive sizes such as 64,64,32, of which the last may be -1")
    return sizes


GRID = Option("grid", None, _sizes, "points along x,y,z if no DMDA is in reach; rows go x first")
PERIODIC = Option("periodic", (), axis_numbers, "the periodic axes of that grid, such as x,y")
BLOCK_SIZE = Option("block_size", None, positive_integer, "rows at each point of that grid")
GRID_OPTIONS = GRID, PERIODIC, BLOCK_SIZE


def find_layout(
    pc: PETSc.PC, mat: PETSc.Mat, settings: Mapping[str, Any], reader: str
) -> tuple[Layout, int]:
    """Return the grid and the rows at each point. Collective; errors are the same on all ranks.

    A grid from the options gives each rank whole planes, which need not be the matrix's split.
    """
    comm, prefix = pc.comm.tompi4py(), pc.getOptionsPrefix() or ""
    local_rows, rows = mat.getSizes()[0]
    sizes, size = settings["grid"], settings["block_size"] or mat.getBlockSize()
    if sizes and sizes[-1] == -1:
        sizes = (*sizes[:-1], max(1, rows // (size * math.prod(sizes[:-1]))))
    for layout, dof in _layouts_in_reach(pc, mat):
        dof = dof or rows // math.prod(layout.sizes)
        if all(comm.allgather(layout.points * dof == local_rows)) and sizes in (None, layout.sizes):
            return layout, dof
    flag = GRID.flag(prefix)
    if sizes is None:
        raise ValueError(
            f"{reader} finds no grid for this matrix of {rows} rows: no DMDA of that size is in "
            f"reach. Give {flag} NX,NY,NZ for rows in natural order; the last size may be -1"
        )
    if stencil := stencil_of(mat):
        raise ValueError(f"{flag} is {sizes}, but the stencil's grid is {stencil.layout.sizes}")
    if not rows:  # The subdomain of a rank with no rows.
        sizes = (*sizes[:-1], 0)
    if math.prod(sizes) * size != rows:
        raise ValueError(
            f"{flag} {sizes} with {size} rows at each point makes {math.prod(sizes) * size} rows, "
            f"but the matrix has {rows}; {BLOCK_SIZE.flag(prefix)} sets the rows at a point"
        )
    if max(settings["periodic"], default=0) >= len(sizes):
        raise ValueError(f"{PERIODIC.flag(prefix)} names an axis that a grid of {sizes} lacks")
    plane = size * math.prod(sizes[:-1])
    edges = [(2 * int(start) + plane) // (2 * plane) for start in mat.getOwnershipRanges()]
    splits = [*([n] for n in sizes[:-1]), [b - a for a, b in itertools.pairwise(edges)]]
    periodic = [axis in settings["periodic"] for axis in range(len(sizes))]
    return Layout.of(splits, periodic, comm.rank), size


def _layouts_in_reach(pc: PETSc.PC, mat: PETSc.Mat) -> Iterator[tuple[Layout, int | None]]:
    if layout := Layout.attached_to(mat):
        yield layout, None
    # The DM is on the matrix at top level, and on the PC at Galerkin levels and in fieldsplit.
    for dm in (mat.getDM(), pc.getDM()):
        if dm and dm.getType() == PETSc.DM.Type.DA and dm.comm.size == pc.comm.size:
            yield Layout.of_dmda(dm), dm.getDof()


class WholePlanes:
    """Moves a matrix and its vectors to a split with `rows` on this rank, in the same order."""

    def __init__(self, mat: PETSc.Mat, rows: int) -> None:
        self._theirs = mat.createVecLeft()
        self._ours = PETSc.Vec().createMPI((rows, None), comm=mat.comm)
        self._ours.setType(self._theirs.getType())
        wanted = np.arange(*self._ours.getOwnershipRange(), dtype=PETSc.IntType)
        self._rows = PETSc.IS().createGeneral(wanted, comm=mat.comm)
        self._scatter = PETSc.Scatter().create(self._theirs, self._rows, self._ours, self._rows)

    @classmethod
    def if_needed(cls, mat: PETSc.Mat, rows: int) -> "WholePlanes | None":
        """Return None if all ranks have their `rows` already. Collective."""
        differs = rows != mat.getLocalSize()[0]
        return cls(mat, rows) if any(mat.comm.tompi4py().allgather(differs)) else None

    def destroy(self) -> None:
        for held in (self._scatter, self._rows, self._ours, self._theirs):
            held.destroy()

    def matrix(self, mat: PETSc.Mat) -> PETSc.Mat:
        # BAIJ would insist that the new split keep its blocks whole.
        aij = mat if "cusparse" in mat.getType() else mat.convert("aij", PETSc.Mat())
        return aij.createSubMatrix(self._rows, self._rows)

    def fetch(self, x: torch.Tensor) -> torch.Tensor:
        """Return `x` in the new split, on its own device, to be changed and sent back."""
        export(self._theirs, "w").copy_(x)
        self._scatter.scatter(self._theirs, self._ours)
        return export(self._ours, "rw").to(x.device)

    def send_back(self, moved: torch.Tensor, out: torch.Tensor) -> None:
        if (ours := export(self._ours, "rw")).device != moved.device:
            ours.copy_(moved)
        self._scatter.scatter(self._ours, self._theirs, mode=PETSc.ScatterMode.REVERSE)
        out.copy_(export(self._theirs, "r"))
