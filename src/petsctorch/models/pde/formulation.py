"""A model's equations, made from its attributes as the user has left them."""

from typing import Any

import torch

from petsctorch.bridge.devices import HOST
from petsctorch.bridge.tensor_field import TensorField
from petsctorch.codegen.tracing.weights import described
from petsctorch.grid.field import Field
from petsctorch.models.arguments import finite_number, positive_number
from petsctorch.models.cell_inputs import per_cell
from petsctorch.models.mesh import Mesh
from petsctorch.models.output.results import Results
from petsctorch.models.pde.conditions import Conditions
from petsctorch.models.pde.discretisation import Discretisation
from petsctorch.models.pde.equations import Equations
from petsctorch.models.pde.function import Function
from petsctorch.models.pde.given import Given
from petsctorch.models.pde.inputs import Inputs
from petsctorch.models.pde.rows import Terms
from petsctorch.runtime.gradients import wants_gradient, warn_user
from petsctorch.runtime.together import failing_together, lowest_rank


class Formulation(Results):
    """The base of `PDE`, which sets these attributes."""

    species: tuple[str, ...]
    parameters: dict[str, Any]
    _mesh: Mesh
    _device: torch.device
    _function: Function
    _conditions: Conditions
    _given: Given
    _materials: dict[str, torch.Tensor]
    _own_parameters: dict[str, torch.Tensor]  # A subclass's, for its rate.
    _discretised: Discretisation | None
    _imex: bool
    _compile: bool

    def _new_state(self) -> Field:
        grid, count, device = self.grid, len(self.species), self._device
        return grid.field(count) if device == HOST else TensorField(grid, count, device=device)

    def _equations(self, *, imex: bool = False) -> Equations:
        """Return the equations, with the parameters as they are now. Collective."""
        self._conditions.followed.clear()
        self._read_again()
        equations = Equations(self._terms(imex), imex=imex)
        if imex and equations.inertia is not None:
            raise ValueError('a capacity of 0 needs scheme="implicit"')
        return equations

    def _read_again(self) -> dict[str, torch.Tensor]:
        """Adopt the arguments that are trained, and return their inputs. Collective."""
        if lowest_rank(self.grid.comm, bool(self._given.trained)) is None:
            return {}
        with failing_together(self.grid.comm):
            inputs = self._given.again()
        self._adopt_inputs({name: values.detach() for name, values in inputs.items()})
        return inputs

    def _adopt_inputs(self, inputs: dict[str, torch.Tensor]) -> None:
        self._materials = self._materials | inputs

    def _warn_of_gradients(self, method: str, advice: str, terms: Terms) -> None:
        if not torch.is_grad_enabled():
            return
        names = [
            f"parameter {n!r}" for n, value in self.parameters.items() if wants_gradient(value)
        ]
        names += [*self._given.constant, *sorted(self._given.trained | self._conditions.followed)]
        weights = terms.discretised.weights().tensors
        if terms.reaction is not None:
            y = torch.as_tensor(self.state.array, device=self._device).flatten(0, -2)
            weights += terms.reaction.weights(y, self.time).tensors
        if names := names + list(dict.fromkeys(map(described, weights))):
            warn_user(
                f"{method} gives no gradient by {', '.join(names)}, which requires one; "
                f"{advice}call it under torch.no_grad()"
            )

    def _adopt_changes(self, system: Equations) -> None:
        system.adopt(self._terms(self._imex))

    def _terms(self, imex: bool) -> Terms:
        with failing_together(self.grid.comm):
            y = self._checked_state()
        discretised = self._discretised_for(self._inputs(less_local=imex), y)
        with failing_together(self.grid.comm):
            return Terms(discretised, discretised.local(y) if imex else None)

    def _inputs(self, *, less_local: bool = False) -> Inputs:
        with failing_together(self.grid.comm):
            parameters = per_cell(self.parameters, self.grid.shape) | self._own_parameters
        known = self._mesh, len(self.species), self._conditions, parameters | self._materials
        return Inputs(*known, tuple(sorted(parameters)), less_local=less_local)

    def _discretised_for(self, inputs: Inputs, y: torch.Tensor) -> Discretisation:
        if self._discretised is None or not self._discretised.renew(inputs, self.time):
            self._discretised = None  # Its memory goes first.
            self._discretised = Discretisation(
                self._function, inputs, y, self.time, compile=self._compile
            )
        return self._discretised

    def _checked_state(self) -> torch.Tensor:
        """Check the attributes that users may change, and return (cells, species)."""
        self.time = finite_number("time", self.time)
        if self.step_size is not None:
            self.step_size = positive_number("step_size", self.step_size)
        shape = (*self.grid.shape, len(self.species))
        if not isinstance(self.state, Field) or tuple(self.state.array.shape) != shape:
            raise TypeError(
                f"state must be a Field of shape {shape}, not {self.state!r}; "
                "assign new values to state.array"
            )
        y = torch.as_tensor(self.state.array, device=self._device).flatten(0, -2)
        if not y.sum().isfinite() and len(bad := (~y.isfinite().all(dim=1)).nonzero()):
            cell = self._mesh.cell_name(int(bad[0]))
            raise ValueError(f"the state is not finite in cell {cell} at t = {self.time:g}")
        return y
