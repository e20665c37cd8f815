"""Reaction and diffusion on a Grid, stepped by PETSc's TS."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

import torch
from petsc4py import PETSc

from petsctorch.bridge.devices import HOST, device_in_options
from petsctorch.bridge.scalars import require_real_doubles
from petsctorch.bridge.tensor_field import TensorField
from petsctorch.grid.grid import Grid
from petsctorch.models.arguments import finite_number, positive_number
from petsctorch.models.diffusion import Diffusion, evaluated
from petsctorch.models.equations import Equations
from petsctorch.models.march import march
from petsctorch.models.mesh import Mesh
from petsctorch.models.pointwise import Pointwise, per_cell
from petsctorch.models.reaction import Reaction
from petsctorch.models.time_stepper import time_stepper
from petsctorch.runtime.together import (
    failing_together,
    require_same,
)
from petsctorch.solvers.database import as_options, with_defaults

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class SolveStatistics:
    """The work of one `solve`."""

    steps: int
    rejected_steps: int
    nonlinear_iterations: int
    linear_iterations: int
    seconds: float


class ReactionDiffusion:
    """∂u/∂t = ∇·(D ∇u) + reaction(u) on a box, second order in space. Collective.

    Args:
        grid: Its periodic axes have points at i h, and the others at cell centres (i + ½) h.
        reaction: A pure torch function from (..., species) to the same shape, or None. It gets
            each parameter as a keyword, and the time `t`, (...), and position `x`, (..., dim), if
            it has arguments of those names.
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
        compile: Trace the reaction and its Jacobian into CPU kernels, where that is possible.
        device: "cuda" keeps the state and the whole solve on each rank's GPU, as -vec_type cuda
            and -dm_vec_type cuda do. The reaction and boundary values then get CUDA tensors.

    Attributes:
        state: The Field of the last accepted step; it may be changed between solves. On a GPU it
            is a TensorField.
        time: The time of `state`.
        step_size: The length that the next step will try, or None before the first.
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
            self._function = None if reaction is None else Pointwise(reaction)
            self._parameters = per_cell(parameters, grid.shape)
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
        self.state.array = start.cpu().numpy()
        self.step_size: float | None = None
        self._diffusion = Diffusion(self._mesh, count, diffusion, boundaries, device)
        self._imex, self._prefix, self._compile = scheme == "imex", prefix, compile

    def coordinates(self) -> torch.Tensor:
        """Return this rank's points, (nz, ny, nx, dim), with x first along the last axis."""
        return self._mesh.points()

    def save(self, path: StrPath) -> None:
        """Write a checkpoint, which ParaView opens through the `.xdmf` beside it. Collective."""
        from petsctorch.io.checkpoint import save_checkpoint  # h5py is loaded only when needed.

        save_checkpoint(
            path,
            {"state": self.state},
            time=self.time,
            metadata={"step_size": self.step_size},
            components={"state": self.species},
            origin=self._mesh.first_point,
            spacing=self._mesh.spacing,
        )

    def restore(self, path: StrPath) -> None:
        """Take `state`, `time` and `step_size` from a file that `save` wrote. Collective."""
        from petsctorch.io.checkpoint import load_checkpoint, read_header

        require_same(self.grid.comm, "restore", path=os.fspath(path))
        header = read_header(path, self.grid.comm)
        with failing_together(self.grid.comm):
            stored = header.fields.get("state")
            if stored is None or tuple(stored.components) != self.species or header.time is None:
                found = stored.components if stored else list(header.fields)
                raise ValueError(f"{path} holds {found}, not a timed state of {list(self.species)}")
            step_size = header.metadata.get("step_size")
            if step_size is not None:
                positive_number(f"the step size in {path}", step_size)
        load_checkpoint(path, {"state": self.state})
        self.time, self.step_size = header.time, step_size

    def plot(self, path: StrPath) -> None:
        """Draw each species into a picture file; in 3D, on two sections. Collective."""
        from petsctorch.io.picture import draw_field

        require_same(self.grid.comm, "plot", path=os.fspath(path))
        mesh, title = self._mesh, f"t = {self.time:g}"
        draw_field(path, self.state.to_host(), self.species, mesh.first_point, mesh.spacing, title)

    def solve(
        self,
        end_time: float,
        *,
        dt: float | None = None,
        rtol: float = 1e-6,
        atol: float = 1e-6,
        on_step: Callable[["ReactionDiffusion"], object] | None = None,
    ) -> SolveStatistics:
        """Advance `state` to `end_time`. Collective.

        `dt` is the first step, or every step for a method with no error estimate. `on_step(model)`
        runs after each accepted step, on the ranks that give one; if it returns True on any rank,
        the solve stops there.

        After any error, which is raised on all ranks, `state` and `time` are the last good ones.
        """
        started = perf_counter()
        with failing_together(self.grid.comm):
            end_time = finite_number("end_time", end_time)
            if end_time < self.time:
                raise ValueError(f"end_time is {end_time}, but the model is at t = {self.time}")
            dt = positive_number("dt", dt) if dt is not None else self.step_size
            rtol, atol = positive_number("rtol", rtol), positive_number("atol", atol)
            if not (on_step is None or callable(on_step)):
                raise TypeError(f"on_step must be a function, not {on_step!r}")
            reaction = self._bound_reaction()
        agreed = {"time": self.time, "end_time": end_time, "dt": dt, "rtol": rtol, "atol": atol}
        require_same(self.grid.comm, "solve", **agreed)

        equations = Equations(self._mesh, len(self.species), self._diffusion, reaction, self._imex)
        with time_stepper(equations, self.state, self._prefix, self._options) as (ts, u):
            ts.setTime(self.time)
            ts.setMaxTime(end_time)
            ts.setTimeStep(dt or 1e-4 * (end_time - self.time) or 1.0)
            ts.setTolerances(rtol, atol)
            ts.setFromOptions()
            with failing_together(self.grid.comm):
                if self._imex and ts.getType() != PETSc.TS.Type.ARKIMEX:
                    raise ValueError(f'scheme="imex" needs -ts_type arkimex, not {ts.getType()}')
            march(self, ts, u, equations, on_step)
            return SolveStatistics(
                ts.getStepNumber(),
                ts.getStepRejections(),
                ts.getSNESIterations(),
                ts.getKSPIterations(),
                perf_counter() - started,
            )

    def _bound_reaction(self) -> Reaction | None:
        y = torch.as_tensor(self.state.array, device=self._diffusion.device).view(
            -1, len(self.species)
        )
        if len(bad := (~y.isfinite().all(dim=1)).nonzero()):
            cell = self._mesh.cell_name(int(bad[0]))
            raise ValueError(f"the state is not finite in cell {cell} at t = {self.time:g}")
        if self._function is None:
            return None
        inputs = self._parameters | ({"x": self.coordinates()} if self._function.takes("x") else {})
        flat = {name: tensor.flatten(0, self.grid.dim - 1) for name, tensor in inputs.items()}
        first = {name: tensor[:1].to(y.device) for name, tensor in flat.items()}
        try:
            self._function.rates(y[:1], y.new_full((1,), self.time), first)
        except ValueError as error:
            where = f"in cell {self._mesh.cell_name(0)} at t = {self.time:g}"
            raise ValueError(f"{where}, {error}") from error
        return Reaction(self._function, y, self.time, flat, compile=self._compile)


def _species_names(species: Sequence[str] | int) -> tuple[str, ...]:
    if isinstance(species, numbers.Integral):
        names = tuple(f"u{index}" for index in range(species))
    else:
        names = (species,) if isinstance(species, str) else tuple(species)  # type: ignore[arg-type]
    if not names or len(set(names)) < len(names) or not all(isinstance(n, str) for n in names):
        raise ValueError(f"species must be a positive number or distinct names, not {species!r}")
    return names
