"""Wrap host memory that PETSc owns."""

import ctypes

import torch


def tensor_at(address: int | None, count: int, dtype: torch.dtype, owner: object) -> torch.Tensor:
    """Return a (count,) tensor on the memory at `address`, which keeps `owner` alive."""
    if count == 0 or address is None:
        return torch.empty(0, dtype=dtype)
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return torch.frombuffer(memory, dtype=dtype)
