"""Keep torch from moving memory whose address PETSc or a kernel has kept."""

import weakref
from typing import NoReturn

import numpy as np
import torch

from petsctorch.bridge.torch_internals import STORAGE_MOVES

_COUNT = "petsctorch_pins"


def pinned_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a NumPy view of a host tensor, whose memory stays in place while that view lives."""
    array = tensor.numpy()  # From here on, torch itself refuses a resize that would move it.
    storage = tensor.untyped_storage()
    if not storage.is_shared():
        attributes = vars(storage)
        attributes[_COUNT] = attributes.get(_COUNT, 0) + 1
        for name in STORAGE_MOVES:
            attributes[name] = _refuse
        weakref.finalize(array, _unpin, storage).atexit = False
    return array


def _unpin(storage: torch.UntypedStorage) -> None:
    attributes = vars(storage)
    attributes[_COUNT] -= 1
    if not attributes[_COUNT]:
        for name in (*STORAGE_MOVES, _COUNT):
            del attributes[name]


def _refuse() -> NoReturn:
    raise RuntimeError(
        "this tensor cannot move to shared memory, since a Vec or Mat points to it; use a clone(), "
        "destroy() that object first, or call share_memory_() before as_vec"
    )
