"""Stiff reaction and implicit diffusion for a solver, by Strang splitting."""

import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from clawpack.pyclaw import BC, geometry

from petsctorch.claw import kernel_choice
from petsctorch.claw.state import State, stored
from petsctorch.grid.grid import Grid
from petsctorch.runtime.device import petsc_has_cuda
from petsctorch.runtime.gradients import warn_of_no_gradient
from petsctorch.runtime.together import failing_together

if TYPE_CHECKING:
    import torch

    from petsctorch.models.reaction_diffusion import ReactionDiffusion

# One step of an L-stable method of order 2, on a linear and symmetric problem.
_DIFFUSION_OPTIONS = {
    "ts_arkimex_type": "l2",
    "ts_adapt_type": "none",
    "snes_type": "ksponly",
    "ksp_type": "cg",
    "ksp_rtol": 1e-10,
}
# Below this share of its largest value, a component is held to no relative tolerance.
_NEGLIGIBLE = 1e-3


class ImplicitSource:
    """Adds reaction(q) + ∇·(D ∇q) to the equations: `solver.implicit_source = ImplicitSource(...)`.

    Half of it comes before each step and half after, so the step stays at the hyperbolic limit.
    Creating one imports torch.

    Args:
        reaction: A pure torch function from (..., num_eqn) to the same shape. It gets each
            parameter as a keyword, and those of `t`, (...), `x`, (..., num_dim), and `aux`,
            (..., num_aux), that it names as arguments and that are no parameters.
        diffusion, boundaries: As for `ReactionDiffusion`. Periodic axes are the solver's.
        parameters: By name, a number or values in this rank's cells, (nx, ny, nz, ...).
        rtol, atol: The tolerances of the reaction, as for `integrate_cells`. The default `atol`
            follows each component's largest value on the grid.
        max_step, switch_times: For the reaction, as for `integrate_cells`.
        options: PETSc options for the diffusion; in the database their prefix is `diffusion_`.

    Attributes:
        parameters: A dict, read in every step, as are the values that the functions close over.
    """

    def __init__(
        self,
        reaction: Callable[..., Any] | None = None,
        *,
        diffusion: Any = None,
        boundaries: Any = None,
        parameters: Mapping[str, Any] | None = None,
        rtol: float = 1e-6,
        atol: Any = None,
        max_step: float | None = None,
        switch_times: Any = None,
        options: Mapping[str, Any] | str | None = None,
    ) -> None:
        from petsctorch.models.cells.integrator import CellIntegrator
        from petsctorch.solvers.database import as_options

        if reaction is None and diffusion is None:
            raise ValueError("an ImplicitSource needs a reaction, diffusion or both")
        given = {"diffusion": diffusion, "switch_times": switch_times}
        warn_of_no_gradient("ImplicitSource", given)
        self._cells = None
        self._has_reacted = False
        if reaction is not None:
            self._cells = CellIntegrator(
                reaction, rtol=rtol, atol=atol, max_step=max_step, switch_times=switch_times
            )
        self.parameters = dict(parameters or {})
        self._diffusion, self._boundaries = diffusion, boundaries
        self._options = as_options(options)
        self._model: ReactionDiffusion | None = None
        self._model_layout: object = None
        self._run_start, self._step_start, self._run_state = 0.0, 0.0, 0

    def _before_step(self, solver: Any, state: State, time: float) -> None:
        """Advance q in place through the first half of the solver's step. Collective."""
        if id(state) != self._run_state or time < self._step_start:
            self._run_start, self._run_state = time, id(state)
        self._step_start = time
        if not isinstance(self._diffusion, numbers.Real | tuple) or self._boundaries is not None:
            self._model = None  # A function or an array may give other values by now.
        self._react(solver, state, time, solver.dt / 2)
        self._diffuse(solver, state, time, solver.dt / 2)

    def _after_step(self, solver: Any, state: State, time: float) -> None:
        """Advance it through the second half of the step that began at `time`. Collective."""
        self._diffuse(solver, state, time + solver.dt / 2, solver.dt / 2)
        self._react(solver, state, time + solver.dt / 2, solver.dt / 2)

    def _react(self, solver: Any, state: State, time: float, duration: float) -> None:
        import torch

        from petsctorch.codegen.tracing.weights import Watcher, by_description
        from petsctorch.models.cells.integrator import CellsFailedError
        from petsctorch.models.stepping.tolerances import extremes

        if self._cells is None:
            return
        partition, own = state.patch.partition, state.q_tensor.movedim(0, -1)
        q = own.to(_device_of(solver) or own.device)
        largest = np.zeros(state.num_eqn)
        if self._cells.follows_state:
            lowest, highest = extremes(
                partition.comm, q.permute(*range(q.ndim - 2, -1, -1), -1).flatten(0, -2)
            )
            largest = np.nan_to_num(np.maximum(-lowest, highest), posinf=0.0)
        # An event is short or long beside the run so far, and not beside half a step.
        span, least = time + duration - self._run_start, _NEGLIGIBLE * largest
        with failing_together(partition.comm):
            inputs = dict(self.parameters)
            if self._cells.function.takes("x") and "x" not in inputs:
                inputs["x"] = np.stack(state.grid.p_centers, axis=-1)
            if self._cells.function.takes("aux") and state.num_aux and "aux" not in inputs:
                inputs["aux"] = torch.as_tensor(stored(state, "aux")).movedim(0, -1)
            watcher = Watcher()
            try:
                with self._cells.function.watched_by(None if self._has_reacted else watcher):
                    course = self._cells.advance(
                        q, time, duration, inputs, span=span, least_sizes=least
                    )
            except CellsFailedError as error:
                first = error.indices[0].tolist()
                cell = tuple(i + at for i, (at, _) in zip(first, partition.ranges, strict=True))
                raise ArithmeticError(
                    f"the reaction failed in cell {cell} of the patch; on its rank, {error}"
                ) from None
            if course and not self._has_reacted:
                weights = course.mechanism.weights.tensors if course.mechanism else watcher.weights
                given = {f"parameter {name!r}": values for name, values in inputs.items()}
                warn_of_no_gradient("ImplicitSource", given | by_description(weights))
                self._has_reacted = True
        own.copy_(q)  # Torch skips this if they are one tensor.

    def _diffuse(self, solver: Any, state: State, time: float, duration: float) -> None:
        import torch

        if self._diffusion is None or duration <= 0:
            return
        model = self._model_for(solver, state)
        q = state.q_tensor.permute(*range(solver.num_dim, -1, -1))
        is_numpy = isinstance(model.state.array, np.ndarray)
        model.state.array, model.time = q.cpu().numpy() if is_numpy else q, time
        model.solve(time + duration, dt=duration)
        q.copy_(torch.as_tensor(model.state.array))

    def _model_for(self, solver: Any, state: State) -> "ReactionDiffusion":
        from petsctorch.models.reaction_diffusion import ReactionDiffusion

        patch = state.patch
        periodic = [kind == BC.periodic for kind in solver.bc_lower]
        device = _device_of(solver)
        if device is not None and not petsc_has_cuda():
            finding = f"implicit diffusion copies q from {device} and back, since PETSc has no CUDA"
            kernel_choice.say_once(state, finding, as_warning=True)
            device = None
        layout = (patch.partition, periodic, patch.lower_global, patch.delta, state.num_eqn, device)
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
            device=device,
        )
        self._model._default_options, self._model_layout = _DIFFUSION_OPTIONS, layout
        return self._model


def _device_of(solver: Any) -> "torch.device | None":
    """Return where the solver's kernels run, unless that is the host."""
    kernels = solver._torch
    return kernels.device if kernels is not None and kernels.is_elsewhere else None
