"""A KSP solve that torch can differentiate."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from petsc4py import PETSc
from torch.autograd.function import once_differentiable

from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.streams import one_stream
from petsctorch.bridge.tensor import export
from petsctorch.bridge.vec import as_vec
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.grid.grid import Grid
from petsctorch.kernels.coefficients import DIAGONAL_KIND, promoted
from petsctorch.runtime.together import failing_together, require_same
from petsctorch.solvers.database import as_options, needs_entries, with_defaults
from petsctorch.solvers.leased_dm import dm_if_needed
from petsctorch.solvers.mat.stencil.matrix import StencilMatrix
from petsctorch.solvers.refusals import abandoned_on_error, refusals_as_one_line
from petsctorch.solvers.row_scaling import RowScaling, invert
from petsctorch.solvers.true_residual import Equations, Verdict, checked_solve

_DEFAULTS = {
    "ksp_type": "gmres",
    "pc_type": "python",
    "pc_python_type": "petsctorch.BlockILU",
}
_NEEDS_A_TRANSPOSE = "the backward pass needs a solver with a transpose, in each of its parts; "


class NotConvergedError(ArithmeticError):
    """A solve ended without reaching its tolerance, so neither it nor a gradient can be trusted."""


@dataclass(frozen=True)
class _System:
    """All of a solve but its tensors. It holds no PETSc object, since a graph dies rank by rank."""

    grid: Grid
    offsets: tuple[Any, ...]
    dof: int
    prefix: str
    options: dict[str, Any]

    def solve(
        self, values: Sequence[Any], rhs: torch.Tensor, forward: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, dict[Any, torch.Tensor]]:
        """Solve with A; or, given the `forward` solution, with Aᵀ, and differentiate by A too."""
        grid, prefix = self.grid, self.prefix
        solution = torch.zeros(rhs.shape, dtype=rhs.dtype, device=rhs.device)
        with contextlib.ExitStack() as stack:
            stack.callback(free_dropped_objects, grid.comm)
            stack.enter_context(one_stream(rhs.device))

            def vec(tensor: torch.Tensor) -> PETSc.Vec:
                plain = tensor.detach().resolve_conj().contiguous()
                return _owned(stack, as_vec(plain, block_size=self.dof, comm=grid.comm))

            coefficients = dict(zip(self.offsets, values, strict=True))
            matrix = StencilMatrix(grid, coefficients, dof=self.dof, device=rhs.device)
            _owned(stack, matrix)
            stack.enter_context(with_defaults(prefix, _DEFAULTS | self.options))
            scaling, columns = _scaling_of(stack, matrix, of_columns=forward is not None)
            x, b = vec(solution), vec(rhs)
            verdicts = []
            for is_scaled in scaling.attempts(prefix):
                equations = Equations(matrix, scaling.factors, is_scaled, columns)
                verdicts.append(self._attempt(equations, b, x, rhs.device))
                if verdicts[-1].converged:
                    break
            export(x, "r")  # Uploads it, if a solver without GPU code left it on the host.
            with failing_together(grid.comm):
                if not verdicts[-1].converged:
                    _, reason, iterations, plain, scaled, _ = verdicts[0]
                    raise NotConvergedError(
                        f"the {'forward' if forward is None else 'adjoint'} solve ended with "
                        f"{reason} after {iterations} iterations, at a relative residual of "
                        f"{plain:.3g}, or {scaled:.3g} with rows of one size"
                    )
            return solution, {} if forward is None else matrix.coefficient_gradients(
                x, vec(forward)
            )

    def _attempt(
        self, equations: Equations, b: PETSc.Vec, x: PETSc.Vec, device: torch.device
    ) -> Verdict:
        grid, prefix = self.grid, self.prefix
        with contextlib.ExitStack() as stack:
            matrix: Any = equations.matrix
            if equations.is_scaled:
                matrix = _owned(stack, self._scaled(matrix, equations.row_factors))
            dmda = stack.enter_context(dm_if_needed(grid, self.dof, prefix, device))
            if equations.column_factors:
                stack.enter_context(with_defaults(prefix, _smoothers_with_a_transpose(prefix)))
            ksp = _owned(stack, PETSc.KSP().create(grid.comm))
            ksp.setOptionsPrefix(prefix or None)
            ksp.setOperators(_owned(stack, matrix.to_aij()) if needs_entries(prefix) else matrix)
            if dmda is not None:
                ksp.getPC().setDM(dmda)
            ksp.setFromOptions()
            if equations.column_factors:
                stack.enter_context(refusals_as_one_line(grid.comm, _NEEDS_A_TRANSPOSE))
            with abandoned_on_error(ksp):
                return checked_solve(ksp, equations, b, x)

    def _scaled(self, matrix: StencilMatrix, factors: PETSc.Vec) -> StencilMatrix:
        axes, dof = self.grid.dim, self.dof
        by_row = export(factors, "r").view(*self.grid.shape, dof)
        coefficients = {}
        for offset, given in matrix.coefficients.items():
            values, rows = promoted(given, axes, DIAGONAL_KIND, dof), by_row.to(given.device)
            coefficients[offset] = values * (rows if values.ndim == rows.ndim else rows[..., None])
        return StencilMatrix(self.grid, coefficients, dof=dof)


def _owned(stack: contextlib.ExitStack, thing: Any) -> Any:
    stack.callback(thing.destroy)
    return thing


def _scaling_of(
    stack: contextlib.ExitStack, matrix: StencilMatrix, *, of_columns: bool
) -> tuple[RowScaling, PETSc.Vec | None]:
    """Return the scaling by sums of magnitudes, and if asked, the same for the scaled columns."""
    magnitudes: Any = matrix.duplicate(copy=True)
    for values in magnitudes.coefficients.values():
        values.copy_(values.abs())
    columns, rows = matrix.createVecs()
    _owned(stack, columns).set(1)
    magnitudes.mult(columns, rows)
    scaling = _owned(stack, RowScaling(matrix, rows))
    if of_columns:
        magnitudes.multTranspose(scaling.factors, columns)
        invert(columns)
    magnitudes.destroy()
    return scaling, columns if of_columns else None


def _smoothers_with_a_transpose(prefix: str) -> dict[str, str]:
    """Return ILU on each rank in place of SOR, the default of every multigrid among the options."""
    return {
        f"{name.removesuffix('pc_type')}mg_levels_{way}pc_type": "bjacobi"
        for name, value in PETSc.Options(prefix).getAll().items()
        if name.endswith("pc_type") and value in ("mg", "hmg")
        for way in ("", "up_")  # The second is for -pc_mg_distinct_smoothup.
    }


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, system: _System, rhs: torch.Tensor, *values: torch.Tensor) -> Any:
        solution, _ = system.solve(values, rhs)
        ctx.system = system
        ctx.save_for_backward(solution, *values)
        return solution

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        solution, *values = ctx.saved_tensors
        adjoint, by_offset = ctx.system.solve(values, gradient.conj(), solution)
        by_value = [
            -by_offset[offset if isinstance(offset, tuple) else (offset,)].conj().view(value.shape)
            for offset, value in zip(ctx.system.offsets, values, strict=True)
        ]
        pairs = ((g.to(value.device), value) for g, value in zip(by_value, values, strict=True))
        return None, adjoint.conj(), *(g if value.is_complex() else g.real for g, value in pairs)


def solve_stencil(
    grid: Grid,
    coefficients: Mapping[Any, Any],
    rhs: torch.Tensor,
    *,
    rtol: float = 1e-10,
    options: Mapping[str, Any] | str | None = None,
    prefix: str = "",
) -> torch.Tensor:
    """Return x with A x = `rhs`, differentiable by `rhs` and by the coefficients. Collective.

    The backward pass is collective too: one transposed solve, with nothing kept from the forward
    iterations. It differentiates the sum of all ranks' losses by this rank's tensors, so add up
    over ranks the gradient of a parameter that they share.

    Args:
        coefficients: A, as for `StencilMatrix`.
        rhs: This rank's points, `grid.shape` or `grid.shape + (dof,)`; x has the same shape.
            The solve runs on its device.
        rtol: Of the true residual, however the rows are scaled.
        options: PETSc options for both solves. The options database overrides them.
        prefix: The prefix of their options in the database.

    Raises:
        NotConvergedError: On all ranks, from either pass.
        ValueError: On all ranks, from the backward pass, if the solver has no transpose.
    """
    if not isinstance(grid, Grid):
        raise TypeError(f"grid must be a petsctorch.Grid, not {grid!r}")
    with failing_together(grid.comm):
        if not isinstance(rhs, torch.Tensor) or rhs.dtype != SCALAR:
            raise TypeError(
                f"rhs must be a {SCALAR} tensor, not {getattr(rhs, 'dtype', type(rhs))}"
            )
        if rhs.shape[: grid.dim] != grid.shape or rhs.ndim > grid.dim + 1:
            raise ValueError(
                f"rhs has shape {tuple(rhs.shape)}, but this rank's points have shape {grid.shape}"
            )
        if not isinstance(coefficients, Mapping):
            raise TypeError(f"coefficients must map offsets to values, not be {coefficients!r}")
        values = [
            value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=SCALAR)
            for value in coefficients.values()
        ]
        if not 0 <= rtol < 1:
            raise ValueError(f"rtol must be at least 0 and below 1, not {rtol}")
        chosen = {"ksp_rtol": rtol} | as_options(options)
    require_same(grid.comm, "solve_stencil", options=chosen, prefix=prefix)
    dof = rhs.shape[-1] if rhs.ndim > grid.dim else 1
    return _Solve.apply(_System(grid, tuple(coefficients), dof, prefix, chosen), rhs, *values)
