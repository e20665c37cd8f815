"""Transposed derivatives of a function that runs eagerly, by autograd."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from petsctorch.codegen.tracing.calls import Unbroken
from petsctorch.codegen.tracing.weights import StandIns, nodes_of
from petsctorch.models.gradients.products import Slopes

# Takes new leaves for the inputs, and returns a leaf for the state, if there is one, and the value.
Function = Callable[[dict[str, Tensor]], tuple[Tensor | None, Tensor]]


class Following:
    """One call of a function, whose graph serves any number of vectors."""

    def __init__(
        self, function: Function, inputs: Mapping[str, Tensor], weights: Sequence[Tensor]
    ) -> None:
        # Copies let the function overwrite what autograd has saved.
        copying = saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda kept: kept)
        with torch.inference_mode(False), torch.enable_grad(), copying:
            leaves = {name: each.detach().clone().requires_grad_() for name, each in inputs.items()}
            self._stand_ins = StandIns(weights)
            with Unbroken(), self._stand_ins:
                state, self._value = function(leaves)
        self._state, self._leaves = [] if state is None else [state], list(leaves.values())
        self._names, self._weights = list(leaves), weights
        self._is_guarded = False

    def note(self, slopes: Slopes) -> None:
        """Add to `slopes` whether the graph reaches each input and weight."""
        keys: list[str | int] = [*self._names, *map(id, self._weights)]
        if all(map(slopes.get, keys)):
            return
        reached, leaves = set(nodes_of(self._value)), [*self._leaves, *self._stand_ins.leaves]
        # A custom autograd Function takes a weight itself.
        pairs = [*zip(keys, leaves, strict=True), *((id(each), each) for each in self._weights)]
        with torch.inference_mode(False), torch.enable_grad():
            for key, tensor in pairs:
                is_reached = tensor.requires_grad and get_gradient_edge(tensor).node in reached
                slopes[key] = slopes.get(key, False) or is_reached

    def pulled(self, w: Tensor) -> tuple[bool, list[Tensor], Tensor]:
        """Return whether the product by the state is finite, and those by inputs and weights."""
        with torch.inference_mode(False), torch.enable_grad():
            total = (self._value * w.view(self._value.shape).clone()).sum()
        found, by_weights = self._stand_ins.gradients(total, [*self._state, *self._leaves])
        sums = torch.stack([each.sum() for each in (*found, by_weights)]).isfinite()
        if not (self._is_guarded or sums.all()):
            self._is_guarded = True
            for node in nodes_of(self._value):
                if node.next_functions:
                    node.register_hook(_spared)
            return self.pulled(w)
        return bool(sums[: len(self._state)].all()), found[len(self._state) :], by_weights


def _spared(
    by_inputs: Sequence[Tensor | None], by_outputs: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """Make 0 times a slope that is not finite 0, as in a branch that `where` leaves out."""
    given = by_outputs[0] if len(by_outputs) == 1 else None

    def spared(found: Tensor | None) -> Tensor | None:
        if found is None or given is None or not given.ndim or found.shape[:1] != given.shape[:1]:
            return found
        is_idle = given == 0
        if found.shape != given.shape:  # The first axis is the cells'.
            is_idle = is_idle.view(len(given), -1).all(dim=1).view(-1, *[1] * (found.ndim - 1))
        return found.masked_fill(is_idle & found.isnan(), 0.0)

    return tuple(map(spared, by_inputs))
