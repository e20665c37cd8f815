"""Follow which tensors would be on a GPU: to find code that mixes them with the host's, to count
launches and waits, and to replay a CUDA graph as a GPU would.

All memory is the host's, but tensors that were asked for on "cuda" say that they are there. As
with a real device, NumPy and kernels refuse the wrong kind, and so does arithmetic on both.
"""

import contextlib
import functools
import sys
from collections import Counter
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from petsctorch.codegen.backends import forced
from petsctorch.codegen.triton import launch, replay
from petsctorch.kernels import interception

DEVICE = torch.device("cuda", 0)
_ANSWERS = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_MAY_MIX = {"copy_", "to", "expand_as", "view_as", "grad", "backward"}
# These take a host tensor with no axes for a number. Others, such as stack, do not.
_TAKE_NUMBERS = {"add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "pow", "rpow", "where"}
_TAKE_NUMBERS |= {"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "maximum", "minimum"}
_TAKE_NUMBERS |= {"fill", "masked_fill", "getitem", "setitem"}
_NO_WORK = ("empty", "new_empty", "lift_fresh", "_unsafe_view", "is_same_size", "set_", "resize_")
# The host needs their results, or the sizes of those.
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_linalg_check_errors"}
_WAITING |= {"repeat_interleave", "_unique2", "unique_consecutive", "bincount", "allclose"}


def _tensors(values):
    found = []
    for value in values if isinstance(values, list | tuple) else (values,):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _is_placed(tensor):
    return getattr(_storage(tensor), "on_device", False)


def placed(tensor):
    _storage(tensor).on_device = True
    return tensor


def _place_new(result, inputs, on_device):
    given = {id(_storage(tensor)) for tensor in inputs}
    for tensor in _tensors(result):
        if id(_storage(tensor)) not in given:
            _storage(tensor).on_device = on_device


def _destination(value):
    """Return True for a GPU, False for the host, and None for what names no device."""
    if isinstance(value, torch.Tensor):
        return _is_placed(value)
    return torch.device(value).type == "cuda" if isinstance(value, str | torch.device) else None


class Device:
    """Counts `launches` and `waits`, by what they are and which function of ours asked for them."""

    def __init__(self):
        self.launches, self.waits = Counter(), Counter()
        self.wanted = None  # whether the call under way makes its result on the device
        self._graph, self._is_inside = None, False

    def note(self, counter, name):
        if self._is_inside:
            return
        assert counter is self.launches or self._graph is None, f"{name} waits within a graph"
        frame = sys._getframe()
        while frame and not _is_caller(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        if self._graph is None:
            counter[name, frame.f_code.co_qualname if frame else ""] += 1

    def do(self, work):
        """Run what the device would, unless a graph is being captured: that only remembers it."""
        if self._graph is not None and not self._is_inside:
            return self._graph.append(work)
        before, self._is_inside = self._is_inside, True
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                return work()
        finally:
            self._is_inside = before

    def is_capturing(self):
        return self._graph is not None

    def captured(self, launches):
        self._graph = graph = []
        try:
            launches()
        finally:
            self._graph = None
        return mock.Mock(replay=functools.partial(self._replay, graph))

    def _replay(self, graph):
        self.note(self.launches, "a graph")
        for work in graph:
            self.do(work)


def _is_caller(module):
    return module.startswith("petsctorch") and not module.startswith("petsctorch.codegen")


class _Calls(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs, device = function.__name__, dict(kwargs or {}), self._device
        if name == "__get__":
            asked = function.__self__.__name__
            return _ANSWERS[asked] if asked in _ANSWERS and _is_placed(args[0]) else function(*args)
        inputs = _tensors((*args, *kwargs.values()))
        is_there = any(map(_is_placed, inputs))
        wanted = False if name == "cpu" else _destination(kwargs.get("device"))
        if name == "to" and len(args) > 1 and _destination(args[1]) is not None:
            wanted = _destination(args[1])
            args = (args[0], args[1] if isinstance(args[1], torch.Tensor) else "cpu", *args[2:])
        if wanted and "device" in kwargs:
            kwargs["device"] = "cpu"
        if is_there and name not in _MAY_MIX:
            self._require_one_device(name, args, inputs)
        ends_there = is_there if wanted is None else wanted
        is_moved = name in ("to", "cpu", "as_tensor") and ends_there != _destination(args[0])
        is_moved &= ends_there or is_there
        is_listed = (name in ("tensor", "new_tensor") and ends_there) or (
            name == "tolist" and is_there
        )
        if is_moved or is_listed:  # torch waits for a copy from the host too.
            device.note(device.waits, name)

        before, device.wanted = device.wanted, wanted
        try:
            result = function(*args, **kwargs)
            if is_moved:
                result = result.clone()
        finally:
            device.wanted = before
        if name not in ("grad", "backward") and (ends_there or is_there):
            _place_new(result, inputs, ends_there)
        return result

    @staticmethod
    def _require_one_device(name, args, inputs):
        assert name not in ("numpy", "__array__"), "NumPy cannot read a CUDA tensor"
        if name in ("__getitem__", "__setitem__"):
            indices = _tensors(args[1])
            # Indices may lie on the host, and a slice takes values from anywhere.
            exempt = inputs if not indices else indices if _is_placed(args[0]) else []
            inputs = [tensor for tensor in inputs if not any(tensor is e for e in exempt)]
        takes_numbers = name.strip("_") in _TAKE_NUMBERS
        mixed = any((each.ndim or not takes_numbers) and not _is_placed(each) for each in inputs)
        mixed |= name.endswith("_") and not name.endswith("__") and not _is_placed(inputs[0])
        assert not mixed, f"{name} is given tensors on both the host and the device"


def _is_idle(name, inputs):
    """torch launches nothing for no entries, or to copy a view onto itself."""
    with torch._C.DisableTorchFunction():
        views = {(each.data_ptr(), each.shape, each.stride()) for each in inputs}
        is_empty = bool(inputs) and not inputs[0].numel()
    return (name.endswith("_") and is_empty) or (name == "copy_" and len(views) == 1)


class _Operators(TorchDispatchMode):
    """Sees what a call comes to, and the operators of a backward pass."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or torch would import its compiler, which takes seconds.

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        device, name = self._device, operator.overloadpacket.__name__
        work = functools.partial(operator, *args, **kwargs or {})
        inputs = _tensors((*args, *work.keywords.values()))
        is_there = any(map(_is_placed, inputs))
        if not (is_there or device.wanted):
            with torch._C.DisableTorchFunction():
                return work()
        is_work = not (operator.is_view or name.startswith(_NO_WORK) or _is_idle(name, inputs))
        is_masked = name == "index" and any(i.dtype == torch.bool for i in _tensors(args[1]))
        crosses = name == "copy_" and _is_placed(args[0]) != _is_placed(args[1]) and args[1].ndim
        if name in _WAITING or is_masked or crosses:
            device.note(device.waits, name)
        if is_work and name != "_local_scalar_dense":
            device.note(device.launches, name)
        if is_work and device.is_capturing() and operator._schema.is_mutable:
            device.do(work)
            return (kwargs or {}).get("out", args[0])
        with torch._C.DisableTorchFunction():
            result = work()
        if is_work and device.is_capturing():  # A graph keeps the address of what it allocates.
            device.do(lambda: list(map(torch.Tensor.copy_, _tensors(result), _tensors(work()))))
        _place_new(result, inputs, device.wanted is not False)
        return result


@contextlib.contextmanager
def answering(function, answer):
    """Replace the code of a function that many modules import by name. It keeps its globals."""
    before, function.__code__ = function.__code__, answer.__code__
    try:
        yield
    finally:
        function.__code__ = before


@contextlib.contextmanager
def following_devices(*, with_twins=False, on_launch=None):
    """Yield a Device. `with_twins`, plain torch does the work of each launch, which is quicker.

    Then `on_launch` is still given the kernel and its arguments.
    """
    device, run = Device(), launch.Kernel.run
    run_backward = torch.autograd._engine_run_backward

    def note(kernel, *arguments):
        is_placed = all(map(_is_placed, _tensors(arguments)))
        assert is_placed or device._is_inside, f"{kernel.name} is given a host tensor"
        device.note(device.launches, kernel.name)

    def interpret(kernel, programs, arguments, constants):
        note(kernel, *arguments)
        device.do(functools.partial(run, kernel, programs, arguments, constants))

    def decline(kernel, programs, *arguments, **constants):
        if programs:
            note(kernel, *arguments)
            if on_launch and not device.is_capturing():
                device.do(lambda: on_launch(kernel, programs, *arguments, **constants))
            raise launch.NotLaunched

    def give_way(_, twin):
        result = device.do(forced("triton")(twin))
        return False if device.is_capturing() else result  # Within a graph, nothing is flagged.

    def backward(*arguments, **keywords):
        with _Calls(device):  # torch has put it aside for the call of `backward`.
            return run_backward(*arguments, **keywords)

    patches = [
        (launch.Kernel, "run", interpret),
        *[(launch.Kernel, "__call__", decline), (launch, "give_way", give_way)] * with_twins,
        (replay, "_captured", device.captured),
        (torch.autograd, "_engine_run_backward", backward),
        (torch.cuda, "device", lambda _: contextlib.nullcontext()),
        (torch.cuda, "is_current_stream_capturing", device.is_capturing),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        # Calls would hide from these modes inside their torch operators.
        stack.enter_context(answering(interception.is_intercepted, lambda _: False))
        stack.enter_context(_Operators(device))
        stack.enter_context(_Calls(device))
        yield device
