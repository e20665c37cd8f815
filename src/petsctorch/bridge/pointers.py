"""Wrap memory that PETSc owns."""

import ctypes
from types import SimpleNamespace

import torch

from petsctorch.bridge.devices import HOST


def tensor_at(
    address: int | None, count: int, dtype: torch.dtype, owner: object, device: torch.device = HOST
) -> torch.Tensor:
    """Return a (count,) tensor on the memory at `address`, which keeps `owner` alive."""
    if count == 0 or not address:
        return torch.empty(0, dtype=dtype, device=device)
    nbytes = count * dtype.itemsize
    if device.type == "cuda":
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        described = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
        return torch.as_tensor(described, device=device).view(dtype)
    memory = (ctypes.c_char * nbytes).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return torch.frombuffer(memory, dtype=dtype)
