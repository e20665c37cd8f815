"""The preconditioner that solves exactly along grid lines."""

from collections import Counter
from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.mat import with_sparse_rows
from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.tensor import export
from petsctorch.kernels.lines import LineSolver
from petsctorch.kernels.narrow import describe_storage
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.mat.stencil.product import stencil_of
from petsctorch.solvers.pc.base import Breakdown, Preconditioner
from petsctorch.solvers.pc.grid import AXES, GRID_OPTIONS, WholePlanes, axis_numbers, find_layout
from petsctorch.solvers.pc.line.blocks import LineBlocks, is_ring
from petsctorch.solvers.pc.line.segments import segments_along
from petsctorch.solvers.pc.options import Option


def _axis_choice(value: Any) -> str | tuple[int, ...]:
    if str(value).lower() in ("auto", "alternate"):
        return str(value).lower()
    try:
        return axis_numbers(value)
    except ValueError as letters:
        raise ValueError(f"auto, alternate, or {letters}") from None


_AXIS = Option(
    "axis",
    "auto",
    _axis_choice,
    "auto (the most strongly coupled), x, y, z, alternate, or a sequence such as x,y,x",
)


class Line(Preconditioner):
    """Exact block-tridiagonal solves along the lines of a structured grid, across ranks too.

    The context of a Python PC: `-pc_type python -pc_python_type petsctorch.Line`. It reads AIJ,
    BAIJ and stencil matrices. With several axes, each corrects the residual that the last left.
    """

    _options = (_AXIS, *GRID_OPTIONS)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._solvers: dict[int, LineSolver] = {}
        self._planes: WholePlanes | None = None
        self._work: tuple[PETSc.Vec, ...] = ()
        self._mat: Any = None  # Only during an apply.

    @property
    def nbytes(self) -> int:
        work = sum(vec.getLocalSize() for vec in self._work) * SCALAR.itemsize
        return work + sum(solver.nbytes for solver in self._solvers.values())

    def _factor(self, pc: PETSc.PC, mat: PETSc.Mat, *, same_pattern: bool) -> None:
        comm = pc.comm.tompi4py()
        entries = mat if stencil_of(mat) else with_sparse_rows(mat, "Line")
        if not same_pattern:
            self.destroy(pc)
            self._layout, self._size = find_layout(pc, mat, self._settings, self._name)
            self._planes = WholePlanes.if_needed(mat, self._layout.points * self._size)
        if self._planes:
            entries = self._planes.matrix(entries)
        blocks = LineBlocks(entries, self._layout, self._size, self._device)
        self._axes = self._chosen_axes(pc, blocks)
        self._solvers = {
            axis: self._solvers.get(axis) or self._new_solver(pc, axis)
            for axis in dict.fromkeys(self._axes)
        }
        for axis, solver in self._solvers.items():
            with failing_together(comm):
                self._require_none(solver.factor(*blocks.along(axis)), axis, "fails at")
            with failing_together(comm):
                self._require_none(solver.join(), axis, "is singular as a whole; it passes through")
        if len(self._axes) > 1 and not self._work:
            self._work = mat.createVecs()

    def destroy(self, pc: PETSc.PC) -> None:
        # PETSc never frees what is merely dropped while it frees the PC in a garbage_cleanup.
        for held in filter(None, (*self._work, self._planes)):
            held.destroy()
        self._solvers, self._work, self._planes = {}, (), None
        self.reset(pc)

    def _chosen_axes(self, pc: PETSc.PC, blocks: LineBlocks) -> tuple[int, ...]:
        choice, sizes = self._settings["axis"], self._layout.sizes
        if choice == "auto":
            return (blocks.strongest_axis() if len(sizes) > 1 else 0,)
        if choice == "alternate":
            return tuple(axis for axis, size in enumerate(sizes) if size > 1) or (0,)
        if max(choice) >= len(sizes):
            flag = _AXIS.flag(pc.getOptionsPrefix() or "")
            raise ValueError(f"{flag} names {AXES[max(choice)]}, but the grid is {sizes}")
        return choice

    def _new_solver(self, pc: PETSc.PC, axis: int) -> LineSolver:
        layout = self._layout
        return LineSolver(
            layout.shape,
            len(layout.shape) - 1 - axis,
            self._size,
            periodic=is_ring(layout, axis),
            precision=self._settings["precision"],
            segments=segments_along(pc, layout, axis),
        )

    def _require_none(self, failed_points: torch.Tensor, axis: int, fault: str) -> None:
        if len(failed_points):
            point, layout = int(failed_points.min()), self._layout
            block = int(layout.numbers(layout.coordinates(failed_points.min().cpu().numpy())))
            raise Breakdown(
                f"the line along {AXES[axis]} {fault} {layout.describe_point(point)}, "
                f"block {block} (rows {block * self._size} to {(block + 1) * self._size - 1}) "
                f"on rank {layout.rank}: a pivot block is singular or not finite"
            )

    def _apply(self, pc: PETSc.PC, *arguments: Any) -> None:
        # A set-up that is still to come may choose several axes, whose residuals need the Mat.
        several = self._work or not self._is_set_up
        self._mat = pc.getOperators()[1] if several else None
        try:
            super()._apply(pc, *arguments)
        finally:
            self._mat = None

    def _solve(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        first, *others = reversed(self._axes) if transpose else self._axes
        self._solve_along(first, x, out, transpose)
        for axis in others:
            guess, product = self._work
            export(guess, "w").copy_(out)
            (self._mat.multTranspose if transpose else self._mat.mult)(guess, product)
            residual = export(product, "rw").to(x.device)
            torch.sub(x, residual, out=residual)
            self._solve_along(axis, residual, residual, transpose)
            out += residual

    def _solve_many(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        if self._planes or len(self._axes) > 1:
            super()._solve_many(x, out, transpose=transpose)
        else:
            self._solvers[self._axes[0]].solve(x.T, out.T, transpose)

    def _solve_along(self, axis: int, x: torch.Tensor, out: torch.Tensor, transpose: bool) -> None:
        if self._planes:
            moved = self._planes.fetch(x)
            self._solvers[axis].solve(moved, moved, transpose)
            self._planes.send_back(moved, out)
        else:
            self._solvers[axis].solve(x, out, transpose)

    def _describe(self, comm: MPI.Intracomm) -> list[str]:
        layout = self._layout
        chosen = " (the most strongly coupled)" if self._settings["axis"] == "auto" else ""
        lines = [
            f"grid: {' x '.join(map(str, layout.sizes))} points, {self._size} rows at each",
            f"lines along: {', '.join(AXES[axis] for axis in self._axes)}{chosen}",
        ]
        for axis, solver in self._solvers.items():
            own = Counter({describe_storage(d): n for d, n in solver.lines_by_storage().items()})
            formats = sum(comm.allgather(own), Counter[str]())
            lines.append(
                f"{AXES[axis]}: {'periodic' if is_ring(layout, axis) else 'open'} lines across "
                f"{len(layout.ranks_along(axis))} ranks; segments: "
                + ", ".join(f"{count} in {name}" for name, count in sorted(formats.items()))
            )
        if self._planes:
            lines.append("the ranks' rows are not whole planes, so each apply moves its vectors")
        return lines
