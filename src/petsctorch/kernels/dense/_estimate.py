"""Tell what a call will need before making it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from petsctorch.kernels.dense._protocol import NeedsScratch
from petsctorch.kernels.dense._routine import Routine, rehearsal
from petsctorch.kernels.results import distinct_bytes, may_overlap, require_fit


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that one call holds at its peak."""

    inputs: int
    output: int
    workspace: int
    hidden_copies: int

    @property
    def total(self) -> int:
        return self.inputs + self.output + self.workspace + self.hidden_copies


def estimate_memory(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> MemoryEstimate:
    """Return the memory of `function(*args, **kwargs)`, for a function of this library.

    Nothing is computed or allocated. Tensors on the "meta" device stand for CPU tensors.
    """
    named = function.func if isinstance(function, partial) else function
    if not str(getattr(named, "__module__", "")).startswith(f"{__package__}."):
        raise TypeError(f"estimate_memory takes a function of petsctorch.kernels, not {function!r}")
    calls: list[_Rehearsal] = []

    def rehearse(routine: Routine, tensors: Sequence[Tensor], out: Sequence[Any]) -> list[Tensor]:
        calls.append(_Rehearsal(routine, tensors, out))
        return calls[0].values

    token = rehearsal.set(rehearse)
    try:
        returned = function(*args, **kwargs)
    finally:
        rehearsal.reset(token)
    return calls[0].estimate(len(returned) if isinstance(returned, tuple) else 1)


class _Rehearsal:
    """The steps of `Routine._compute`, with results that hold no memory."""

    def __init__(self, routine: Routine, tensors: Sequence[Tensor], out: Sequence[Any]) -> None:
        self._routine = routine
        self._tensors = tensors
        self._copies = 0
        self._sizes = []
        self.values = []
        for place, result in enumerate(routine.results(*tensors)):
            value = result.empty(torch.empty(0, device="meta"))
            self._sizes.append(value.nbytes)
            if place < len(out):
                require_fit(routine.name, out[place], result, tensors[0], resize=False)
                if any(may_overlap(out[place], tensor) for tensor in tensors):
                    self._sizes[place] = 0
                if not routine.can_write(place, out[place], tensors):
                    self._copies += value.nbytes
                elif out[place].numel():
                    value = out[place]
            self.values.append(value)

    def estimate(self, returned: int) -> MemoryEstimate:
        """Count the first `returned` results as output, and the others as workspace."""
        tensors, like = self._tensors, self._tensors[0]
        stand_in = torch.empty(0, dtype=like.dtype) if like.is_meta else like
        kernel = self._routine.kernel(stand_in, self._routine.size(*tensors))
        workspace = copies = 0
        if isinstance(kernel, NeedsScratch) and self.values[0].numel():
            workspace, copies = kernel.scratch(*tensors, *self.values)
        return MemoryEstimate(
            inputs=sum({id(tensor): distinct_bytes(tensor) for tensor in tensors}.values()),
            output=sum(self._sizes[:returned]),
            workspace=workspace + sum(self._sizes[returned:]),
            hidden_copies=copies + self._copies,
        )
