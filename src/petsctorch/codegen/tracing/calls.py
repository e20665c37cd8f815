"""Call a user's function so that it gives float64 values and all of its derivatives."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# These hand values to other code without passing through an operator.
EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"}
_EXPORTED = (
    "the function passes its arguments to NumPy or into a list, where they have no derivative; "
    "use torch's functions, and torch.as_tensor on constant arrays"
)
# These read the tensors in a list as numbers, without passing through an operator either.
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.detach_, torch.Tensor.data.__get__)  # type: ignore[attr-defined]


class Untraceable(Exception):
    """The function does something that has no form in a graph. The message says what."""


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def with_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Return nested lists, tuples and dicts with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: with_tensors(change, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_tensors(change, each) for each in value)
    return value


def writes_first(name: str) -> bool:
    """Say whether torch's function of this name changes its first argument."""
    return name.startswith(("__i", "__set")) or name.rstrip("_") + "_" == name


def _builds_from_tensors(func: Any, args: Any) -> bool:
    """Recognise `torch.tensor([a, b])` for tensors a and b."""
    is_constructor = getattr(func, "__name__", "") in _CONSTRUCTORS
    lists = [each for each in args if isinstance(each, list | tuple)] if is_constructor else []
    return any(True for _ in tensors_in(lists))


def _built_by_operators(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Return what such a constructor does, but computed from its tensors."""
    like = func(*with_tensors(torch.Tensor.detach, args), **kwargs)

    def joined(data: Any) -> torch.Tensor:
        if isinstance(data, list | tuple):
            return torch.cat([joined(each) for each in data])
        return torch.as_tensor(data, dtype=like.dtype, device=like.device).flatten()

    return joined(args[-1]).view(like.shape)


class Widening(TorchFunctionMode):
    """Lets float64 meet narrower reals in any operator, as in a network's default weights."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(tensor.dtype == torch.float64 for tensor in tensors_in((args, kwargs))):
            written = writes_first(getattr(func, "__name__", ""))
            args = (*args[:written], *with_tensors(_widened, args[written:]))
            kwargs = with_tensors(_widened, kwargs)
        return func(*args, **kwargs or {})


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


class NoExport(TorchFunctionMode):
    """Refuses to let values leave torch: they would come back as constants.

    Attributes:
        has_read_number: Whether one became a number, which `torch.Tensor([a])` hides from tracing.
    """

    def __init__(self, is_variable: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self._is_variable, self.has_read_number = is_variable, False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in EXPORTS and self._is_variable(args[0]):
            raise TypeError(_EXPORTED)
        if name in ("__float__", "__int__", "__index__"):
            self.has_read_number |= self._is_variable(args[0])
        if _builds_from_tensors(func, args):
            return _built_by_operators(func, args, kwargs or {})
        return func(*args, **kwargs or {})


class Unbroken(TorchFunctionMode):
    """Keeps autograd going through `no_grad`, `inference_mode` and `detach`.

    Those speak of training, and change no value. A solver needs the derivative of the values.
    Only a `torch.autograd.Function`, which brings its own, is left alone.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, is_export = kwargs or {}, getattr(func, "__name__", "") in EXPORTS
        if _builds_from_tensors(func, args) and not _is_in_custom_function():
            with torch.inference_mode(False), torch.enable_grad():
                return _built_by_operators(func, args, kwargs)
        if func is torch.autograd.grad:
            kwargs |= {"create_graph": True, "retain_graph": True}
        if torch.is_grad_enabled() and not (is_export or func in _DETACHING):
            return func(*args, **kwargs)
        is_followed = any(tensor.grad_fn for tensor in tensors_in((args, kwargs)))
        if not (is_followed or torch.is_inference_mode_enabled()) or _is_in_custom_function():
            return func(*args, **kwargs)
        if is_followed and is_export:
            raise TypeError(_EXPORTED)
        if is_followed and func in _DETACHING:
            return args[0]
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **kwargs)


def _is_in_custom_function() -> bool:
    applying = torch.autograd.Function.apply.__code__
    return any(frame.f_code is applying for frame, _ in traceback.walk_stack(None))
