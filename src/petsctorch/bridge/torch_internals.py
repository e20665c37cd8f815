"""All that the bridge needs of torch's private interface, and what it does without it.

These only catch misuse. Where a release of torch lacks one, correct programs run as before.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

_CORE: Any = torch._C

# If not, a tensor holds only its Vec, whatever object the memory belongs to.
CAN_FIND_VIEWS = hasattr(torch.UntypedStorage, "_cdata") and all(
    hasattr(_CORE, name)
    for name in ("_storage_Use_Count", "_is_alias_of", "DisableTorchFunctionSubclass")
)

# `share_memory_` and torch.multiprocessing move a storage through these methods, and free the old
# memory. Under other names such a move would not be refused.
STORAGE_MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")


def use_count(storage: torch.UntypedStorage) -> int:
    """Return how many tensors and storage objects use the memory. Needs `CAN_FIND_VIEWS`."""
    return _CORE._storage_Use_Count(storage._cdata)


def share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compare two tensors of any kind, and call no subclass's hook. Needs `CAN_FIND_VIEWS`."""
    return _CORE._is_alias_of(one, other)


def as_plain_tensors() -> AbstractContextManager[None]:
    """Return a context in which no subclass's hook is called. Needs `CAN_FIND_VIEWS`."""
    return _CORE.DisableTorchFunctionSubclass()


def writes_so_far(tensor: torch.Tensor) -> int | None:
    """Return a number that rises with each write in place, or None if torch keeps none."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)
