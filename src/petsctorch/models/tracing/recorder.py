"""Record what torch operators do to each entry of a few small tensors."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from petsctorch.models.tracing.elementwise import BOOLEAN_RULES, RULES
from petsctorch.models.tracing.expressions import ONE, ZERO, Expressions

aten = torch.ops.aten

# Numba's compile time grows faster than the code.
_MAX_NODES = 20_000
_MAX_ENTRIES = 100_000

# These only move entries or fill in zeros, so they work on node numbers as they are.
_MOVES = {
    *("cat", "stack", "clone", "flip", "roll", "repeat", "tril", "triu", "diag_embed"),
    *("select_backward", "slice_backward", "diagonal_backward", "select_scatter", "slice_scatter"),
}
# These do too, and their later arguments are positions.
_SELECTIONS = {"index", "index_select", "gather"}
# These read a shape and no value.
_FACTORIES = {
    *("zeros_like", "ones_like", "empty_like", "full_like", "is_same_size"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"),
}
# These hand values to other code without passing through an operator.
_EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"}


class Untraceable(Exception):
    """The function does something that has no scalar form here."""


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tensors(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Recorder(TorchDispatchMode):
    """While active, keeps beside each storage a twin that holds the node of every entry.

    Views and in-place writes then need no rules: a view of a tensor is that view of the twin.
    A tensor with no twin is a constant.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = Expressions()
        # Holding the tensor keeps its storage's address from being reused.
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator imports the whole compiler, for seconds.

    def nodes(self, value: Any) -> torch.Tensor:
        """Return the nodes of a tensor or a number, as an int64 tensor of the same shape."""
        if self.is_traced(value):
            twin = self._twins[_storage(value)][0]
            return twin.as_strided(value.shape, value.stride(), value.storage_offset())
        if isinstance(value, bool | int | float):
            return torch.tensor(self.graph.constant(value))
        if not isinstance(value, torch.Tensor) or value.is_complex():
            raise Untraceable(f"the argument {value!r} is not a real number")
        if value.numel() > _MAX_ENTRIES:
            raise Untraceable(f"it uses a tensor of {value.numel()} entries")
        numbers = [self.graph.constant(entry) for entry in value.flatten().tolist()]
        return torch.tensor(numbers, dtype=torch.int64).view(value.shape)

    def assign(self, tensor: torch.Tensor, nodes: torch.Tensor) -> None:
        """Record that the entries of `tensor` now equal `nodes`."""
        if not self.is_traced(tensor):
            count = tensor.untyped_storage().nbytes() // tensor.itemsize
            whole = tensor.detach().as_strided((count,), (1,), 0)
            twin = torch.empty(count, dtype=torch.int64)
            if count != tensor.numel():
                twin = self.nodes(whole)
            self._twins[_storage(tensor)] = (twin, tensor)
        self.nodes(tensor).copy_(nodes.clone())

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and _storage(value) in self._twins

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        reshapes = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        if reshapes or name in _FACTORIES or not any(map(self.is_traced, _tensors(args, kwargs))):
            return func(*args, **kwargs)
        # A constant that is written in place must be read first.
        before = (args[0].clone(), *args[1:]) if self._is_constant_target(func, args) else args
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            raise Untraceable(f"it reads a value into Python, or uses {func}")
        try:
            self.assign(result, self._derive(func, name, before, kwargs, result))
        except (TypeError, RuntimeError, IndexError) as error:
            # The call itself worked, so it is the rule that doesn't fit these arguments.
            raise Untraceable(f"it uses {func} in an unusual way") from error
        if len(self.graph) > _MAX_NODES:
            raise Untraceable(f"it and its Jacobian have over {_MAX_NODES} operations")
        return result

    def _is_constant_target(self, func: Any, args: Any) -> bool:
        return func._schema.is_mutable and not self.is_traced(args[0])

    def _derive(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: torch.Tensor
    ) -> torch.Tensor:
        is_bool = result.dtype == torch.bool
        if name == "_to_copy":
            name, args, kwargs = "copy", (ZERO, args[0]), {}
        if name == "copy" and args[1].is_floating_point() and not result.is_floating_point():
            raise Untraceable(f"it converts to {result.dtype}")
        rule = (is_bool and BOOLEAN_RULES.get(name)) or RULES.get(name)
        if rule and kwargs.keys() <= {"alpha"}:
            return self._each(functools.partial(rule, self.graph), *args, *kwargs.values())
        if name in _MOVES:
            return func(*tree_map_only(torch.Tensor, self.nodes, args), **kwargs)
        if name in _SELECTIONS:
            return func(self.nodes(args[0]), *self._positions(args[1:]), **kwargs)
        if "index_put" in name and self._fills_by_mask(*args):
            target, (mask,), value = args[:3]
            masks = self.nodes(mask).view(*mask.shape, *[1] * (target.ndim - mask.ndim))
            return self._combine(self.graph.choose, masks, self.nodes(value), self.nodes(target))
        if name in ("index_put", "_index_put_impl", "index_add", "scatter_add") and not kwargs:
            return self._scattered(name, *args)
        if name in ("sum", "mean", "prod"):
            return self._reduced(name, self.nodes(args[0]), *args[1:2]).view(result.shape)
        if name == "linalg_vector_norm" and args[1:2] in ((), (2,)):
            squares = self._each(self.graph.multiply, args[0], args[0])
            total = self._reduced("sum", squares, *args[2:3]).view(result.shape)
            return self._combine(functools.partial(RULES["sqrt"], self.graph), total)
        if name in ("cumsum", "cumprod"):
            rule = self.graph.add if name == "cumsum" else self.graph.multiply
            terms = self.nodes(args[0]).unbind(args[1])
            running = itertools.accumulate(terms, functools.partial(self._combine, rule))
            return torch.stack(list(running), args[1])
        if name in ("mm", "bmm", "mv", "dot"):
            return self._product(*args).view(result.shape)
        if name == "addmm" and not kwargs:
            return self._combine(self.graph.add, self.nodes(args[0]), self._product(*args[1:]))
        raise Untraceable(f"it uses {func}")

    def _fills_by_mask(self, _: Any, indices: Any, value: Any, adding: bool = False) -> bool:
        """Recognise `y[y < 0] = 0`."""
        is_mask = len(indices) == 1 and self.is_traced(indices[0])
        return is_mask and indices[0].dtype == torch.bool and value.ndim == 0 and not adding

    def _positions(self, indices: Any) -> Any:
        if any(map(self.is_traced, _tensors(indices))):
            raise Untraceable("it indexes by a computed value; torch.where can be compiled")
        return indices

    def _each(self, rule: Callable[..., int], *values: Any) -> torch.Tensor:
        return self._combine(rule, *(v if v is None else self.nodes(v) for v in values))

    @staticmethod
    def _combine(rule: Callable[..., int], *nodes: torch.Tensor | None) -> torch.Tensor:
        arrays = [operand if operand is None else operand.numpy() for operand in nodes]
        return torch.tensor(np.array(np.frompyfunc(rule, len(arrays), 1)(*arrays), np.int64))

    def _fold_last_axis(self, rule: Callable[..., int], first: int, nodes: torch.Tensor) -> Any:
        total = torch.full(nodes.shape[:-1], first)
        for term in nodes.unbind(-1):
            total = self._combine(rule, total, term)
        return total

    def _reduced(self, name: str, nodes: torch.Tensor, axes: Any = None) -> torch.Tensor:
        nodes = torch.atleast_1d(nodes)
        axes = [axes] if isinstance(axes, int) else list(axes or range(nodes.ndim))
        count = math.prod(nodes.shape[axis] for axis in axes)
        terms = nodes.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
        if name == "prod":
            return self._fold_last_axis(self.graph.multiply, ONE, terms)
        total = self._fold_last_axis(self.graph.add, ZERO, terms)
        return self._combine(self.graph.divide, total, self.nodes(count if name == "mean" else 1))

    def _product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_2d(self.nodes(left))
        columns = self.nodes(right).mT if right.ndim > 1 else self.nodes(right)[None]
        terms = self._combine(self.graph.multiply, rows.unsqueeze(-2), columns.unsqueeze(-3))
        return self._fold_last_axis(self.graph.add, ZERO, terms)

    def _scattered(self, name: str, target: torch.Tensor, *rest: Any) -> torch.Tensor:
        """Write or add values at constant positions, as the gradient of a selection does."""
        places = torch.arange(target.numel()).view(target.shape)
        if "index_put" in name:
            places = aten.index(places, self._positions(rest[0]))
            values, adding = rest[1], len(rest) > 2 and rest[2]
        else:
            select = aten.index_select if name == "index_add" else aten.gather
            places = select(places, *self._positions(rest[:2]))
            values, adding = rest[2], True
        nodes = self.nodes(target).flatten().tolist()
        sources = self.nodes(values).expand(places.shape).flatten().tolist()
        for place, source in zip(places.flatten().tolist(), sources, strict=True):
            nodes[place] = self.graph.add(nodes[place], source) if adding else source
        return torch.tensor(nodes).view(target.shape)


class NoExport(TorchFunctionMode):
    """Refuses to let traced values leave torch: they would come back as one cell's constants."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS and self._recorder.is_traced(args[0]):
            raise TypeError(
                "the reaction passes its arguments to NumPy or into a list, where they have no "
                "derivative; use torch's functions, and torch.as_tensor on constant arrays"
            )
        return func(*args, **kwargs or {})
