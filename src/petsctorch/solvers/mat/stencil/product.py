"""The context of a stencil matrix: its coefficients, and the operations that PETSc calls."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import allocator_of, vec_type_for
from petsctorch.bridge.halo import DetachedHalo
from petsctorch.bridge.messages import new_tag
from petsctorch.bridge.pins import pinned_array
from petsctorch.bridge.streams import on_one_stream
from petsctorch.bridge.tensor import export_on
from petsctorch.grid.layout import Layout
from petsctorch.kernels.coefficients import FULL_KIND, added, over_grid, promoted
from petsctorch.kernels.pages import on_huge_pages
from petsctorch.kernels.stencil import StencilProduct
from petsctorch.memory import ledger
from petsctorch.runtime.gradients import warn_of_no_gradient
from petsctorch.solvers.mat.stencil import aij as stencil_aij
from petsctorch.solvers.mat.stencil.null_space import NullSpaces
from petsctorch.solvers.mat.stencil.pieces import Pieces
from petsctorch.solvers.mat.stencil.storage import (
    Coefficient,
    Offset,
    Pattern,
    densified,
    diagonal_of,
    entries_of,
    kind_of,
    sampled,
    zeros_for,
)
from petsctorch.solvers.pc.subdomains import offer_subdomains

_PATTERN_ATTRIBUTE = "petsctorch_stencil_pattern"


def stencil_of(mat: PETSc.Mat) -> "Stencil | None":
    """Return the context of a stencil matrix, or None for any other Mat."""
    context = mat.getPythonContext() if mat.getType() == PETSc.Mat.Type.PYTHON else None
    return context if isinstance(context, Stencil) else None


class Stencil:
    """Coefficients by offset, which it owns; the centre's diagonal is always among them.

    Either all are tensors of the kinds in `kernels/coefficients.py`, or all are sparse blocks.
    """

    def __init__(self, layout: Layout, dof: int, stored: Mapping[Offset, Coefficient]) -> None:
        self.layout, self.dof, self._stored = layout, dof, stored
        self.shape = layout.shape
        self._centre = stored[(0,) * len(self.shape)]
        self._tensors = [
            tensor
            for each in stored.values()
            for tensor in ([each] if isinstance(each, torch.Tensor) else each.values())
        ]
        self._like = self._tensors[0]
        self.device = self._like.device
        self._export = functools.partial(export_on, self.device)
        # The kernels keep these addresses, so the memory must not move.
        self._pins = [pinned_array(tensor) for tensor in self._tensors if tensor.is_cpu]
        self.pieces = Pieces(layout, stored)
        self._shapes = [(*shape, dof) for shape in self.pieces.shapes]
        self.null_spaces: NullSpaces | None = None
        self._halo: DetachedHalo | None = None
        # AIJ copies that a stock PC has asked for, and the Mat's state when each was filled.
        self._assembled: dict[bool, tuple[PETSc.Mat, int]] = {}
        allocator = allocator_of(self.device)
        ledger.register(self, "mats", self.nbytes, allocator=allocator, label="stencil matrix")

    @classmethod
    def from_pattern(
        cls, layout: Layout, dof: int, pattern: Pattern, device: torch.device
    ) -> "Stencil":
        """Return zeros, in one storage, for the (offset, row, column) entries that are named.

        `pattern` gives the shape of each: the layout's, with 1 along any axis where it is constant.
        """
        return cls(layout, dof, zeros_for(pattern, len(layout.shape), dof, device))

    def entries(self) -> dict[tuple[Offset, int, int], torch.Tensor]:
        """Return a view of each (offset, row, column) entry, which broadcasts to the grid's shape.

        Where it reaches past a non-periodic edge, an entry may hold anything.
        """
        return {
            (offset, row, column): entry
            for offset, coefficient in self._stored.items()
            for (row, column), entry in entries_of(coefficient, len(offset), self.dof).items()
        }

    @property
    def coefficients(self) -> dict[Offset, torch.Tensor]:
        """The dense coefficients themselves, or dense copies of sparse ones."""
        return {offset: densified(each, self.dof) for offset, each in self._stored.items()}

    def dense(self) -> "Stencil":
        """Return this stencil if it is dense, and otherwise a dense copy that no Mat holds."""
        is_dense = isinstance(self._centre, torch.Tensor)
        return self if is_dense else Stencil(self.layout, self.dof, self.coefficients)

    def become_context_of(self, mat: PETSc.Mat, comm: Any) -> PETSc.Mat:
        """Make `mat` a new Mat with this context. Collective."""
        self._product = StencilProduct(self.pieces.terms, self._shapes, self._like)
        mat.create(comm)
        mat.setSizes(((self.layout.points * self.dof, None),) * 2, self.dof)
        mat.setType(PETSc.Mat.Type.PYTHON)
        mat.setPythonContext(self)
        mat.setVecType(vec_type_for(self.device))
        mat.setUp()
        offer_subdomains(mat)
        self.layout.attach_to(mat)
        plan, tag, dtype = self.pieces.plan, new_tag(mat), self._like.dtype
        if plan.sends or plan.receives:
            self._halo = DetachedHalo(plan, mat.comm.tompi4py(), tag, self.dof, dtype, self.device)
        return mat

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def coupling(self, offsets: Iterable[Offset]) -> torch.Tensor:
        """Return the sum of some coefficients; a single dense one shares memory."""
        parts = [densified(self._stored[offset], self.dof) for offset in offsets]
        if not parts:
            return self._like.new_zeros((1,) * len(self.shape))
        return functools.reduce(lambda a, b: added(a, b, len(self.shape), self.dof), parts)

    def offsets_like(self, wanted: Offset) -> list[Offset]:
        """Return the offsets that reach the same point as `wanted`, round periodic axes too."""
        axes = list(zip(wanted, self.layout.sizes, self.layout.periodic, strict=True))
        return [
            offset
            for offset in self._stored
            if all(
                (shift - goal) % size == 0 if periodic else shift == goal
                for shift, (goal, size, periodic) in zip(offset, axes, strict=True)
            )
        ]

    def own_coupling(self) -> torch.Tensor:
        """Return the coefficient that couples each point to itself."""
        return self.coupling(self.offsets_like((0,) * len(self.shape)))

    def diagonal_blocks(self) -> torch.Tensor:
        """Return (points, dof, dof); shares memory if the centre is full and given per point."""
        blocks = promoted(self.own_coupling(), len(self.shape), FULL_KIND, self.dof)
        return over_grid(blocks, self.shape).reshape(-1, self.dof, self.dof)

    def blocks_at(self, points: np.ndarray) -> dict[Offset, torch.Tensor]:
        """Return copies of each offset's (points, dof, dof) blocks at some owned points."""
        places = tuple(map(torch.from_numpy, np.unravel_index(points, self.shape)))
        return {
            at: sampled(each, self.shape, places, self.dof) for at, each in self._stored.items()
        }

    def absolute(self, mat: PETSc.Mat) -> PETSc.Mat:
        """Return a new matrix of the entries' magnitudes. Collective."""
        result = self.duplicate(mat, PETSc.Mat.DuplicateOption.COPY_VALUES)
        for tensor in result.getPythonContext()._tensors:
            tensor.copy_(tensor.abs()) if tensor.is_complex() else tensor.abs_()
        return result

    @on_one_stream
    def to_aij(self, mat: PETSc.Mat, out: PETSc.Mat | None, owned_only: bool = False) -> PETSc.Mat:
        if out is None:
            out = stencil_aij.preallocated(self.pieces, mat, owned_only=owned_only)
            out.setAttr(_PATTERN_ATTRIBUTE, self._pattern)
            (self.layout.owned_part() if owned_only else self.layout).attach_to(out)
        stencil_aij.fill(out, self.pieces.terms, self.dof, self.device)
        if self.null_spaces and not owned_only:
            out.setNullSpace(mat.getNullSpace())
            out.setTransposeNullSpace(mat.getTransposeNullSpace())
        return out

    def can_refresh(self, aij: PETSc.Mat) -> bool:
        return bool(aij) and aij.getAttr(_PATTERN_ATTRIBUTE) == self._pattern

    @on_one_stream
    def gradients(self, left: PETSc.Vec, right: PETSc.Vec) -> dict[Offset, torch.Tensor]:
        assert isinstance(self._centre, torch.Tensor), "only dense coefficients have gradients"
        sources = self._sources(right)
        rows = self._export(left, "r").view(self._shapes[0])
        return self.pieces.gradients(self.coefficients, rows, sources)

    # PETSc calls these.

    def destroy(self, mat: PETSc.Mat) -> None:
        # PETSc never frees what is merely dropped while it frees the Mat in a garbage_cleanup.
        for aij, _ in self._assembled.values():
            aij.destroy()
        self._assembled = {}

    @on_one_stream
    def mult(self, mat: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        self._product.multiply(self._sources(x), self._export(y, "w").view(self._shapes[0]))

    @on_one_stream
    def multTranspose(self, mat: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        rows = [self._export(x, "r").view(self._shapes[0])]
        for product, out in zip(self._transposes, self._arrays(y, "w"), strict=True):
            product.multiply(rows, out)
        if self._halo:
            self._halo.add_back(self._export(y, "rw"))

    @on_one_stream
    def getDiagonal(self, mat: PETSc.Mat, diagonal: PETSc.Vec) -> None:
        out = self._export(diagonal, "w").view(*self.shape, self.dof)
        out.zero_()
        for offset in self.offsets_like((0,) * len(self.shape)):
            for rows, entries in diagonal_of(self._stored[offset], len(offset)):
                out[..., rows] += entries

    def shift(self, mat: PETSc.Mat, amount: complex) -> None:
        for _, entries in diagonal_of(self._centre, len(self.shape)):
            entries.add_(amount)
        self.assemblyEnd(mat)

    def assemblyEnd(self, mat: PETSc.Mat, *_: object) -> None:
        if self.null_spaces:
            self.null_spaces.attach(self, mat)
        written = {"what was written to its coefficients": self.coefficients}
        warn_of_no_gradient("StencilMatrix", written, "use solve_stencil")

    def scale(self, mat: PETSc.Mat, factor: complex) -> None:
        for tensor in self._tensors:
            tensor.mul_(factor)

    def zeroEntries(self, mat: PETSc.Mat) -> None:
        for tensor in self._tensors:
            tensor.zero_()

    def duplicate(self, mat: PETSc.Mat, option: int) -> PETSc.Mat:
        if isinstance(self._centre, torch.Tensor):
            unset = {o: on_huge_pages(torch.empty_like(c)) for o, c in self.coefficients.items()}
            other = Stencil(self.layout, self.dof, unset)
        else:
            shapes = {key: entry.shape for key, entry in self.entries().items()}
            other = Stencil.from_pattern(self.layout, self.dof, shapes, self.device)
        result = other.become_context_of(PETSc.Mat(), mat.comm)
        if option == PETSc.Mat.DuplicateOption.COPY_VALUES:
            self.copy(mat, result, PETSc.Mat.Structure.SAME)
        else:
            other.zeroEntries(result)
        return result

    def copy(self, mat: PETSc.Mat, result: PETSc.Mat, structure: int) -> None:
        other = stencil_of(result)
        if other is None or other._pattern != self._pattern:
            raise ValueError("a stencil matrix is copied only to its duplicate; see also to_aij()")
        for source, target in zip(self._tensors, other._tensors, strict=True):
            target.copy_(source)

    def getDiagonalBlock(self, mat: PETSc.Mat) -> PETSc.Mat:
        return self.assembled(mat, owned_only=True)

    def createSubMatrix(
        self, mat: PETSc.Mat, rows: PETSc.IS, columns: PETSc.IS, out: PETSc.Mat | None
    ) -> PETSc.Mat:
        part = self.assembled(mat).createSubMatrix(rows, columns, out)
        if out is None:
            points = (rows.getIndices() - mat.getOwnershipRange()[0]) // self.dof
            fields = points.size // self.layout.points
            on_grid = np.array_equal(points, np.arange(self.layout.points).repeat(fields))
            if all(mat.comm.tompi4py().allgather(on_grid)):
                self.layout.attach_to(part)
        return part

    def view(self, mat: PETSc.Mat, viewer: PETSc.Viewer) -> None:
        if viewer.getType() != PETSc.Viewer.Type.ASCII:
            raise ValueError("a stencil matrix has only a text view; view its to_aij() instead")
        sizes = " x ".join(map(str, self.layout.sizes))
        viewer.printfASCII(f"  stencil on {sizes} points, {self.dof} unknowns at each\n")
        for offset, each in self._stored.items():
            viewer.printfASCII(f"    offset {offset}: {kind_of(each, len(offset))}\n")

    @property
    def _pattern(self) -> object:
        kinds = [c.ndim if isinstance(c, torch.Tensor) else [*c] for c in self._stored.values()]
        return self.layout, self.dof, [*self._stored], kinds

    @functools.cached_property
    def _transposes(self) -> list[StencilProduct]:
        """A product for each source, since the transpose writes where the product reads."""
        terms, shapes = self.pieces.terms, self._shapes
        return [
            StencilProduct([t.transposed() for t in terms if t.source == at], shapes, self._like)
            for at in range(len(shapes))
        ]

    def _arrays(self, vec: PETSc.Vec, mode: Any) -> list[torch.Tensor]:
        owned = self._export(vec, mode).view(self._shapes[0])
        return [owned, *self._halo.regions] if self._halo else [owned]

    def _sources(self, x: PETSc.Vec) -> list[torch.Tensor]:
        arrays = self._arrays(x, "r")
        if self._halo:
            self._halo.fetch(arrays[0])
        return arrays

    def assembled(self, mat: PETSc.Mat, *, owned_only: bool = False) -> PETSc.Mat:
        """Return the AIJ copy that stock PCs share, with the present values."""
        aij, state = self._assembled.get(owned_only, (None, None))
        if aij is None or state != mat.stateGet():
            aij = self.to_aij(mat, aij, owned_only)
            self._assembled[owned_only] = aij, mat.stateGet()
        return aij
