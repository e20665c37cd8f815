"""Record what torch's operators do to each entry of a few small tensors.

This is the one place that uses TorchDispatchMode, which torch documents but keeps private.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.utils._python_dispatch import TorchDispatchMode

from petsctorch.codegen.graph import Graph
from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.arrays import ARRAY_RULES
from petsctorch.codegen.tracing.calls import Untraceable, tensors_in, with_tensors
from petsctorch.codegen.tracing.elementwise import RULES, TO_BOOL, TO_INTEGER, Rule, wrapping

aten = torch.ops.aten

_MOST_ENTRIES = 1_000_000
_NARROW_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32

# These only move entries or fill in zeros, so they work on node numbers as they are.
_MOVES = {
    *("cat", "stack", "clone", "flip", "roll", "repeat", "tril", "triu", "diag_embed"),
    *("select_backward", "slice_backward", "diagonal_backward", "select_scatter", "slice_scatter"),
}
# These do too, and their later arguments are positions.
_SELECTIONS = {"index", "index_select", "gather"}
_SCATTERS = {"index_put", "_index_put_impl", "index_add", "scatter_add"}
# These read a shape and no value.
_FACTORIES = {
    *("zeros_like", "ones_like", "empty_like", "full_like", "is_same_size"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"),
}
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


class _Listener(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator imports the whole compiler, for seconds.


class Transcript(_Listener):
    """Lists operators with all that enters them from outside, even in branches not taken.

    Attributes:
        weights: The tensors from outside that require a gradient, by their ids.
    """

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Any] = []
        self.weights: dict[int, torch.Tensor] = {}
        # Holding each result keeps its id from being reused.
        self._results: dict[int, Any] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.note((func.__name__, args, list((kwargs or {}).items())))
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
            if value.requires_grad:
                self.weights[id(value)] = value
            self.note(value.detach().to_dense().double().cpu().numpy())
        else:
            self.entries.append(value.tobytes() if isinstance(value, np.ndarray) else repr(value))


class Recorder(_Listener):
    """While active, keeps beside each storage a twin that holds the node of every entry.

    Views and in-place writes then need no rules: a view of a tensor is that view of the twin.
    A tensor with no twin is a constant.

    Attributes:
        unknown: The operators whose later results have no rule, by the input that stands for them.
        obstacle: The first reason for giving up, even if the function caught the exception.
    """

    def __init__(self, graph: Graph, most_nodes: int) -> None:
        super().__init__()
        self._graph, self._most_nodes = graph, most_nodes
        self.unknown: dict[int, str] = {}
        self.obstacle: Untraceable | None = None
        # Holding the tensor keeps its storage's address from being reused.
        self._twins: dict[int, tuple[np.ndarray, torch.Tensor]] = {}
        self._stand_ins: dict[int, torch.Tensor] = {}

    def add_weight(self, weight: torch.Tensor) -> list[int]:
        """Follow this very tensor, but no other that shares its memory. Return its nodes."""
        if weight.layout != torch.strided or weight.is_complex():
            raise Untraceable("it has sparse or complex weights")
        if len(self._graph.nodes) + weight.numel() > self._most_nodes:
            raise Untraceable("it has too many weights")
        self._stand_ins[id(weight)] = copy = weight.detach().clone()
        nodes = list(map(self._graph.weight, copy.flatten().tolist()))
        self.assign(copy, np.reshape(nodes, copy.shape))
        return nodes

    def is_variable(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._stand_ins or self.is_traced(tensor)

    def is_traced(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and _storage(tensor) in self._twins

    def nodes(self, tensor: torch.Tensor) -> np.ndarray:
        """Return the node of each entry. For a traced tensor, this is a view of its twin."""
        if self.is_traced(tensor):
            twin = self._twins[_storage(tensor)][0][tensor.storage_offset() :]
            return as_strided(twin, tensor.shape, [twin.itemsize * s for s in tensor.stride()])
        if tensor.is_complex():
            raise Untraceable("it uses complex numbers")
        if tensor.numel() > _MOST_ENTRIES:
            raise Untraceable(f"it uses a tensor of {tensor.numel()} entries")
        entries = tensor.detach().to_dense().flatten().tolist()
        return np.array(list(map(self._graph.constant, entries)), np.int64).reshape(tensor.shape)

    def assign(self, tensor: torch.Tensor, nodes: np.ndarray) -> None:
        """Record that the entries of `tensor` now equal `nodes`."""
        if tensor.layout != torch.strided or tensor.is_complex():
            raise Untraceable("it computes a sparse or complex tensor")
        if not tensor.numel():
            return
        if not self.is_traced(tensor):
            count = tensor.untyped_storage().nbytes() // tensor.itemsize
            twin = np.empty(count, np.int64)
            if count != tensor.numel():
                twin = self.nodes(tensor.detach().as_strided((count,), (1,), 0))
            self._twins[_storage(tensor)] = (twin, tensor)
        self.nodes(tensor)[...] = nodes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._stand_ins:
            args, kwargs = with_tensors(lambda t: self._stand_ins.get(id(t), t), (args, kwargs))
        try:
            return self._recorded(func, args, kwargs or {})
        except Untraceable as obstacle:
            self.obstacle = self.obstacle or obstacle
            raise

    def _recorded(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.is_inference_mode_enabled():  # Only then do composite operators arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable("it draws random numbers, so two calls give different values")
        full_name = func.overloadpacket.__name__
        name = full_name.removesuffix("_")
        if name in _FACTORIES or not any(map(self.is_traced, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        if func.is_view or name in _VIEWS or torch.Tag.inplace_view in func.tags:
            result = func(*args, **kwargs)
            if all(self.is_traced(v) and v.dtype == args[0].dtype for v in tensors_in(result)):
                return result
            raise Untraceable(f"it uses {func}")
        if name.startswith("_foreach"):
            raise Untraceable(f"it uses {func}")
        # A constant that is written in place must be read first.
        is_overwritten = name != full_name and not self.is_traced(args[0])
        before = (args[0].clone(), *args[1:]) if is_overwritten else args
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor | tuple):
            raise Untraceable(f"it reads a value into Python, or uses {func}")
        first, *others = tensors_in(result)
        try:
            self.assign(first, self._derived(func, name, before, kwargs, first))
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            # The call itself worked, so it is the rule that doesn't fit these arguments.
            raise Untraceable(f"it uses {func} in an unusual way") from error
        for other in others:
            self.unknown[node := self._graph.input()] = str(func)
            self.assign(other, np.array(node))
        if len(self._graph.nodes) > self._most_nodes:
            raise Untraceable("it has too many operations")
        return result

    def _derived(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: torch.Tensor
    ) -> np.ndarray:
        if name == "_to_copy":
            name, args, kwargs = "copy", (None, args[0]), {}
        rule = RULES.get(name)
        if result.dtype == torch.bool:
            rule = TO_BOOL.get(name, rule)
        elif name == "copy" and args[1].is_floating_point() and not result.is_floating_point():
            rule = TO_INTEGER[name]
        if rule and result.dtype in _NARROW_INTEGERS:
            rule = wrapping(rule, torch.iinfo(result.dtype).min, 256**result.itemsize)
        if rule:
            return self._each(rule, *args, **kwargs)
        if name in ARRAY_RULES:
            terms = ARRAY_RULES[name](*with_tensors(self._terms, args), **kwargs)
            return np.array([term.node for term in np.ravel(terms)]).reshape(result.shape)
        if name in _MOVES:
            return func(*with_tensors(self._numbers, args), **kwargs).numpy()
        if name in _SELECTIONS:
            return func(self._numbers(args[0]), *self._positions(args[1:]), **kwargs).numpy()
        if "index_put" in name and self._fills_by_mask(*args):
            target, (mask,), value = args[:3]
            mask = mask.view(*mask.shape, *[1] * (target.ndim - mask.ndim))
            return self._each(Term.where, mask, value, target)
        if name in _SCATTERS and not kwargs:
            return self._scattered(name, *args)
        raise Untraceable(f"it uses {func}")

    def _numbers(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.nodes(tensor).copy())

    def _terms(self, tensor: torch.Tensor) -> np.ndarray:
        as_term: Callable[[np.ndarray], Any] = np.frompyfunc(lambda n: Term(self._graph, n), 1, 1)
        return np.asarray(as_term(self.nodes(tensor)), object)

    def _each(self, rule: Rule, *args: Any, **kwargs: Any) -> np.ndarray:
        graph = self._graph

        def spread(value: Any) -> Any:
            if isinstance(value, bool | int | float):
                return np.array(Term(graph, graph.constant(value)), object)
            return self._terms(value) if isinstance(value, torch.Tensor) else value

        def node_of(*given: Any) -> int:
            found = rule(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
            return found.node if isinstance(found, Term) else graph.constant(found)

        arrays = [spread(value) for value in (*args, *kwargs.values())]
        return np.array(np.frompyfunc(node_of, len(arrays), 1)(*arrays), np.int64)

    def _fills_by_mask(self, _: Any, indices: Any, value: Any, adding: bool = False) -> bool:
        """Recognise `y[y < 0] = 0`."""
        is_mask = len(indices) == 1 and self.is_traced(indices[0])
        return is_mask and indices[0].dtype == torch.bool and value.ndim == 0 and not adding

    def _positions(self, indices: Any) -> Any:
        if any(map(self.is_traced, tensors_in(indices))):
            raise Untraceable("it indexes by a computed value; torch.where can be compiled")
        return with_tensors(torch.Tensor.cpu, indices)

    def _scattered(self, name: str, target: torch.Tensor, *rest: Any) -> np.ndarray:
        """Write or add values at constant positions."""
        places = torch.arange(target.numel(), device="cpu").view(target.shape)
        if "index_put" in name:
            places = aten.index(places, self._positions(rest[0]))
            values, adding = self.nodes(rest[1]), len(rest) > 2 and rest[2]
        else:
            select = aten.index_select if name == "index_add" else aten.gather
            places = select(places, *self._positions(rest[:2]))
            values, adding = self.nodes(rest[2])[tuple(map(slice, places.shape))], True
        nodes = self.nodes(target).ravel().tolist()
        sources = np.broadcast_to(values, places.shape).ravel().tolist()
        for place, source in zip(places.flatten().tolist(), sources, strict=True):
            nodes[place] = self._graph.add(nodes[place], source) if adding else source
        return np.reshape(nodes, target.shape)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
