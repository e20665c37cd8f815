"""Choose between plain torch, compiled CPU code and Triton."""

import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

Backend = Literal["torch", "cpu", "triton"]

_NAMES: dict[str, Backend] = {"torch": "torch", "cpu": "cpu", "numba": "cpu", "triton": "triton"}


def backend_for(like: torch.Tensor) -> Backend:
    """Return the fastest back end that is allowed and installed for the device of `like`."""
    if _forced == "triton" or (_forced is None and like.is_cuda):
        return "triton" if _has_triton() else "torch"
    return "cpu" if _forced != "torch" and like.is_cpu else "torch"


@contextmanager
def forced(backend: str) -> Iterator[None]:
    """Use `backend` in the whole process wherever it has a kernel, and plain torch elsewhere.

    "triton" takes CPU tensors too, for Triton's interpreter. Operators keep the back end that
    they were built with.
    """
    global _forced
    before, _forced = _forced, _known(backend)
    try:
        yield
    finally:
        _forced = before


def forced_backend() -> Backend | None:
    return _forced


def _known(name: str | None) -> Backend | None:
    if name is not None and name not in _NAMES:
        raise ValueError(
            "the kernel back end (PETSCTORCH_KERNELS) must be one of torch, cpu, triton; "
            f"got {name!r}"
        )
    return None if name is None else _NAMES[name]


@functools.cache
def _has_triton() -> bool:
    try:
        importlib.import_module("petsctorch.codegen.triton.launch")
    except Exception as error:  # A broken installation can raise anything.
        warn_without_triton(f"{error}; Triton comes with the extra petsctorch[gpu]")
        return False
    return True


def warn_without_triton(reason: str) -> None:
    """Say that plain torch stands in for a Triton kernel, once in a process."""
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"petsctorch runs plain torch, which is slower, where Triton fails: {reason}",
            RuntimeWarning,
            stacklevel=2,
        )


_warned = False
_forced = _known(os.environ.get("PETSCTORCH_KERNELS") or None)
