"""The Multigrid preconditioner."""

from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.devices import allocator_of
from petsctorch.bridge.mat import with_sparse_rows
from petsctorch.bridge.messages import new_tag
from petsctorch.bridge.scalars import SCALAR
from petsctorch.kernels.multigrid import LineSmoother
from petsctorch.memory import ledger
from petsctorch.solvers.mat.stencil.product import stencil_of
from petsctorch.solvers.pc.base import Breakdown, Preconditioner
from petsctorch.solvers.pc.grid import AXES, GRID_OPTIONS, WholePlanes, find_layout
from petsctorch.solvers.pc.multigrid.blow_up import BlowUp, require_no_blow_up
from petsctorch.solvers.pc.multigrid.cycle import BoundCycle, visited_twice
from petsctorch.solvers.pc.multigrid.description import describe
from petsctorch.solvers.pc.multigrid.first_level import FirstLevel, Wishes
from petsctorch.solvers.pc.multigrid.hierarchy import Hierarchy
from petsctorch.solvers.pc.options import Option, one_of, positive_integer

_PRECISION = Option(
    "precision",
    "adaptive",
    one_of("full", "single", "adaptive"),
    "storage: full, single, or adaptive (single but for steep jumps)",
)
_SMOOTHER = Option(
    "smoother",
    "auto",
    one_of("auto", "points", "lines", "ilu"),
    "auto (by the matrix), points, lines or ilu",
)
_AXIS = Option("axis", "auto", one_of("auto", *AXES), "of the lines: auto, x, y or z")
_CYCLE = Option(
    "cycle", "auto", one_of("auto", "v", "w"), "auto, v, or w to visit coarse levels more often"
)
_SWEEPS = Option("sweeps", 1, positive_integer, "of the smoother, before and after a coarse level")

# These update the residual with the very vectors that go into the solution. So a cycle's rounding
# can cost them iterations, but not accuracy.
_FLEXIBLE = ("cg", "fcg", "fgmres", "gcr", "fbcgs")
# The attribute of a KSP whose owner does the same, such as Newton's method with single cycles.
BEARS_ROUNDING = "petsctorch_bears_rounding"


def _measures_true_residual(ksp: PETSc.KSP) -> bool:
    is_true = ksp.getNormType() == PETSc.KSP.NormType.UNPRECONDITIONED
    return is_true and ksp.getType() != PETSc.KSP.Type.PREONLY


