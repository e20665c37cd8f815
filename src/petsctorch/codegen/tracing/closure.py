"""Notice that a value which a function closes over has changed, without tracing it again."""

from typing import Any

import torch

from petsctorch.codegen.tracing.reach import fingerprint
from petsctorch.codegen.tracing.trace import Function, Tensors, pairs


class Closure:
    """What a function, as `trace` takes it, does to the first cell of `examples`.

    Args:
        source: The user's own function, if that is all that may change in `function`.
    """

    def __init__(self, function: Function, examples: Tensors, source: object = None) -> None:
        self._function, self._source = function, source
        self._cell = pairs(examples)
        # Holding the weights keeps their ids from being reused.
        self._entries, self._weights = self._transcript()
        self._print = None if source is None else fingerprint(source)

    def has_changed(self) -> bool:
        if self._print is not None and fingerprint(self._source) == self._print:
            return False
        return self._transcript()[0] != self._entries

    def _transcript(self) -> tuple[list[Any], list[torch.Tensor]]:
        from petsctorch.codegen.tracing.recorder import Transcript  # `trace` has found it.

        inputs = {name: tensor.clone() for name, tensor in self._cell.items()}
        with torch.no_grad(), Transcript() as transcript:
            results = self._function(inputs)
        values = [result.detach().cpu().numpy().tobytes() for result in results]
        own = set(map(id, inputs.values()))
        weights = {key: each for key, each in transcript.weights.items() if key not in own}
        return [*transcript.entries, *weights, *values], list(weights.values())
