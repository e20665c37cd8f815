"""Reaction and diffusion on a Grid, stepped by PETSc's TS."""

import numbers
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Literal

import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import HOST, device_in_options
from petsctorch.bridge.scalars import require_real_doubles
from petsctorch.bridge.tensor_field import TensorField
from petsctorch.grid.field import Field
from petsctorch.grid.grid import Grid
from petsctorch.grid.labels import Axis, Labels
from petsctorch.models.arguments import finite_number, positive_number, species_tolerances
from petsctorch.models.diffusion import Diffusion, evaluated
from petsctorch.models.equations import Equations
from petsctorch.models.mechanism import Tracer
from petsctorch.models.mesh import Mesh
from petsctorch.models.output.recording import Recording
from petsctorch.models.output.results import Results
from petsctorch.models.pointwise import Pointwise, per_cell, uniform_among
from petsctorch.models.reaction import Reaction
from petsctorch.models.stepping.march import March, Request
from petsctorch.models.stepping.monitors import monitors
from petsctorch.models.stepping.schedule import checked_max_step, checked_switch_times
from petsctorch.models.stepping.time_stepper import time_stepper
from petsctorch.runtime.together import (
    failing_together,
    require_same,
)
from petsctorch.solvers.database import as_options, with_defaults

StrPath = str | os.PathLike[str]

# Arguments that are read once, and that look as if they could be set later.
_FIXED = {
    "reaction",
    "diffusion",
    "boundaries",
    "initial",
    "lengths",
    "origin",
    "scheme",
    "options",
}


@dataclass(frozen=True)
class SolveStatistics:
    """The work of one `solve`."""

    steps: int
    rejected_steps: int
    nonlinear_iterations: int
    linear_iterations: int
    seconds: float


