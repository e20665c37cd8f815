"""Pick a kernel's implementation by device, dtype and block size."""

import importlib
import sys
from typing import Generic, TypeVar, cast

import torch

from petsctorch.codegen.backends import Backend, backend_for

ANY_SIZE = sys.maxsize
_REAL = (torch.float32, torch.float64)

Kernels = TypeVar("Kernels")


class Implementations(Generic[Kernels]):
    """The modules that meet one protocol: in plain torch, for the CPU and in Triton.

    `modules` names them, with {} for the back end. `cpu` and `triton` are the largest block sizes
    that those take, or 0. Each module is imported when it is first needed.
    """

    def __init__(self, modules: str, *, cpu: int = 0, triton: int = 0) -> None:
        self.modules = modules
        self.largest: dict[Backend, int] = {"torch": ANY_SIZE, "cpu": cpu, "triton": triton}
        self._imported: dict[Backend, Kernels] = {}

    def backend(self, like: torch.Tensor, size: int) -> Backend:
        """Return the back end for blocks of `size` with the device and dtype of `like`."""
        backend = backend_for(like)
        return backend if like.dtype in _REAL and 0 < size <= self.largest[backend] else "torch"

    def pick(self, like: torch.Tensor, size: int) -> Kernels:
        return self.of(self.backend(like, size))

    def of(self, backend: Backend) -> Kernels:
        if backend not in self._imported:
            module = importlib.import_module(self.modules.format(backend))
            self._imported[backend] = cast(Kernels, module)
        return self._imported[backend]
