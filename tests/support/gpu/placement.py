"""Follow which tensors would be on a GPU, to find code that mixes them with the host's.

All memory is the host's, but tensors that were asked for on "cuda" say that they are there. As
with a real device, NumPy and kernels refuse the wrong kind, and so does arithmetic on both.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from petsctorch.codegen.triton.launch import Kernel
from petsctorch.codegen.triton.replay import Replayer
from petsctorch.kernels import interception

_ANSWERS = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_MAY_MIX = {"copy_", "to", "expand_as", "view_as"}


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_placed(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def _destination(value):
    """Return True for a GPU, False for the host, and None for what names no device."""
    if isinstance(value, torch.Tensor):
        return _is_placed(value)
    return torch.device(value).type == "cuda" if isinstance(value, str | torch.device) else None


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ in _ANSWERS and _is_placed(args[0]):
            return _ANSWERS[function.__self__.__name__]
        inputs = _tensors((args, kwargs))
        placed = any(map(_is_placed, inputs))
        wanted = False if name == "cpu" else _destination(kwargs.get("device"))
        if name == "to" and len(args) > 1 and _destination(args[1]) is not None:
            wanted = _destination(args[1])
            args = (args[0], args[1] if isinstance(args[1], torch.Tensor) else "cpu", *args[2:])
        if wanted and "device" in kwargs:
            kwargs["device"] = "cpu"
        if placed and name not in _MAY_MIX:
            self._require_one_device(name, args, inputs)

        result = function(*args, **kwargs)
        if name in ("to", "cpu") and wanted not in (None, _is_placed(args[0])):
            result = result.clone()
        if placed if wanted is None else wanted:
            given = {id(tensor.untyped_storage()) for tensor in inputs}
            for tensor in _tensors(result):
                if id(tensor.untyped_storage()) not in given:
                    tensor.untyped_storage().on_device = True
        return result

    @staticmethod
    def _require_one_device(name, args, inputs):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a CUDA tensor"
        if name in ("__getitem__", "__setitem__"):
            indices = _tensors(args[1])
            # Indices may lie on the host, and a slice takes values from anywhere.
            exempt = inputs if not indices else indices if _is_placed(args[0]) else []
            inputs = [tensor for tensor in inputs if not any(tensor is e for e in exempt)]
        mixed = any(tensor.ndim and not _is_placed(tensor) for tensor in inputs)
        assert not mixed, f"{name} is given tensors on both the host and the device"


@contextlib.contextmanager
def following_devices():
    run = Kernel.run

    def on_device(kernel, programs, arguments, constants):
        assert all(map(_is_placed, _tensors(arguments))), "a kernel is given a host tensor"
        with torch._C.DisableTorchFunction():
            run(kernel, programs, arguments, constants)

    with (
        _Placement(),
        mock.patch.object(Kernel, "run", on_device),
        mock.patch.object(Replayer, "run", lambda _, launches, *rest: launches()),
        # Calls would hide from this mode inside their torch operators.
        mock.patch.object(interception, "_has_torch_function", lambda _: False),
    ):
        yield
