"""Trace a Riemann solver's functions, each once, and tell when a trace has gone stale."""

import contextlib
import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import torch

from petsctorch.claw.riemann.calling import Call, Data, ProblemData, as_variable, fingerprint
from petsctorch.claw.riemann.contract import POSITIONAL, RiemannSolver, Role, named_arguments
from petsctorch.codegen.tracing.calls import Untraceable
from petsctorch.codegen.tracing.closure import Closure
from petsctorch.codegen.tracing.trace import MixesCells, Tensors, Trace, trace
from petsctorch.codegen.tracing.weights import by_description, weights_of
from petsctorch.runtime.gradients import warn_of_no_gradient

# Marks the inputs of a trace that are entries of `problem_data`.
DATA = "problem_data."
# Unlike any count of equations or waves that a mistake could put in its place.
_TRIAL_INTERFACES = 23
# An iteration may go on until all interfaces have converged, so they may move each other this much.
_ITERATION_ERROR = 1e-3


class TracedCall:
    """One call of a function, on arrays like the (entries,) `examples`.

    Attributes:
        trace: None if the function runs eagerly, for the reason `obstacle`.
        arrays: The names of the arrays that it takes.
        shapes: Those of its results at one interface.
        variables: The keys of `problem_data` whose values are inputs of the trace.
    """

    def __init__(self, call: Call, examples: Tensors, data: Data) -> None:
        self._call, self._examples, self._data = call, examples, data
        self.trace: Trace | None = None
        self.obstacle, self.arrays = "", list(examples)
        self._closure: Closure | None = None
        try:
            self._attempt(as_tensors=True)
        except MixesCells:
            raise
        except Exception as error:
            # Perhaps it wants Python's own numbers, for `math` or `range`.
            try:
                self._attempt(as_tensors=False)
            except Exception:
                self._explain(error)
                raise error from None
        else:
            if self.trace is None and self.variables:
                with contextlib.suppress(Exception):
                    self._attempt(as_tensors=False)
                if self.trace is None:
                    self._attempt(as_tensors=True)
        if self.trace is None:
            self._require_pointwise()
        self._fingerprints = self._fingerprints_in(data)
        self._warn_of_gradients()

    def _warn_of_gradients(self) -> None:
        given = {f"problem_data[{key!r}]": self._data.get(key) for key in self._asked}
        if self.trace:
            weights = self.trace.weights.tensors
        else:
            weights = weights_of(lambda: self.eagerly(self._trial_arrays(), self._data))
        warn_of_no_gradient("a PyClaw solver", given | by_description(weights))

    def _trial_arrays(self) -> dict[str, torch.Tensor]:
        return {name: x[:, None].repeat(1, _TRIAL_INTERFACES) for name, x in self._examples.items()}

    def _explain(self, error: Exception) -> None:
        shapes = (f"{name} {tuple(x.shape)}" for name, x in self._trial_arrays().items())
        error.add_note(f"The {self._call.role} Riemann solver was tried on {', '.join(shapes)}.")
        if "is ambiguous" in str(error):
            error.add_note("It gets many interfaces at once: use torch.where, minimum or maximum.")

    def _require_pointwise(self) -> None:
        """With no trace to show it, see whether other interfaces move the first one's results."""
        arrays = self._trial_arrays()
        for array in arrays.values():
            array[:, 1] *= 0.9
            array[:, 2] *= 1.1
        alike, mixed = (self.eagerly(each, self._data) for each in (self._trial_arrays(), arrays))
        for before, after in zip(alike, mixed, strict=True):
            if (after - before)[..., 0].abs().max() > _ITERATION_ERROR * before.abs().max():
                raise MixesCells

    def _attempt(self, *, as_tensors: bool) -> None:
        device = self._examples["left"].device
        self._device = device if as_tensors else None
        seen = ProblemData(self._data, self._device)
        results = self._call(self._trial_arrays(), seen)
        self.shapes = [tuple(result.shape[:-1]) for result in results]
        self._asked = list(seen.asked)
        values = {key: as_variable(self._data.get(key)) for key in self._asked if as_tensors}
        uniform = {key: value for key, value in values.items() if value is not None}
        self.variables = {key: value.shape for key, value in uniform.items()}
        cell = {DATA + key: torch.tensor(value, device=device) for key, value in uniform.items()}
        cell = {name: tensor[None] for name, tensor in {**self._examples, **cell}.items()}
        try:
            self.trace = trace(self._on_cells, cell, [DATA + key for key in uniform])
            self._closure = Closure(self._on_cells, cell)
        except Untraceable as reason:
            self.obstacle = str(reason)
        except TypeError:  # It has just run eagerly, so this is the tracer's objection.
            self.obstacle = "it passes its arguments to NumPy, or into a list"

    def _on_cells(self, cells: Tensors) -> list[torch.Tensor]:
        given = {key: cells[DATA + key][0] for key in self.variables}
        arrays = {name: cells[name].T for name in self._examples}
        results = self._call(arrays, ProblemData(self._data, self._device, given))
        return [result.movedim(-1, 0) for result in results]

    def eagerly(self, arrays: Tensors, data: Data) -> list[torch.Tensor]:
        """Take (entries, n) arrays, and return results of shape (..., n)."""
        return self._call(arrays, ProblemData(data, self._device and arrays["left"].device))

    def _fingerprints_in(self, data: Data) -> list[Hashable]:
        asked = self._asked if self.trace else []
        return [fingerprint(data, key, is_variable=key in self.variables) for key in asked]

    def holds_for(self, data: Data) -> bool:
        return self._fingerprints_in(data) == self._fingerprints

    def has_changed(self) -> bool:
        """Say whether a value that the function closes over has."""
        return self._closure is not None and self._closure.has_changed()


