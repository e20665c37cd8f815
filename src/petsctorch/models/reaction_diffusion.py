"""Reaction and diffusion: a PDE whose rate is `d.diffusion`, with a reaction beside it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch

from petsctorch.grid.grid import Grid
from petsctorch.models.arguments import evaluated, require_not_negative, species_values
from petsctorch.models.cell_inputs import per_cell, uniform_among
from petsctorch.models.mechanism import Tracer
from petsctorch.models.mesh import Mesh
from petsctorch.models.pde.function import Function
from petsctorch.models.pde.inputs import Inputs
from petsctorch.models.pde.model import PDE
from petsctorch.models.pde.operators import Operators, Sides
from petsctorch.models.pde.rows import Terms
from petsctorch.models.pointwise import Pointwise
from petsctorch.models.reaction import Reaction
from petsctorch.runtime.partition import AXIS_NAMES
from petsctorch.runtime.together import failing_together, require_same


def _diffusion(u: torch.Tensor, d: Operators, **k: torch.Tensor) -> torch.Tensor:
    """`k` has, for each axis, values in cells as "in x", or on faces as "lower x" and "upper x"."""
    by_axis = {
        axis: k[f"in {axis}"]
        if f"in {axis}" in k
        else Sides(k[f"lower {axis}"], k[f"upper {axis}"])
        for axis in AXIS_NAMES[: d.spacing.shape[-1]]
    }
    return d.diffusion(by_axis, u)


class ReactionDiffusion(PDE):
    """∂u/∂t = ∇·(D ∇u) + reaction(u) on a box, second order in space. Collective.

    Args:
        reaction: A pure torch function from (..., species) to the same shape, or None. It gets
            each parameter as a keyword, and the time `t`, (...), and position `x`, (..., dim), if
            it has arguments of those names. A parameter called `x` takes the position's place.
        diffusion: A number, one for each species, a function of `x`, or values in this rank's
            cells; or one of those for each axis, under the keys "x", "y" and "z".
        scheme: "implicit", or "imex" for an explicit reaction.
        compile: Compile the reaction and its Jacobian, where that is possible.

    The other arguments, and the attributes, are `PDE`'s.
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
        super().__init__(
            grid,
            Function(_diffusion, is_constant=True),  # type: ignore[arg-type]
            species=species,
            initial=initial,
            time=time,
            lengths=lengths,
            origin=origin,
            boundaries=boundaries,
            parameters=parameters,
            scheme=scheme,
            options=options,
            prefix=prefix,
            device=device,
        )
        axes = AXIS_NAMES[: grid.dim]
        with failing_together(grid.comm):
            self._tracer = (
                None if reaction is None else Tracer(Pointwise(reaction), compile=compile)
            )
            by_axis = (
                diffusion if isinstance(diffusion, Mapping) else dict.fromkeys(axes, diffusion)
            )
            if set(by_axis) != set(axes):
                raise ValueError(f"diffusion must have the keys {list(axes)}, not {list(by_axis)}")
            reader = partial(_diffusivities, self._mesh, len(self.species), by_axis)
            k = self._given.read("diffusion", by_axis, reader)
        kinds = {f"callable(diffusion along {axis})": callable(by_axis[axis]) for axis in axes}
        require_same(grid.comm, "ReactionDiffusion", has_reaction=reaction is not None, **kinds)
        self._adopt_inputs(k)

    def _adopt_inputs(self, inputs: dict[str, torch.Tensor]) -> None:
        self._own_parameters = k = self._own_parameters | inputs
        self._diffusivities = Inputs(self._mesh, len(self.species), self._conditions, k, tuple(k))

    def _terms(self, imex: bool) -> Terms:
        with failing_together(self.grid.comm):
            y = self._checked_state()
            reaction = self._bound_reaction(y)
        return Terms(self._discretised_for(self._diffusivities, y), reaction)

    def _bound_reaction(self, y: torch.Tensor) -> Reaction | None:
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


def _diffusivities(mesh: Mesh, species: int, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    found = {}
    for number, axis in enumerate(AXIS_NAMES[: mesh.grid.dim]):
        name, own = f"diffusion along {axis}", given[axis]
        if not callable(own):
            values = species_values(own, name, mesh.grid.shape, species, followed=True)
            found[f"in {axis}"] = _compact(require_not_negative(values, name))
            continue
        values = evaluated(own, name, species, mesh.points(faces_along=number), followed=True)
        values, along = _compact(require_not_negative(values, name)), mesh.array_axis(number)
        cells = max(values.shape[along] - 1, 1)
        found[f"lower {axis}"] = values.narrow(along, 0, cells)
        found[f"upper {axis}"] = values.narrow(along, -cells, cells)
    return found


def _compact(values: torch.Tensor) -> torch.Tensor:
    """Return a copy with length 1 along each axis of the grid on which `values` is constant."""
    # What is trained is constant only by chance.
    for axis in range(0 if values.requires_grad else values.ndim - 1):
        if (values == (first := values.narrow(axis, 0, 1))).all():
            values = first
    return values.clone(memory_format=torch.contiguous_format)
