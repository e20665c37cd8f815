"""Join the result of a solve to autograd's graph."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from petsctorch.bridge.mpi_thread import calls_mpi
from petsctorch.models.gradients.problem import Problem


class Record(Protocol):
    """What a solve has kept for its backward pass."""

    problem: Problem

    def gradients(self, by_result: Tensor) -> list[Tensor]:
        """Return one for each of the problem's `tensors`. Collective."""


@calls_mpi
class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: Record, results: list[Tensor], anchor: Tensor, *_: Tensor) -> Any:
        ctx.record = weakref.ref(record)
        ctx.save_for_backward(anchor)
        return results.pop()

    @staticmethod
    def backward(ctx: Any, by_result: Tensor) -> Any:
        _ = ctx.saved_tensors  # This raises torch's own error if the graph was freed.
        record = ctx.record()
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{record.problem.caller} has no second derivative; leave out create_graph"
            )
        return None, None, None, *record.gradients(by_result)


def followed(record: Record, result: Tensor) -> Tensor:
    """Return `result`, with a backward pass on every rank, whichever of them want a gradient."""
    anchor = torch.zeros((), requires_grad=True)
    # Packed with a saved tensor, the record lasts just as long as torch keeps those.
    with saved_tensors_hooks(_Packing(record), lambda packed: packed[0]):
        return _Solve.apply(record, [result], anchor, *record.problem.tensors)


class _Packing:
    """torch keeps its hooks longer than what they have packed."""

    def __init__(self, record: Record) -> None:
        self._record = weakref.ref(record)

    def __call__(self, tensor: Tensor) -> tuple[Tensor, Record | None]:
        return tensor.detach(), self._record()
