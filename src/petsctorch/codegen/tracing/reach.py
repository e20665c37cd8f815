"""A cheap proof that nothing within a function's reach has changed.

It covers plain functions that use only numbers, containers, small arrays, other such functions, and
torch, NumPy and math. That is most, and spares them a call under torch's dispatch mode.
"""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_PLAIN = (int, float, complex, bool, str, type(None), torch.dtype, range, np.float64, np.int64)
_LIBRARIES = {"torch", "math", "numpy", "torch.nn.functional"}
_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "isinstance", "len"),
    *("list", "map", "max", "min", "pow", "range", "reversed", "round", "sum", "tuple", "zip"),
}
# Through these a function could reach anything, or what a library keeps.
_OPAQUE = ("IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR", "LOAD_NAME", "LOAD_BUILD_CLASS")
_STATEFUL = ("__", "rand", "load", "fromfile", "genfromtxt", "memmap", "get_", "is_grad")
_MOST_VALUES, _MOST_ENTRIES = 500, 4096


class _OutOfSight(Exception):
    pass


def fingerprint(function: object) -> list[object] | None:
    """Return what equals an earlier result only if the function would do the same; or None."""
    found: list[object] = [torch.get_default_dtype()]
    try:
        _note(function, found, {})
    except (_OutOfSight, ValueError):  # A closure's cell may be empty.
        return None
    return found


def _note(value: Any, found: list[object], seen: dict[int, int]) -> None:
    kind = type(value)
    if len(found) > _MOST_VALUES:
        raise _OutOfSight
    if kind in _PLAIN:
        found.append((kind, repr(value)))
    elif kind is types.ModuleType and value.__name__ in _LIBRARIES:
        found.append(value)
    elif kind is np.ndarray and value.size <= _MOST_ENTRIES and value.dtype != object:
        found.append((value.dtype, value.shape, value.tobytes()))
    elif kind in (torch.Tensor, torch.nn.Parameter) and _is_small(value):
        # Gradients go to the very tensor, which a trace holds.
        found.append((id(value), value.requires_grad))
        _note(value.detach().numpy(), found, seen)
    elif id(value) in seen:
        found.append(seen[id(value)])
    else:
        seen[id(value)] = len(found)
        found.append(value.__code__ if kind is types.FunctionType else kind)
        for part in _parts(value):
            _note(part, found, seen)
        found.append(None)


def _is_small(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype != torch.bfloat16
    return (
        is_plain and not (tensor.is_conj() or tensor.is_neg()) and tensor.numel() <= _MOST_ENTRIES
    )


def _parts(value: Any) -> Iterator[object]:
    kind = type(value)
    if kind in (tuple, list):
        yield from value
    elif kind is dict:
        yield from (*value, *value.values())
    elif kind is functools.partial:
        yield from (value.func, *value.args, value.keywords)
    elif kind is types.FunctionType and not vars(value):
        yield from (value.__defaults__, value.__kwdefaults__)
        yield from (cell.cell_contents for cell in value.__closure__ or ())
        for name in _globals_of(value.__code__):
            if name not in value.__globals__ and name not in _BUILTINS:
                raise _OutOfSight
            yield value.__globals__.get(name)
    else:
        raise _OutOfSight


@functools.lru_cache(256)
def _globals_of(code: types.CodeType) -> tuple[str, ...]:
    steps = list(dis.get_instructions(code))
    if any(step.opname in _OPAQUE for step in steps) or any(
        name.startswith(_STATEFUL) for name in code.co_names
    ):
        return ("the whole program",)
    inner = (_globals_of(each) for each in code.co_consts if isinstance(each, types.CodeType))
    own = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return tuple(sorted(own.union(*inner)))
