"""Tell whether a call may skip torch's dispatcher, which costs more than a small batch does.

The private parts of torch that the kernels use are all here. If a version of torch lacks one,
every question gets the cautious answer, and calls take torch's public, slower routes.
"""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function as _has_torch_function

_PRIVATE_NAMES = (
    "_C._are_functorch_transforms_active",
    "_C._dispatch_keys",
    "_C._functorch.CInterpreter.key",
    "_C._functorch.TransformType.Grad",
    "_C._functorch.get_interpreter_stack",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "autograd.forward_ad._current_level",
)


def _special_keys() -> int | None:
    """Return the keys of tensors that are not simply the numbers at their address, as bits."""
    try:
        attrgetter(*_PRIVATE_NAMES)(torch)
        bits = 0
        for name in ("Python", "Conjugate", "Negative", "ZeroTensor", "Batched", "Functionalize"):
            key: Any = _C._parse_dispatch_key(name)
            bits |= _C.DispatchKeySet(key).raw_repr()
    except (AttributeError, TypeError):
        return None
    return bits


# None if torch lacks any of the private parts.
_SPECIAL_KEYS = _special_keys()


def is_intercepted(tensors: Sequence[Any]) -> bool:
    """Return whether a transform, a mode, a tracer or a subclass wants to see the call."""
    return bool(
        _SPECIAL_KEYS is None
        or _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or _has_torch_function(tensors)
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def are_ordinary(tensors: Sequence[Any]) -> bool:
    """Return whether these tensors hold plain numbers, and autograd need not record their use."""
    for tensor in tensors:
        if _SPECIAL_KEYS is None or not isinstance(tensor, Tensor) or tensor.is_meta:
            return False
        if _C._dispatch_keys(tensor).raw_repr() & _SPECIAL_KEYS:
            return False
    return not need_gradients(tensors)


def need_gradients(tensors: Sequence[Any]) -> bool:
    for tensor in tensors:
        if getattr(tensor, "requires_grad", False):
            return torch.is_grad_enabled()
    return False


def describe(tensors: Sequence[Any]) -> Hashable:
    """Return all that a call can depend on, but for addresses and values, or else None."""
    if _SPECIAL_KEYS is None:
        return None
    described: tuple[Any, ...] = ()
    try:
        for t in tensors:
            described += (t.shape, t.stride(), t.dtype, t.device, _C._dispatch_keys(t).raw_repr())
    except (AttributeError, TypeError, RuntimeError):  # It is not a dense tensor.
        return None
    return described


def needs_plain_derivatives() -> bool:
    """A registered operator has no forward mode, and torch.func cannot use its backward."""
    if _SPECIAL_KEYS is None or forward_ad._current_level >= 0:
        return True
    transforms = _C._functorch.get_interpreter_stack() or ()
    return any(transform.key() == _C._functorch.TransformType.Grad for transform in transforms)