class Multigrid(Preconditioner):
    """One multigrid cycle on a structured grid, whose levels come from the matrix alone.

    The context of a Python PC: `-pc_type python -pc_python_type petsctorch.Multigrid`. It reads
    AIJ, BAIJ and stencil matrices, and is symmetric if they are.
    """

    _options = (_PRECISION, _SMOOTHER, _AXIS, _CYCLE, _SWEEPS, *GRID_OPTIONS)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._hierarchy: Hierarchy | None = None
        self._planes: WholePlanes | None = None
        self._cycles: dict[tuple[bool, torch.dtype], BoundCycle] = {}
        self._made_for: object = None
        self._line_methods: object = None
        self._is_proven = self._owes_trial = self._is_solving = False
        self._fallback: str | None = None  # the smoother that took over from one that failed
        self._krylov = ""  # the method of the last solve, or else that in the options

    @property
    def nbytes(self) -> int:
        return self._hierarchy.nbytes if self._hierarchy else 0

    @torch.inference_mode(False)  # Or the levels could not be written outside that mode.
    def _factor(self, pc: PETSc.PC, mat: PETSc.Mat, *, same_pattern: bool) -> None:
        if SCALAR.is_complex:
            raise TypeError(f"Multigrid needs real scalars, not {SCALAR}; try Line or BlockILU")
        entries = mat if stencil_of(mat) else with_sparse_rows(mat, self._name)
        if not same_pattern:
            self.destroy(pc)
            self._layout, self._size = find_layout(pc, mat, self._settings, self._name)
            self._planes = WholePlanes.if_needed(mat, self._layout.points * self._size)
            if not mat.size[0]:  # The subdomain of a rank with no rows.
                return
            comm = pc.comm.tompi4py()
            first = FirstLevel(self._layout, self._size, comm, new_tag(pc), self._device)
            self._hierarchy = Hierarchy(first)
        if (hierarchy := self._hierarchy) is None:
            return
        options = PETSc.Options(pc.getOptionsPrefix())
        self._krylov = self._krylov or options.getString("ksp_type", "")
        axis = self._line_axis(pc)
        is_open = self._settings["smoother"] == "auto"
        wishes = Wishes(self._settings["smoother"], axis, self._settings["precision"])
        if is_open and axis is not None:
            wishes, is_open = wishes._replace(smoother="lines"), False
        source = self._planes.matrix(entries) if self._planes else entries
        is_singular = any(each.getNullSpace().handle for each in pc.getOperators())
        while True:
            wishes = wishes._replace(smoother=self._fallback or wishes.smoother)
            try:
                self._update(hierarchy, source, mat, wishes, is_singular)
                return
            except Breakdown as breakdown:
                if is_open and not self._fallback and hierarchy.first.by_points:
                    self._fallback = "lines"
                elif is_open and self._fallback != "ilu" and isinstance(breakdown, BlowUp):
                    self._fallback = "ilu"
                else:
                    raise

    def _update(
        self,
        hierarchy: Hierarchy,
        source: PETSc.Mat,
        mat: PETSc.Mat,
        wishes: Wishes,
        is_singular: bool,
    ) -> None:
        """`source` has the entries of `mat`, on whole planes. A Breakdown is on all ranks."""
        hierarchy.update(source, wishes, is_singular)
        self._twice = visited_twice(hierarchy, self._settings["cycle"])
        first = hierarchy.first
        made_for = *hierarchy.levels, self._twice, first.scales, first.is_transposed
        if self._made_for != made_for:
            self._cycles, self._made_for, self._is_proven = {}, made_for, False
        by_lines = (level.factors for level in hierarchy.levels)
        methods = [each.methods for each in by_lines if isinstance(each, LineSmoother)]
        if self._line_methods != methods:  # Perhaps on this rank alone.
            self._cycles, self._line_methods = {}, methods
        may_blow_up = first.has_negative_rows or not first.is_symmetric or self._size > 1
        needs_trial = may_blow_up or wishes.smoother == "ilu"
        self._owes_trial = needs_trial and self._is_proven
        if needs_trial and not self._is_proven:
            # The trial takes the vectors that a solve is likely to need.
            is_flexible = self._krylov in _FLEXIBLE
            require_no_blow_up(mat, lambda x: self._cycle(x, x, False, is_flexible), self._device)

    def preSolve(self, pc: PETSc.PC, ksp: PETSc.KSP, *others: Any) -> None:
        super().preSolve(pc, ksp, *others)
        self._is_solving = True
        self._krylov = _FLEXIBLE[0] if ksp.getAttr(BEARS_ROUNDING) else ksp.getType()
        if self._owes_trial and not _measures_true_residual(ksp):
            self._is_proven = self._owes_trial = False
            self.setUp(pc)

    def postSolve(self, pc: PETSc.PC, *others: Any) -> None:
        # A method that measures the true residual cannot be fooled, so its levels need no trial.
        for ksp in others[:1]:
            self._is_solving = False
            self._is_proven = _measures_true_residual(ksp) and ksp.is_converged
        super().postSolve(pc, *others)

    def destroy(self, pc: PETSc.PC) -> None:
        # PETSc never frees what is merely dropped while it frees the PC in a garbage_cleanup.
        if self._planes:
            self._planes.destroy()
        self._hierarchy, self._planes, self._cycles = None, None, {}
        self._made_for = self._fallback = None
        self.reset(pc)

    def _line_axis(self, pc: PETSc.PC) -> int | None:
        if (choice := self._settings["axis"]) == "auto":
            return None
        if AXES.index(choice) >= len(sizes := self._layout.sizes):
            flag = _AXIS.flag(pc.getOptionsPrefix() or "")
            raise ValueError(f"{flag} names {choice}, but the grid is {sizes}")
        return AXES.index(choice)

    def _solve(self, x: torch.Tensor, out: torch.Tensor, *, transpose: bool) -> None:
        self._cycle(x, out, transpose, self._is_solving and self._krylov in _FLEXIBLE)

    def _cycle(self, x: torch.Tensor, out: torch.Tensor, transpose: bool, may_round: bool) -> None:
        if (hierarchy := self._hierarchy) is None:
            return
        given, result = (self._planes.fetch(x),) * 2 if self._planes else (x, out)
        dtype = torch.float32 if may_round and hierarchy.narrow() else torch.float64
        if (kind := (transpose, dtype)) not in self._cycles:
            sweeps = self._settings["sweeps"]
            self._cycles[kind] = BoundCycle(hierarchy, dtype, sweeps, self._twice, transpose)
            ledger.register(self, "factors", self.nbytes, allocator=allocator_of(self._device))
        self._cycles[kind](given, result)
        if self._planes:
            self._planes.send_back(result, out)

    def _describe(self, comm: MPI.Intracomm) -> list[str]:
        if self._hierarchy is None:
            return []
        sweeps, moves = self._settings["sweeps"], self._planes is not None
        return describe(self._hierarchy, len(self._layout.sizes), self._twice, sweeps, moves)
