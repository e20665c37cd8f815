"""Order PETSc's CUDA stream against torch's current one. The host never waits here.

Both use the NULL stream unless told otherwise, and then there is nothing to do.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from petsctorch.bridge.devices import PETSC_HAS_CUDA
from petsctorch.runtime import libpetsc

_NOTHING_TO_ORDER = contextlib.nullcontext()


def _two_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream] | None:
    """Return PETSc's stream and torch's, or None unless there are two."""
    if not PETSC_HAS_CUDA or device.type != "cuda":
        return None
    context, handle_at = ctypes.c_void_p(), ctypes.POINTER(ctypes.c_void_p)()
    libpetsc.call("PetscDeviceContextGetCurrentContext", ctypes.byref(context))
    libpetsc.call("PetscDeviceContextGetStreamHandle", context, ctypes.byref(handle_at))
    handle, current = handle_at.contents.value or 0, torch.cuda.current_stream(device)
    if handle == current.cuda_stream:
        return None
    if handle == 0:  # Which ExternalStream would take for a request for a new stream.
        return torch.cuda.default_stream(device), current
    return torch.cuda.ExternalStream(handle, device), current


def torch_waits_for_petsc(tensor: torch.Tensor) -> None:
    """Make torch's next work on a CUDA tensor follow all that PETSc has queued."""
    if streams := _two_streams(tensor.device):
        petscs, torchs = streams
        torchs.wait_stream(petscs)


def petsc_waits_for_torch(tensor: torch.Tensor) -> None:
    """Make PETSc's next work on a CUDA tensor follow all that torch has queued."""
    if streams := _two_streams(tensor.device):
        petscs, torchs = streams
        petscs.wait_stream(torchs)
        # Or torch could hand its memory out again while PETSc is still at work on it.
        tensor.record_stream(petscs)


def one_stream(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Return a context in which torch works on PETSc's stream, so their calls may alternate."""
    streams = _two_streams(device)
    return _NOTHING_TO_ORDER if streams is None else _visiting(*streams)


@contextlib.contextmanager
def _visiting(petscs: torch.cuda.Stream, torchs: torch.cuda.Stream) -> Iterator[None]:
    petscs.wait_stream(torchs)
    try:
        with torch.cuda.stream(petscs):
            yield
    finally:
        torchs.wait_stream(petscs)


def on_one_stream(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a method under `one_stream(self.device)`."""
    if not PETSC_HAS_CUDA:
        return method

    @functools.wraps(method)
    def ordered(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with one_stream(self.device):
            return method(self, *arguments, **keywords)

    return ordered
