"""The arguments that a model reads once, unless they require a gradient."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from petsctorch.codegen.tracing.calls import tensors_in
from petsctorch.codegen.tracing.weights import Losses

# Returns inputs in cells, by name, which autograd has followed from the argument.
Reader = Callable[[], dict[str, Tensor]]


class Given:
    """An optimiser changes its tensors in place, so each solve reads those again. Not collective.

    Attributes:
        trained: The arguments that have been seen to require a gradient, and can get one.
        constant: Those that required one, and never get it.
        lossy: The functions among `trained` that lose the gradient of some tensor.
    """

    def __init__(self, **constants: Any) -> None:
        self._readers: dict[str, Reader] = {}
        self.trained: set[str] = set()
        self.lossy: set[str] = set()
        self.constant = [
            name
            for name, value in constants.items()
            if any(tensor.requires_grad for tensor in tensors_in(value))
        ]

    def read(self, name: str, argument: Any, reader: Reader) -> dict[str, Tensor]:
        """Return an argument's inputs, detached."""
        parts = argument.values() if isinstance(argument, Mapping) else [argument]
        if any(callable(part) or list(tensors_in(part)) for part in parts):
            self._readers[name] = reader
        return {key: values.detach() for key, values in self._followed(name, reader).items()}

    def look_again(self) -> None:
        """Find the arguments that have come to require a gradient."""
        for name in self._readers.keys() - self.trained:
            self._followed(name, self._readers[name])

    def again(self) -> dict[str, Tensor]:
        """Return the inputs from the `trained` arguments as they are now, with their graphs."""
        found = (self._followed(name, self._readers[name]) for name in sorted(self.trained))
        return {key: values for inputs in found for key, values in inputs.items()}

    def _followed(self, name: str, reader: Reader) -> dict[str, Tensor]:
        with torch.inference_mode(False), torch.enable_grad(), Losses() as losses:
            inputs = reader()
        self.lossy = self.lossy - {name} | ({name} if losses.miss(inputs.values()) else set())
        if name in self.lossy or any(values.requires_grad for values in inputs.values()):
            self.trained.add(name)
        return inputs
