"""A KSP solve that torch can differentiate."""

from collections.abc import Mapping
from typing import Any

import torch

from petsctorch.bridge.mpi_thread import calls_mpi
from petsctorch.bridge.scalars import SCALAR
from petsctorch.codegen.tracing.calls import tensors_in
from petsctorch.grid.grid import Grid
from petsctorch.runtime.gradients import warn_of_no_gradient
from petsctorch.runtime.together import failing_together, require_same
from petsctorch.solvers.database import as_options
from petsctorch.solvers.mat.stencil.null_space import NullSpace
from petsctorch.solvers.stencil_system import System


class _Final(torch.autograd.Function):
    """Under `create_graph`, makes a gradient's own backward pass an error.

    torch's `once_differentiable` would take it for a constant, unless the loss's gradient varies.
    """

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        raise RuntimeError("solve_stencil has no second derivative")


@calls_mpi
class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, system: System, rhs: torch.Tensor, *values: torch.Tensor) -> Any:
        with system.solver(values, rhs.device) as solver:
            solution = solver.solve(rhs)
        ctx.system = system
        ctx.save_for_backward(solution, *values)
        return solution

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        with torch.no_grad():
            found = _Solve.gradients(ctx, gradient)
        if torch.is_grad_enabled():
            found = [_Final.apply(each, gradient, ctx.saved_tensors[0]) for each in found]
        return None, *found

    @staticmethod
    def gradients(ctx: Any, gradient: torch.Tensor) -> list[torch.Tensor]:
        solution, *values = ctx.saved_tensors
        with ctx.system.solver(values, gradient.device) as solver:
            adjoint = solver.solve(gradient.conj(), transpose=True)
            by_offset = solver.gradients(-adjoint, solution)
            # Null vectors may turn with the coefficients, and the solution stays normal to them.
            if not isinstance(ctx.system.null_space, str | bool | None):
                left = solver.solve(solution.conj(), transpose=True)
                for offset, turn in solver.gradients(left, solver.null_part(gradient)).items():
                    by_offset[offset] += turn
        by_value = [
            by_offset[offset if isinstance(offset, tuple) else (offset,)].conj().view(value.shape)
            for offset, value in zip(ctx.system.offsets, values, strict=True)
        ]
        pairs = ((g.to(value.device), value) for g, value in zip(by_value, values, strict=True))
        return [adjoint.conj(), *(g if value.is_complex() else g.real for g, value in pairs)]


def solve_stencil(
    grid: Grid,
    coefficients: Mapping[Any, Any],
    rhs: torch.Tensor,
    *,
    rtol: float = 1e-10,
    options: Mapping[str, Any] | str | None = None,
    prefix: str = "",
    null_space: NullSpace = None,
    transposed_null_space: NullSpace = None,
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
        null_space, transposed_null_space: As for `StencilMatrix`. x is normal to the first, and
            gradients hold for changes that keep the matrix singular and the system solvable.

    Raises:
        NotConvergedError: On all ranks, from either pass.
        ValueError: On all ranks, if a singular system has no solution; or from the backward pass,
            if the solver has no transpose.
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
        listed = {
            f"the list at {at}": v for at, v in coefficients.items() if isinstance(v, list | tuple)
        }
        spaces = {"null_space": null_space, "transposed_null_space": transposed_null_space}
        # Null vectors that were computed follow from the coefficients.
        leaves = {n: [t for t in tensors_in(space) if t.is_leaf] for n, space in spaces.items()}
        warn_of_no_gradient("solve_stencil", listed | leaves)
        values = [
            value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=SCALAR)
            for value in coefficients.values()
        ]
        if not 0 <= rtol < 1:
            raise ValueError(f"rtol must be at least 0 and below 1, not {rtol}")
        chosen = {"ksp_rtol": rtol} | as_options(options)
    require_same(grid.comm, "solve_stencil", options=chosen, prefix=prefix)
    dof = rhs.shape[-1] if rhs.ndim > grid.dim else 1
    system = System(
        grid, tuple(coefficients), dof, prefix, chosen, null_space, transposed_null_space
    )
    return _Solve.apply(system, rhs, *values)
