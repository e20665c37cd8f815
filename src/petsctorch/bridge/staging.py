"""Carry tensors between the host and a device through buffers that are kept."""

from collections.abc import Callable

import torch
from torch import Tensor

from petsctorch.bridge.devices import HOST


def host_buffer(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return host memory for copies to and from `device`; pinned, if that is a GPU."""
    return torch.empty(count, dtype=dtype, device=HOST, pin_memory=device.type == "cuda")


def wait_for(device: torch.device) -> None:
    """Hold the host until the work on torch's current stream is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Staging:
    """Runs a function of two vectors on `device`, for vectors that live elsewhere."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: tuple[Tensor, ...] = ()

    def run(self, function: Callable[[Tensor, Tensor], None], x: Tensor, out: Tensor) -> None:
        """Do what `function(x, out)` would; `out` is complete on return. Shapes are equal."""
        count = x.numel()
        if not self._buffers or len(self._buffers[0]) < count:
            there = (x.new_empty(count, device=self._device) for _ in range(2))
            self._buffers = host_buffer(count, x.dtype, self._device), *there
        pinned, given, result = (buffer[:count].view(x.shape) for buffer in self._buffers)
        given.copy_(pinned.copy_(x), non_blocking=True)
        try:
            function(given, result)
            # The stream's order keeps this from overtaking the upload out of the same buffer.
            pinned.copy_(result, non_blocking=True)
        finally:
            wait_for(self._device)
        out.copy_(pinned)
