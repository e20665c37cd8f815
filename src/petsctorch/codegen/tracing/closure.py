"""Notice that a value which a function closes over has changed, without tracing it again."""

from typing import Any

import torch

from petsctorch.codegen.tracing.trace import Function, Tensors, pairs


class Closure:
    """What a function, as `trace` takes it, does to the first cell of `examples`."""

    def __init__(self, function: Function, examples: Tensors) -> None:
        self._function = function
        self._cell = pairs(examples)
        self._entries = self._transcript()

    def has_changed(self) -> bool:
        return self._transcript() != self._entries

    def _transcript(self) -> list[Any]:
        from petsctorch.codegen.tracing.recorder import Transcript  # `trace` has found it.

        inputs = {name: tensor.clone() for name, tensor in self._cell.items()}
        with torch.no_grad(), Transcript() as transcript:
            results = self._function(inputs)
        return [
            *transcript.entries,
            *(result.detach().cpu().numpy().tobytes() for result in results),
        ]