class TracedSolver:
    """The calls of a solver's functions, on arrays like the (entries, *cells) q and aux."""

    def __init__(self, solver: RiemannSolver, q: torch.Tensor, aux: torch.Tensor) -> None:
        self.solver, self.num_eqn, self.num_aux = solver, len(q), len(aux)
        middle: tuple[slice | int, ...] = (slice(None), *(size // 2 for size in q.shape[1:]))
        self._q, self._aux = q[middle].clone(), aux[middle].clone() if len(aux) else q.new_empty(0)
        self.calls: dict[Call, TracedCall] = {}

    def holds_for(self, q: torch.Tensor, aux: torch.Tensor, data: Data) -> bool:
        is_alike = (len(q), len(aux), q.device) == (self.num_eqn, self.num_aux, self._q.device)
        return is_alike and all(call.holds_for(data) for call in self.calls.values())

    def traced(self, role: Role, integers: Mapping[str, int], data: Data) -> TracedCall:
        solver = self.solver
        if role == "double_transverse" and solver.double_transverse is None:
            role = "transverse"
        if (function := getattr(solver, role)) is None:
            raise ValueError(
                f"{solver!r} has no transverse solver, so it needs dimensional_split = True, or "
                "transverse_waves = 0"
            )
        names = named_arguments(function, role)
        call = Call(function, role, names, tuple(i for i in integers.items() if i[0] in names))
        if call not in self.calls:
            try:
                self.calls[call] = TracedCall(call, self._examples(call), data)
            except MixesCells:
                raise ValueError(
                    f"the {role} solver of {solver!r} must treat each interface alike and alone; "
                    "they lie along the last axis of its arguments"
                ) from None
        return self.calls[call]

    def _examples(self, call: Call) -> dict[str, torch.Tensor]:
        """Return real values, a little apart so that no wave vanishes."""
        arrays = dict.fromkeys(POSITIONAL[call.role], self._q)
        arrays |= {name: self._aux for name in call.names if name.startswith("aux")}
        factors = np.linspace(1, 1.01, len(arrays))
        return {name: arrays[name] * f for name, f in zip(arrays, factors, strict=True)}

    def warn_of_eager_calls(self) -> None:
        reason = next(call.obstacle for call in self.calls.values() if not call.trace)
        warnings.warn(
            f"{self.solver!r} runs eagerly, which is many times slower, because {reason}",
            stacklevel=5,
        )
