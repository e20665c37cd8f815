"""Triton's interpreter cannot call CUDA's mathematical library, so NumPy stands in for it."""

import math
from unittest import mock

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

_FUNCTIONS = {
    **{
        name: getattr(np, name)
        for name in ("expm1", "log1p", "tan", "sinh", "cosh", "tanh", "fmod")
    },
    **{
        f"a{n}": getattr(np, f"arc{n}")
        for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    "pow": np.power,
    "erfc": np.vectorize(math.erfc),
}


def _on_tensors(function):
    def interpreted(first, *others):
        data = function(first.handle.data, *(other.handle.data for other in others))
        return tl.tensor(TensorHandle(data, first.handle.dtype), first.type)

    return interpreted


def interpreting_libdevice():
    return mock.patch.multiple(libdevice, **{k: _on_tensors(f) for k, f in _FUNCTIONS.items()})
