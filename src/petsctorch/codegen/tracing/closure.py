"""Notice that a value which a function closes over has changed, without tracing it again."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from petsctorch.codegen.tracing.trace import Function, Tensors


class _Transcript(TorchFunctionMode):
    """Lists torch calls with all that enters them from outside, even in branches not taken."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Any] = []
        # Holding each result keeps its id from being reused.
        self._results: dict[int, Any] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.note((getattr(func, "__name__", None), args, list((kwargs or {}).items())))
        result = func(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else (result,):
            self._results.setdefault(id(each), (len(self._results), each))
        return result

    def note(self, value: Any) -> None:
        if isinstance(value, tuple | list):
            for each in value:
                self.note(each)
        elif isinstance(value, torch.Tensor) and id(value) in self._results:
            self.entries.append(self._results[id(value)][0])
        elif isinstance(value, torch.Tensor):
            self.note(value.detach().to_dense().double().cpu().numpy())
        else:
            self.entries.append(value.tobytes() if isinstance(value, np.ndarray) else repr(value))


class Closure:
    """What a function, as `trace` takes it, does to the first cell of `examples`."""

    def __init__(self, function: Function, examples: Tensors) -> None:
        self._function = function
        self._cell = {name: tensor[:1].clone() for name, tensor in examples.items()}
        self._entries = self._transcript()

    def has_changed(self) -> bool:
        return self._transcript() != self._entries

    def _transcript(self) -> list[Any]:
        inputs = {name: tensor.clone() for name, tensor in self._cell.items()}
        with torch.no_grad(), _Transcript() as transcript:
            results = self._function(inputs)
        return [
            *transcript.entries,
            *(result.detach().cpu().numpy().tobytes() for result in results),
        ]