class ReactionDiffusion(Results):
    """∂u/∂t = ∇·(D ∇u) + reaction(u) on a box, second order in space. Collective.

    Args:
        grid: Its periodic axes have points at i h, and the others at cell centres (i + ½) h.
        reaction: A pure torch function from (..., species) to the same shape, or None. It gets
            each parameter as a keyword, and the time `t`, (...), and position `x`, (..., dim), if
            it has arguments of those names. A parameter called `x` takes the position's place.
        species: Their names, or their number.
        diffusion: A number, one for each species, a function of `x`, or values in this rank's
            cells; or one of those for each axis, under the keys "x", "y" and "z".
        initial: The state at `time`, in any of the forms of one axis's diffusion.
        lengths, origin: The box, as one number or one for each axis.
        boundaries: A Dirichlet, Neumann or Robin condition, or one for each species; or those by
            face, under "x-", "x+", "y-" and so on. By default nothing crosses a face.
        parameters: By name, a number or a tensor whose shape starts with `grid.shape`.
        scheme: "implicit", or "imex" for an explicit reaction.
        options: PETSc options for this model. The options database overrides them.
        prefix: The prefix of its options in the database.
        compile: Compile the reaction and its Jacobian, where that is possible.
        device: "cuda" keeps the state and the whole solve on each rank's GPU, as -vec_type cuda
            and -dm_vec_type cuda do. The reaction and boundary values then get CUDA tensors.

    Attributes:
        state: The Field of the last accepted step. On a GPU it is a TensorField.
        time: The time of `state`.
        step_size: The length that the next step will try, or None before the first.
        parameters: A dict. It and the three above may be changed between solves and in `on_step`.
    """

    def __init__(
        self,
        grid: Grid,
        reaction: Callable[..., torch.Tensor] | None,
        *,
        species: Sequence[str] | int,
        diffusion: Any,
        initial: Any = 0.0,
        time: float = 0.0,
        lengths: Any = 1.0,
        origin: Any = 0.0,
        boundaries: Any = None,
        parameters: Mapping[str, Any] | None = None,
        scheme: Literal["implicit", "imex"] = "implicit",
        options: Mapping[str, Any] | str | None = None,
        prefix: str = "",
        compile: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be a petsctorch.Grid, not {grid!r}")
        require_real_doubles("ReactionDiffusion")
        with failing_together(grid.comm):
            self._mesh = Mesh(grid, lengths, origin)
            self.species = _species_names(species)
            self._tracer = (
                None if reaction is None else Tracer(Pointwise(reaction), compile=compile)
            )
            self.parameters = dict(parameters or {})
            per_cell(self.parameters, grid.shape)
            self._options = as_options(options)
            with with_defaults(prefix, self._options):
                device = device_in_options(prefix, device, f"device={device!r}")
            self.time = finite_number("time", time)
            if scheme not in ("implicit", "imex"):
                raise ValueError(f'scheme must be "implicit" or "imex", not {scheme!r}')
            start = evaluated(initial, "initial", len(self.species), self._mesh.points())
        require_same(
            grid.comm,
            "ReactionDiffusion",
            grid=repr(grid),
            species=self.species,
            lengths=self._mesh.lengths,
            origin=self._mesh.origin,
            time=self.time,
            scheme=scheme,
            options=self._options,
            prefix=prefix,
            has_reaction=reaction is not None,
            device=device.type,
        )
        self.grid = grid
        count = len(self.species)
        self.state = (
            grid.field(count) if device == HOST else TensorField(grid, count, device=device)
        )
        axes = tuple(map(Axis, grid.sizes, self._mesh.first_point, self._mesh.spacing))
        self._labels = self.state._labels = Labels(self.species, axes)
        self.state.array = start.cpu().numpy()
        self.step_size: float | None = None
        self._default_options: Mapping[str, Any] = {}
        self._diffusion = Diffusion(self._mesh, count, diffusion, boundaries, device)
        self._imex, self._prefix, self._is_built = scheme == "imex", prefix, True

    def coordinates(self) -> torch.Tensor:
        """Return this rank's points, (nz, ny, nx, dim), with x first along the last axis."""
        return self._mesh.points()

    def solve(
        self,
        end_time: float,
        *,
        dt: float | None = None,
        rtol: float = 1e-6,
        atol: Any = None,
        max_step: float | None = None,
        switch_times: Any = None,
        on_step: Callable[["ReactionDiffusion"], object] | None = None,
        output: StrPath | None = None,
        output_times: Any = None,
        progress: bool | None = None,
    ) -> SolveStatistics:
        """Advance `state` to `end_time`. Collective.

        After any error, which is raised on all ranks, `state` and `time` are the last good ones.

        Args:
            dt: The first step, or every step for a method with no error estimate.
            atol: A number, or one for each species. By default it follows each species' largest
                value on the grid, so that no result depends on the units.
            max_step: The longest step. Events that last 2% of the solve are seen without it.
            switch_times: Times at which the reaction or a boundary value jumps; steps end there.
            on_step: Gets the model after each accepted step, on the ranks that give one. The solve
                goes on from what it changes, or stops there if it returns True on any rank.
            output: A netCDF file, *.nc, that gets a frame at each of `output_times`; by default,
                at the start and the end. It keeps the frames that it has from before `time`.
            progress: By default a long solve shows a bar on a terminal. True prints lines where
                there is no terminal, and False shows nothing.
        """
        started, count = perf_counter(), len(self.species)
        with failing_together(self.grid.comm):
            reaction = self._bound_reaction()
            end_time = finite_number("end_time", end_time)
            if end_time < self.time:
                raise ValueError(f"end_time is {end_time}, but the model is at t = {self.time}")
            if not (on_step is None or callable(on_step)):
                raise TypeError(f"on_step must be a function, not {on_step!r}")
            request = Request(
                end_time,
                self.step_size if dt is None else positive_number("dt", dt),
                positive_number("rtol", rtol),
                None if atol is None else tuple(species_tolerances(atol, count).ravel().tolist()),
                checked_max_step(max_step),
                checked_switch_times(switch_times),
            )
        require_same(self.grid.comm, "solve", time=self.time, **vars(request))
        recording = Recording(self, end_time, output, output_times, progress)
        request = replace(request, switch_times=request.switch_times + recording.times)

        equations = Equations(self._mesh, count, self._diffusion, reaction, self._imex)
        settings = self._prefix, self._options, self._default_options
        with time_stepper(equations, self.grid, count, *settings) as ts:
            march = March(self, ts, equations, request)
            with failing_together(self.grid.comm):
                if self._imex and ts.getType() != PETSc.TS.Type.ARKIMEX:
                    raise ValueError(f'scheme="imex" needs -ts_type arkimex, not {ts.getType()}')
            with (
                monitors(ts, self._mesh, self.state, self.species) as shown,
                recording.watching(shown),
            ):
                march.run(shown, on_step)
            return SolveStatistics(
                march.steps,
                ts.getStepRejections(),
                ts.getSNESIterations(),
                ts.getKSPIterations(),
                perf_counter() - started,
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_is_built" in vars(self):
            warnings.warn(
                f"setting {name} changes nothing; make a new model with initial=model.state.array "
                "and time=model.time, or vary a value through model.parameters",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def _adopt_changes(self, system: Equations) -> None:
        system.reaction = self._bound_reaction()

    def _bound_reaction(self) -> Reaction | None:
        """Check the attributes that users may change, and read the parameters."""
        self.time = finite_number("time", self.time)
        if self.step_size is not None:
            self.step_size = positive_number("step_size", self.step_size)
        shape = (*self.grid.shape, len(self.species))
        if not isinstance(self.state, Field) or tuple(self.state.array.shape) != shape:
            raise TypeError(
                f"state must be a Field of shape {shape}, not {self.state!r}; "
                "assign new values to state.array"
            )
        y = torch.as_tensor(self.state.array, device=self._diffusion.device).flatten(0, -2)
        if not y.sum().isfinite() and len(bad := (~y.isfinite().all(dim=1)).nonzero()):
            cell = self._mesh.cell_name(int(bad[0]))
            raise ValueError(f"the state is not finite in cell {cell} at t = {self.time:g}")
        if self._tracer is None:
            return None
        function, inputs = self._tracer.function, per_cell(self.parameters, self.grid.shape)
        uniform = uniform_among(inputs, self.grid.shape)
        if function.takes("x") and "x" not in inputs:
            inputs["x"] = self.coordinates()
        flat = {name: tensor.flatten(0, self.grid.dim - 1) for name, tensor in inputs.items()}
        first = {name: tensor[:1].to(y.device) for name, tensor in flat.items()}
        try:
            mechanism = self._tracer.mechanism(y[:1], first, uniform, self.time, self.time)
        except ValueError as error:
            where = f"in cell {self._mesh.cell_name(0)} at t = {self.time:g}"
            raise ValueError(f"{where}, {error}") from error
        return Reaction(function, mechanism, y, flat)


def _species_names(species: Sequence[str] | int) -> tuple[str, ...]:
    if isinstance(species, numbers.Integral):
        names = tuple(f"u{index}" for index in range(species))
    else:
        names = (species,) if isinstance(species, str) else tuple(species)  # type: ignore[arg-type]
    if not names or len(set(names)) < len(names) or not all(isinstance(n, str) for n in names):
        raise ValueError(f"species must be a positive number or distinct names, not {species!r}")
    return names
