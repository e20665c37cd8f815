"""Tell whether a call may skip torch's dispatcher, which costs more than a small batch does.

The private parts of torch that the functions use are all here.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_keys,
    _has_torch_function,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

# Tensors with these keys are not simply the numbers at their address.
_SPECIAL_KEYS = 0
for _name in ("Python", "Conjugate", "Negative", "ZeroTensor", "Batched", "Functionalize"):
    _key: Any = torch._C._parse_dispatch_key(_name)
    _SPECIAL_KEYS |= torch._C.DispatchKeySet(_key).raw_repr()


def is_intercepted(tensors: Sequence[Any]) -> bool:
    """Return whether a transform, a mode, a tracer or a subclass wants to see the call."""
    return bool(
        _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _has_torch_function(tensors)
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def are_ordinary(tensors: Sequence[Any]) -> bool:
    """Return whether these tensors hold plain numbers, and autograd need not record their use."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            return False
        if _dispatch_keys(tensor).raw_repr() & _SPECIAL_KEYS:
            return False
    return not need_gradients(tensors)


def need_gradients(tensors: Sequence[Any]) -> bool:
    for tensor in tensors:
        if getattr(tensor, "requires_grad", False):
            return torch.is_grad_enabled()
    return False


def describe(tensors: Sequence[Any]) -> Hashable:
    """Return all that a call can depend on, but for addresses and values. None if not dense."""
    try:
        return tuple(
            [
                (t.shape, t.stride(), t.dtype, t.device, _dispatch_keys(t).raw_repr())
                for t in tensors
            ]
        )
    except (AttributeError, TypeError, RuntimeError):
        return None


def needs_plain_derivatives() -> bool:
    """A registered operator has no forward mode, and torch.func cannot use its backward."""
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(
        transform.key() == torch._C._functorch.TransformType.Grad for transform in transforms
    )
