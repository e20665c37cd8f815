"""Solve with a stencil or its transpose, until the true residual is small. All collective."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.streams import one_stream
from petsctorch.bridge.tensor import export
from petsctorch.bridge.vec import as_vec
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.grid.grid import Grid
from petsctorch.kernels.coefficients import DIAGONAL_KIND, promoted
from petsctorch.runtime.together import failing_together
from petsctorch.solvers import choice
from petsctorch.solvers.advice import what_to_try
from petsctorch.solvers.database import needs_entries, with_defaults
from petsctorch.solvers.leased_dm import dm_if_needed
from petsctorch.solvers.mat.stencil.matrix import StencilMatrix
from petsctorch.solvers.mat.stencil.null_space import NullSpace
from petsctorch.solvers.pc.automatic import Automatic
from petsctorch.solvers.pc.block_ilu import BlockILU
from petsctorch.solvers.pc.costs import suits_multigrid
from petsctorch.solvers.pc.multigrid.preconditioner import Multigrid
from petsctorch.solvers.refusals import abandoned_on_error, refusals_as_one_line
from petsctorch.solvers.row_scaling import RowScaling, invert
from petsctorch.solvers.survey import is_hermitian, surveyed
from petsctorch.solvers.true_residual import Equations, Verdict, checked_solve

_NEEDS_A_TRANSPOSE = "the backward pass needs a solver with a transpose, in each of its parts; "
# A chosen solver that needs more than this was a wrong choice, and the plain one has its turn.
_MOST_ITERATIONS = 500
_PLAIN = choice.options_for("gmres", BlockILU)
# Subtracting its mean leaves this much of a right-hand side in the way.
_ROUNDING = 1000 * float(np.finfo(PETSc.RealType).eps)

# A verdict, with the Krylov method and the preconditioner that ran.
_Attempt = tuple[Verdict, tuple[str, str]]


class NotConvergedError(ArithmeticError):
    """A solve ended without reaching its tolerance, so neither it nor a gradient can be trusted."""


@dataclass(frozen=True)
class System:
    """All of a solve but its values. It holds no PETSc object, since a graph dies rank by rank."""

    grid: Grid
    offsets: tuple[Any, ...]
    dof: int
    prefix: str
    options: dict[str, Any]
    null_space: NullSpace
    transposed_null_space: NullSpace

    @contextlib.contextmanager
    def solver(self, values: Sequence[Any], device: torch.device) -> Iterator["Solver"]:
        """Yield the solver for these coefficients, and then free all that it made."""
        with contextlib.ExitStack() as stack:
            stack.callback(free_dropped_objects, self.grid.comm)
            stack.enter_context(one_stream(device))
            stack.enter_context(with_defaults(self.prefix, self.options))
            yield Solver(self, values, device, stack)


class Solver:
    """Takes and returns tensors of this rank's points. Its solutions have no null component."""

    def __init__(
        self,
        system: System,
        values: Sequence[Any],
        device: torch.device,
        stack: contextlib.ExitStack,
    ) -> None:
        self._system, self._device, self._stack = system, device, stack
        self._given = dict(zip(system.offsets, values, strict=True))
        self._matrix = StencilMatrix(
            system.grid,
            self._given,
            dof=system.dof,
            device=device,
            null_space=system.null_space,
            transposed_null_space=system.transposed_null_space,
        )
        _owned(stack, self._matrix)
        self._right = _owned(stack, self._matrix.getNullSpace())
        self._left = _owned(stack, self._matrix.getTransposeNullSpace())

    def null_part(self, values: torch.Tensor) -> torch.Tensor:
        """Return the projection on the null space."""
        return values - self._without(self._right, values)

    def gradients(self, left: torch.Tensor, right: torch.Tensor) -> dict[Any, torch.Tensor]:
        return self._matrix.coefficient_gradients(self._vec(left), self._vec(right))

    def solve(self, rhs: torch.Tensor, *, transpose: bool = False) -> torch.Tensor:
        """With the transpose, the part of `rhs` in the null space is left out."""
        rhs = self._without(self._right, rhs) if transpose else self._consistent(rhs)
        solution = torch.zeros(rhs.shape, dtype=rhs.dtype, device=rhs.device)
        x, b, prefix = self._vec(solution), self._vec(rhs), self._system.prefix
        scaling, columns = self._scaling(of_columns=transpose)
        is_symmetric = is_hermitian(self._matrix, scaling.factors)
        normals = self._vectors_of(self._right if transpose else self._left)
        failures: list[_Attempt] = []
        for defaults in self._defaults_in_turn(is_symmetric, failures):
            with with_defaults(prefix, defaults):
                attempts = scaling.attempts(prefix, is_symmetric=is_symmetric)
                # CG was chosen for a symmetry that scaling would spoil.
                for is_scaled in attempts[:1] if defaults["ksp_type"] == "cg" else attempts:
                    equations = Equations(
                        self._matrix, scaling.factors, is_scaled, columns, normals
                    )
                    is_last = defaults == _PLAIN
                    verdict, names = self._attempt(equations, b, x, is_symmetric, is_last)
                    if verdict.converged:
                        export(x, "r")  # Uploads it, if a solver left it on the host.
                        return self._without(self._left if transpose else self._right, solution)
                    failures.append((verdict, names))
        with failing_together(self._system.grid.comm):
            raise NotConvergedError(self._account_of(failures, transpose))

    def _defaults_in_turn(
        self, is_symmetric: bool, failures: list[_Attempt]
    ) -> Iterator[dict[str, Any]]:
        """Yield the chosen solver's options, Multigrid's if that was not it, and the plain ones."""
        chosen = choice.defaults(self._system.prefix, "gmres", BlockILU, is_symmetric=is_symmetric)
        if chosen != _PLAIN:
            limit, stencil = {"ksp_max_it": _MOST_ITERATIONS}, self._matrix._stencil
            yield chosen | limit
            multigrid = choice.options_for(chosen["ksp_type"], Multigrid)
            is_new = all(name != multigrid["pc_python_type"] for _, (_, name) in failures)
            if is_new and suits_multigrid(stencil, surveyed(stencil, self._system.grid.comm)):
                yield multigrid | limit
        yield _PLAIN

    def _vec(self, tensor: torch.Tensor) -> PETSc.Vec:
        plain, system = tensor.detach().resolve_conj().contiguous(), self._system
        return _owned(self._stack, as_vec(plain, block_size=system.dof, comm=system.grid.comm))

    def _vectors_of(self, space: PETSc.NullSpace) -> list[PETSc.Vec]:
        vectors = space.getVecs() if space else []
        if space and space.hasConstant():
            vectors.append(self._matrix.createVecRight())
            vectors[-1].set(1)
        return [_owned(self._stack, vector) for vector in vectors]

    def _without(self, space: PETSc.NullSpace, values: torch.Tensor) -> torch.Tensor:
        if space:
            values = values.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            space.remove(vec := self._vec(values))
            export(vec, "r")
        return values

    def _consistent(self, rhs: torch.Tensor) -> torch.Tensor:
        kept = self._without(self._left, rhs)
        if self._left:
            norms = (self._vec(each).norm(PETSc.NormType.INFINITY) for each in (rhs - kept, rhs))
            lost, whole = norms
            rtol = PETSc.Options(self._system.prefix).getReal("ksp_rtol")
            with failing_together(self._system.grid.comm):
                if lost > max(rtol, _ROUNDING) * whole:
                    raise ValueError(
                        f"the system has no solution: {lost / whole:.2g} of rhs lies in the null "
                        "space of the transposed matrix. Take that part out of it; if that space "
                        "is constant, subtract the mean over all ranks"
                    )
        return kept

    def _scaling(self, *, of_columns: bool) -> tuple[RowScaling, PETSc.Vec | None]:
        """Return the scaling by sums of magnitudes, and if asked, that of the scaled columns."""
        matrix, own = self._matrix, self._matrix.coefficients
        # The matrix holds its magnitudes for a moment, which spares a copy of it.
        for values in own.values():
            values.copy_(values.abs()) if values.is_complex() else values.abs_()
        columns, rows = matrix.createVecs()
        _owned(self._stack, columns).set(1)
        matrix.mult(columns, rows)
        scaling = _owned(self._stack, RowScaling(matrix, rows))
        if of_columns:
            matrix.multTranspose(scaling.factors, columns)
            invert(columns)
        for offset, values in self._given.items():
            own[offset if isinstance(offset, tuple) else (offset,)].copy_(values.detach())
        return scaling, columns if of_columns else None

    def _attempt(
        self, equations: Equations, b: PETSc.Vec, x: PETSc.Vec, is_symmetric: bool, is_last: bool
    ) -> _Attempt:
        grid, prefix = self._system.grid, self._system.prefix
        with contextlib.ExitStack() as stack:
            matrix = self._matrix
            if equations.is_scaled:
                matrix = _owned(stack, self._scaled(equations.row_factors))
            dmda = stack.enter_context(dm_if_needed(grid, self._system.dof, prefix, self._device))
            if equations.column_factors:
                stack.enter_context(with_defaults(prefix, _smoothers_with_a_transpose(prefix)))
            ksp = _owned(stack, PETSc.KSP().create(grid.comm))
            ksp.setOptionsPrefix(prefix or None)
            ksp.setOperators(_owned(stack, matrix.to_aij()) if needs_entries(prefix) else matrix)
            pc = ksp.getPC()
            if dmda is not None:
                pc.setDM(dmda)
            ksp.setFromOptions()
            if not is_last:
                ksp.setErrorIfNotConverged(False)
            context = pc.getPythonContext() if pc.getType() == "python" else None
            if isinstance(context, Automatic):
                context.is_symmetric = is_symmetric
            if equations.column_factors:
                stack.enter_context(refusals_as_one_line(grid.comm, _NEEDS_A_TRANSPOSE))
            with abandoned_on_error(ksp):
                verdict = checked_solve(ksp, equations, b, x)
            return verdict, (ksp.getType(), choice.name_of(pc))

    def _scaled(self, factors: PETSc.Vec) -> StencilMatrix:
        grid, dof = self._system.grid, self._system.dof
        by_row = export(factors, "r").view(*grid.shape, dof)
        coefficients = {}
        for offset, given in self._matrix.coefficients.items():
            values, rows = promoted(given, grid.dim, DIAGONAL_KIND, dof), by_row.to(given.device)
            coefficients[offset] = values * (rows if values.ndim == rows.ndim else rows[..., None])
        return StencilMatrix(grid, coefficients, dof=dof, null_space=self._system.null_space)

    def _account_of(self, failures: list[_Attempt], transpose: bool) -> str:
        (_, reason, iterations, plain, scaled, _), names = failures[0]
        first = " with ".join(names)
        tried = list(dict.fromkeys(names for _, names in failures))
        if not self._right:
            singular = "If it is singular, as with closed or periodic edges, give its null_space."
        elif not self._left:
            singular = "The system may have no solution: give transposed_null_space to find out."
        else:
            singular = "Its null space may be larger than the one given."
        return (
            f"the {'adjoint' if transpose else 'forward'} solve ended with {reason} after "
            f"{iterations} iterations of {first}, at a relative residual of {plain:.3g}, or "
            f"{scaled:.3g} with rows of one size"
            + "".join(f"; {' with '.join(each)} failed too" for each in tried[1:])
            + f". {what_to_try(reason, tried, has_grid=True)} {singular}"
        )


def _owned(stack: contextlib.ExitStack, thing: Any) -> Any:
    stack.callback(thing.destroy)
    return thing


@contextlib.contextmanager
def transposable(comm: MPI.Intracomm, prefix: str) -> Iterator[None]:
    """Give solvers defaults that have a transpose, and say so if a part has none. Collective."""
    with (
        with_defaults(prefix, _smoothers_with_a_transpose(prefix)),
        refusals_as_one_line(comm, _NEEDS_A_TRANSPOSE),
    ):
        yield


def _smoothers_with_a_transpose(prefix: str) -> dict[str, str]:
    """Return ILU on each rank in place of SOR, the default of every multigrid among the options."""
    return {
        f"{name.removesuffix('pc_type')}mg_levels_{way}pc_type": "bjacobi"
        for name, value in PETSc.Options(prefix).getAll().items()
        if name.endswith("pc_type") and value in ("mg", "hmg")
        for way in ("", "up_")  # The second is for -pc_mg_distinct_smoothup.
    }
