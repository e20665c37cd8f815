"""The tensors that a function closes over and that require a gradient, as a Module's weights do."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from petsctorch.codegen.tracing.calls import NoExport, tensors_in, with_tensors


@dataclass(frozen=True, eq=False)
class Weights:
    """A traced function's weights.

    Attributes:
        tensors: The user's own tensors, which need not be leaves.
        nodes: Those of all their entries, one tensor after another.
        obstacle: If not empty, why they are plain constants in the graph, and have no `nodes`.
    """

    tensors: tuple[torch.Tensor, ...] = ()
    nodes: tuple[int, ...] = ()
    obstacle: str = ""

    def split(self, gradient: torch.Tensor) -> list[torch.Tensor]:
        """Return a vector with an entry for each of `nodes` as tensors like `tensors`."""
        parts = gradient.split([tensor.numel() for tensor in self.tensors])
        return [p.view(t.shape).to(t) for p, t in zip(parts, self.tensors, strict=True)]


def weights_of(call: Callable[[], object]) -> tuple[torch.Tensor, ...]:
    """Return the weights that `call()` uses, in order of first use. It is called twice."""
    from petsctorch.codegen.tracing.recorder import Transcript

    def seen() -> dict[int, torch.Tensor]:
        def shown(tensor: torch.Tensor) -> bool:
            tensor.detach()  # `tolist` and its like call no operator of their own.
            return False

        transcript = Transcript()
        with torch.inference_mode(False), torch.no_grad(), NoExport(shown), transcript:
            call()
        return transcript.weights

    first = seen()
    # What the call makes for itself, as to take a gradient of its own, differs the second time.
    return tuple(tensor for key, tensor in seen().items() if key in first) if first else ()


def described(weight: torch.Tensor) -> str:
    """Name a weight in a message, though it has no name."""
    kind = "Parameter" if isinstance(weight, torch.nn.Parameter) else "tensor"
    return f"a {kind} of shape {tuple(weight.shape)} that the function closes over"


def by_description(weights: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {described(weight): weight for weight in weights}


class Watcher(TorchFunctionMode):
    """Finds the weights of an eager function, which may use some only in a few of its calls."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    @property
    def weights(self) -> list[torch.Tensor]:
        """What the calls computed has gone by now."""
        return list(self._seen.values())

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if tensor.requires_grad:
                self._seen[id(tensor)] = tensor
        return func(*args, **kwargs or {})


class Losses(Watcher):
    """Finds the weights that a call only compares or reads as numbers. `detach` is no mistake."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("detach", "__get__") or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def miss(self, results: Iterable[torch.Tensor]) -> bool:
        """Say whether the call used a weight that the graphs of its `results` do not reach."""
        with torch.inference_mode(False), torch.enable_grad():
            used = {get_gradient_edge(weight).node for weight in self.weights}
            return bool(used.difference(*(nodes_of(each) for each in results)))


def nodes_of(value: torch.Tensor) -> Iterator[Node]:
    """Yield the nodes of autograd's graph behind `value`."""
    seen, waiting = set(), [get_gradient_edge(value).node if value.requires_grad else None]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += (each for each, _ in node.next_functions)


def is_stale(value: torch.Tensor) -> bool:
    """Say whether a leaf that `value` was computed from has changed since this was first asked."""
    found = False
    node: Any  # torch's annotations lack `variable`, and take `metadata` for a method.
    for node in nodes_of(value):
        leaves = [each.variable for each, _ in node.next_functions if hasattr(each, "variable")]
        if versions := [leaf._version for leaf in leaves]:
            found |= node.metadata.setdefault("petsctorch", versions) != versions
    return found


class StandIns(TorchFunctionMode):
    """While active, an eager function sees copies in place of its weights.

    So autograd stops at each weight, even at one that was computed from another, and calls none of
    the user's hooks. Make it with autograd enabled, and enter it after `Unbroken`.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._weights = list(weights)
        self.leaves = [weight.detach().clone().requires_grad_() for weight in weights]
        # `Unbroken` follows only what has been computed.
        self._copies = {id(w): leaf.clone() for w, leaf in zip(weights, self.leaves, strict=True)}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = with_tensors(lambda t: self._copies.get(id(t), t), (args, kwargs or {}))
        return func(*args, **kwargs)

    def gradients(
        self, total: torch.Tensor, others: Sequence[torch.Tensor] = ()
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Return a scalar's gradients by `others`, and by all the weights' entries as one vector.

        Call it outside the mode. The graph is kept.
        """
        # A custom autograd Function or a scripted Module takes its arguments past the mode.
        inputs, count = [*others, *self.leaves, *self._weights], len(self._weights)
        if total.requires_grad and inputs:
            with contextlib.ExitStack() as stack:
                for weight in self._weights:  # One that was computed from another ends the way.
                    if weight.grad_fn is not None:
                        stop = partial(_stopped, weight.output_nr)
                        stack.enter_context(weight.grad_fn.register_prehook(stop))
                found = torch.autograd.grad(
                    total, inputs, retain_graph=True, materialize_grads=True
                )
        else:
            found = tuple(map(torch.zeros_like, inputs))
        own = [each.detach().to_dense().flatten().to(total) for each in found[len(others) :]]
        empty = total.new_zeros(0)
        by_weights = torch.cat([empty, *own[:count]]) + torch.cat([empty, *own[count:]])
        return [each.detach() for each in found[: len(others)]], by_weights


def _stopped(
    output: int, by_outputs: Sequence[torch.Tensor | None]
) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if at == output else each for at, each in enumerate(by_outputs))
