"""Stiff reaction and implicit diffusion for a solver, by Strang splitting."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from clawpack.pyclaw import BC, geometry

from petsctorch.claw.state import State
from petsctorch.grid.grid import Grid
from petsctorch.runtime.together import failing_together

if TYPE_CHECKING:
    from petsctorch.models.reaction_diffusion import ReactionDiffusion

# One step of an L-stable method of order 2, on a linear and symmetric problem.
_DIFFUSION_OPTIONS = {
    "ts_arkimex_type": "l2",
    "ts_adapt_type": "none",
    "snes_type": "ksponly",
    "ksp_type": "cg",
    "ksp_rtol": 1e-10,
}


class ImplicitSource:
    """Adds reaction(q) + ∇·(D ∇q) to the equations: `solver.implicit_source = ImplicitSource(...)`.

    Half of it comes before each step and half after, so the step stays at the hyperbolic limit.
    Creating one imports torch.

    Args:
        reaction: A pure torch function from (..., num_eqn) to the same shape. It gets each
            parameter as a keyword, and those of `t`, (...), `x`, (..., num_dim), and `aux`,
            (..., num_aux), that it names as arguments.
        diffusion, boundaries: As for `ReactionDiffusion`. Periodic axes are the solver's.
        parameters: By name, a number or values in this rank's cells, (nx, ny, nz, ...).
        rtol, atol: The tolerances of the reaction, as for `integrate_cells`.
        options: PETSc options for the diffusion; in the database their prefix is `diffusion_`.
    """

    def __init__(
        self,
        reaction: Callable[..., Any] | None = None,
        *,
        diffusion: Any = None,
        boundaries: Any = None,
        parameters: Mapping[str, Any] | None = None,
        rtol: float = 1e-6,
        atol: Any = 1e-9,
        options: Mapping[str, Any] | str | None = None,
    ) -> None:
        from petsctorch.models.cells import CellIntegrator
        from petsctorch.solvers.database import as_options

        if reaction is None and diffusion is None:
            raise ValueError("an ImplicitSource needs a reaction, diffusion or both")
        self._cells = None if reaction is None else CellIntegrator(reaction, rtol=rtol, atol=atol)
        self._parameters = dict(parameters or {})
        self._diffusion, self._boundaries = diffusion, boundaries
        self._options = _DIFFUSION_OPTIONS | as_options(options)
        self._model: ReactionDiffusion | None = None
        self._model_layout: object = None

    def _before_step(self, solver: Any, state: State, time: float) -> None:
        """Advance q in place through the first half of the solver's step. Collective."""
        self._react(state, time, solver.dt / 2)
        self._diffuse(solver, state, time, solver.dt / 2)

    def _after_step(self, solver: Any, state: State, time: float) -> None:
        """Advance it through the second half of the step that began at `time`. Collective."""
        self._diffuse(solver, state, time + solver.dt / 2, solver.dt / 2)
        self._react(state, time + solver.dt / 2, solver.dt / 2)

    def _react(self, state: State, time: float, duration: float) -> None:
        from petsctorch.models.cells import CellsFailedError

        if self._cells is None:
            return
        partition = state.patch.partition
        with failing_together(partition.comm):
            inputs = dict(self._parameters)
            if self._cells.function.takes("x"):
                inputs["x"] = np.stack(state.grid.p_centers, axis=-1)
            if self._cells.function.takes("aux") and state.num_aux:
                inputs["aux"] = np.moveaxis(state.aux, 0, -1)
            try:
                self._cells.advance(state.q_tensor.movedim(0, -1), time, duration, inputs)
            except CellsFailedError as error:
                first = error.indices[0].tolist()
                cell = tuple(i + at for i, (at, _) in zip(first, partition.ranges, strict=True))
                raise ArithmeticError(
                    f"the reaction failed in cell {cell} of the patch; on its rank, {error}"
                ) from None

    def _diffuse(self, solver: Any, state: State, time: float, duration: float) -> None:
        if self._diffusion is None or duration <= 0:
            return
        model = self._model_for(solver, state)
        model.state.array, model.time = state.q.T, time
        model.solve(time + duration, dt=duration)
        state.q[...] = model.state.to_host().array.T

    def _model_for(self, solver: Any, state: State) -> "ReactionDiffusion":
        from petsctorch.models.reaction_diffusion import ReactionDiffusion

        patch = state.patch
        periodic = [kind == BC.periodic for kind in solver.bc_lower]
        layout = (patch.partition, periodic, patch.lower_global, patch.delta, state.num_eqn)
        if self._model is not None and layout == self._model_layout:
            return self._model
        if state.index_capa >= 0 or state.grid.mapc2p not in geometry.identity_map.values():
            raise ValueError("implicit diffusion needs a grid with no mapping and no capacity")
        grid = Grid(
            patch.partition.sizes,
            periodic=periodic,
            ownership_ranges=patch.partition.ownership_ranges,
            comm=patch.partition.comm,
        )
        self._model = ReactionDiffusion(
            grid,
            None,
            species=state.num_eqn,
            diffusion=self._diffusion,
            lengths=np.subtract(patch.upper_global, patch.lower_global),
            # PyClaw's points are cell centres on periodic axes too.
            origin=patch.lower_global + np.multiply(periodic, patch.delta) / 2,
            boundaries=self._boundaries,
            options=self._options,
            prefix="diffusion_",
        )
        self._model_layout = layout
        return self._model
