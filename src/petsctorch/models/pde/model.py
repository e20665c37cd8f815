"""Any equation on a Grid, stepped by PETSc's TS."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, Literal, Self

import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import device_in_options
from petsctorch.bridge.scalars import require_real_doubles
from petsctorch.codegen.tracing.weights import Losses
from petsctorch.grid.grid import Grid
from petsctorch.grid.labels import Axis, Labels
from petsctorch.models.arguments import (
    evaluated,
    finite_number,
    positive_number,
    species_names,
    species_tolerances,
)
from petsctorch.models.cell_inputs import per_cell
from petsctorch.models.mesh import Mesh
from petsctorch.models.output.recording import Recording
from petsctorch.models.output.results import StrPath
from petsctorch.models.pde.conditions import Conditions
from petsctorch.models.pde.discretisation import Discretisation
from petsctorch.models.pde.eager import Eager
from petsctorch.models.pde.formulation import Formulation
from petsctorch.models.pde.function import Function
from petsctorch.models.pde.given import Given
from petsctorch.models.pde.materials import read_capacity, read_mask
from petsctorch.models.pde.rows import Terms
from petsctorch.models.pde.steady import steady_state
from petsctorch.models.stepping.march import March, Request
from petsctorch.models.stepping.monitors import monitors
from petsctorch.models.stepping.schedule import checked_max_step, checked_switch_times
from petsctorch.models.stepping.time_stepper import time_stepper
from petsctorch.runtime.together import failing_together, require_same
from petsctorch.solvers.database import as_options, with_defaults

# Arguments that are read once, and that look as if they could be set later.
_FIXED = {
    *("rate", "reaction", "diffusion", "boundaries", "initial", "lengths", "origin", "edges"),
    *("symmetry", "capacity", "mask", "scheme", "options"),
}


@dataclass(frozen=True)
class SolveStatistics:
    """The work of one `solve`."""

    steps: int
    rejected_steps: int
    nonlinear_iterations: int
    linear_iterations: int
    seconds: float


class PDE(Formulation):
    """capacity ∂u/∂t = rate(u, d) on a box, by finite volumes. Collective.

    Args:
        grid: Its periodic axes have points at i h, and the others at cell centres (i + ½) h.
        rate: A pure torch function of the state, (..., species), and the `Operators`, to the same
            shape. It gets each parameter as a keyword, and the time `t`, (...), and position `x`,
            (..., dim), if it has arguments of those names.
        species: Their names, or their number.
        initial: The state at `time`: a number, one for each species, a function of `x`, or values
            in this rank's cells.
        lengths, origin: The box, as one number or one for each axis.
        edges: For each stretched axis, under "x", "y" or "z", all its faces' positions.
        symmetry: "cylindrical" or "spherical" makes x the radius.
        boundaries: A Dirichlet, Neumann or Robin condition, or one for each species; or those by
            face, under "x-", "x+", "y-" and so on. By default nothing crosses a face.
        capacity: In any form of `initial`. Where it is 0, the equation is 0 = rate.
        mask: True in the cells that take part, as values or a function of `x`. The others keep
            their state, and nothing crosses their faces.
        parameters: By name, a number or a tensor whose shape starts with `grid.shape`.
        scheme: "implicit", or "imex" to take the terms that couple no cells explicitly.
        options: PETSc options for this model. The options database overrides them.
        prefix: The prefix of its options in the database.
        compile: Compile the rate and its Jacobian, where that is possible.
        device: "cuda" keeps the state and the whole solve on each rank's GPU, as -vec_type cuda
            and -dm_vec_type cuda do. The rate and boundary values then get CUDA tensors.

    Attributes:
        state: The Field of the last accepted step. On a GPU it is a TensorField.
        time: The time of `state`.
        step_size: The length that the next step will try, or None before the first.
        parameters: A dict. It and the three above may be changed between solves and in `on_step`.
    """

    def __init__(
        self,
        grid: Grid,
        rate: Callable[..., torch.Tensor],
        *,
        species: Sequence[str] | int,
        initial: Any = 0.0,
        time: float = 0.0,
        lengths: Any = 1.0,
        origin: Any = 0.0,
        edges: Mapping[str, Any] | None = None,
        symmetry: Literal["cylindrical", "spherical"] | None = None,
        boundaries: Any = None,
        capacity: Any = None,
        mask: Any = None,
        parameters: Mapping[str, Any] | None = None,
        scheme: Literal["implicit", "imex"] = "implicit",
        options: Mapping[str, Any] | str | None = None,
        prefix: str = "",
        compile: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be a petsctorch.Grid, not {grid!r}")
        require_real_doubles(type(self).__name__)
        with failing_together(grid.comm):
            self._mesh = mesh = Mesh(grid, lengths, origin, edges, symmetry)
            self.species = species_names(species)
            self._function = rate if isinstance(rate, Function) else Function(rate)
            self.parameters = dict(parameters or {})
            per_cell(self.parameters, grid.shape)
            self._options = as_options(options)
            with with_defaults(prefix, self._options):
                self._device = device_in_options(prefix, device, f"device={device!r}")
            self.time = finite_number("time", time)
            if scheme not in ("implicit", "imex"):
                raise ValueError(f'scheme must be "implicit" or "imex", not {scheme!r}')
            count, points = len(self.species), mesh.points()
            start = evaluated(initial, "initial", count, points, followed=True)
            with Losses() as of_mask:
                cells = read_mask(mask, points)
            geometry = {"lengths": lengths, "origin": origin, "edges": edges}
            geometry["mask"] = mask, of_mask.weights
            self._given = Given(initial=start, time=time, **geometry)
            reader = partial(read_capacity, capacity, count, mesh)
            self._materials = (
                {} if capacity is None else self._given.read("capacity", capacity, reader)
            )
            self._materials |= cells
        stretched = [None if each is None else each.tolist() for each in mesh.edges]
        require_same(
            grid.comm,
            type(self).__name__,
            grid=repr(grid),
            species=self.species,
            edges=stretched,
            lengths=mesh.lengths,
            origin=mesh.origin,
            symmetry=symmetry,
            has_capacity=capacity is not None,
            has_mask=mask is not None,
            time=self.time,
            scheme=scheme,
            options=self._options,
            prefix=prefix,
            device=self._device.type,
        )
        self.grid, device = grid, self._device
        self.state = self._new_state()
        centres = [None if e is None else ((e[1:] + e[:-1]) / 2).numpy() for e in mesh.edges]
        axes = tuple(map(Axis, grid.sizes, mesh.first_point, mesh.spacing, centres))
        self._labels = self.state._labels = Labels(self.species, axes)
        self.state.array = start.detach().cpu().numpy()
        self.step_size = None
        self._default_options: Mapping[str, Any] = {}
        self._conditions = Conditions(mesh, count, boundaries, device)
        self._discretised = None
        self._spare: Discretisation | None = None  # That of the copies which `gradients` solves.
        self._own_parameters = {}
        # Gets the parts of a solve, and is entered around its steps.
        self._listener: Callable[..., AbstractContextManager[None]] | None = None
        self._imex, self._compile, self._prefix = scheme == "imex", compile, prefix

    def coordinates(self) -> torch.Tensor:
        """Return this rank's points, (nz, ny, nx, dim), with x first along the last axis."""
        return self._mesh.points()

    def volumes(self) -> torch.Tensor:
        """Return this rank's cells' volumes, (nz, ny, nx): rings or shells if x is a radius."""
        return self._mesh.volumes()

    def evaluate(self, expression: Callable[..., torch.Tensor]) -> torch.Tensor:
        """Return `expression(u, d)` for the state, under the model's conditions. Collective.

        It is written as a rate is, gets the parameters that it names, and may have any shape after
        the cells'. The result is new, and its shape starts with `grid.shape`.
        """
        with failing_together(self.grid.comm):
            function, y = Function(self._function.rate, expression), self._checked_state()
        self._read_again()
        self._conditions.followed.clear()
        discretised = Discretisation(function, self._inputs(), y, self.time, compile=False)
        evaluator = discretised.evaluator
        assert isinstance(evaluator, Eager)
        evaluator.load(y)
        with failing_together(self.grid.comm):
            evaluator.windows.move_to(self.time)
            values = evaluator.values().clone(memory_format=torch.contiguous_format)
        self._warn_of_gradients("evaluate", "", Terms(discretised))
        return values

    def solve(
        self,
        end_time: float,
        *,
        dt: float | None = None,
        rtol: float = 1e-6,
        atol: Any = None,
        max_step: float | None = None,
        switch_times: Any = None,
        on_step: Callable[[Self], object] | None = None,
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
            switch_times: Times at which the rate or a boundary value jumps; steps end there.
            on_step: Gets the model after each accepted step, on the ranks that give one. The solve
                goes on from what it changes, or stops there if it returns True on any rank.
            output: A netCDF file, *.nc, that gets a frame at each of `output_times`; by default,
                at the start and the end. It keeps the frames that it has from before `time`.
            progress: By default a long solve shows a bar on a terminal. True prints lines where
                there is no terminal, and False shows nothing.
        """
        started, count = perf_counter(), len(self.species)
        equations = self._equations(imex=self._imex)
        with failing_together(self.grid.comm):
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

        settings = self._prefix, self._options, self._default_options
        with time_stepper(equations, self.grid, count, *settings) as ts:
            march = March(self, ts, equations, request)
            with failing_together(self.grid.comm):
                if self._imex and ts.getType() != PETSc.TS.Type.ARKIMEX:
                    raise ValueError(f'scheme="imex" needs -ts_type arkimex, not {ts.getType()}')
            with (
                monitors(ts, self._mesh, self.state, self.species) as shown,
                recording.watching(shown),
                (self._listener or _unheard)(march.stepper, ts, equations, shown),
            ):
                march.run(shown, on_step)
            self._warn_of_gradients("solve", "use petsctorch.trajectory, or ", equations._terms)
            return SolveStatistics(
                march.steps,
                ts.getStepRejections(),
                ts.getSNESIterations(),
                ts.getKSPIterations(),
                perf_counter() - started,
            )

    def solve_steady(self, *, rtol: float = 1e-8) -> SolveStatistics:
        """Change `state` until the rate at `time` is 0. Collective.

        Newton's method starts from `state`, and falls back to steps in pseudo-time. After any
        error, which is raised on all ranks, `state` is as it was.

        Args:
            rtol: The error allowed in each species, beside its largest value on the grid.

        Raises:
            NotConvergedError: If no steady state was found.
        """
        started, equations = perf_counter(), self._equations()
        with failing_together(self.grid.comm):
            tolerance = {"snes_rtol": positive_number("rtol", rtol)}
        require_same(self.grid.comm, "solve_steady", time=self.time, rtol=rtol)
        settings = self.time, self._prefix, self._options, tolerance
        state, counts = steady_state(equations, self.grid, self._checked_state(), *settings)
        torch.as_tensor(self.state.array).copy_(state.view(self.state.array.shape))
        self._warn_of_gradients(
            "solve_steady", "use petsctorch.steady_state, or ", equations._terms
        )
        return SolveStatistics(*counts, perf_counter() - started)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_prefix" in vars(self):
            warnings.warn(
                f"setting {name} changes nothing; make a new model with initial=model.state.array "
                "and time=model.time, or vary a value through model.parameters",
                stacklevel=2,
            )
        super().__setattr__(name, value)


def _unheard(*_: object) -> AbstractContextManager[None]:
    return nullcontext()
