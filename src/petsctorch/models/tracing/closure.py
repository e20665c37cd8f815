"""Notice that a value which a function closes over has changed, without tracing it again."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from petsctorch.models.pointwise import Inputs, Pointwise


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
            self.note(value.detach().to_dense().double().numpy(force=True))
        else:
            self.entries.append(value.tobytes() if isinstance(value, np.ndarray) else repr(value))


class Closure:
    """What a function does to one fixed cell."""

    def __init__(self, function: Pointwise, y: torch.Tensor, time: float, inputs: Inputs) -> None:
        """`y` and `inputs` have a row for each cell, and the first is copied."""
        self._function = function
        self._y = y[:1].to(torch.float64, copy=True)
        self._t = self._y.new_full((1,), time)
        self._inputs = {name: value[:1].clone() for name, value in inputs.items()}
        self._entries = self._transcript()

    def has_changed(self) -> bool:
        return self._transcript() != self._entries

    def _transcript(self) -> list[Any]:
        inputs = {name: value.clone() for name, value in self._inputs.items()}
        with torch.no_grad(), _Transcript() as transcript:
            rates = self._function.rates(self._y, self._t.clone(), inputs)
        return [*transcript.entries, rates.numpy().tobytes()]
