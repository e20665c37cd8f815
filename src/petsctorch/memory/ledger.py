"""Where petsctorch's own objects declare the bytes they hold, for memory reports.

Nothing here is collective, and an entry never keeps its holder alive.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Owner = Literal["fields", "dmdas", "mats", "factors"]
# A report also counts what these allocators hold, and must not count the same bytes twice.
Allocator = Literal["numpy", "torch", "petsc", "gpu"]


@dataclass(frozen=True)
class Entry:
    """Bytes held by one live object."""

    holder: Any
    owner: Owner
    nbytes: int
    allocator: Allocator
    estimated: bool
    label: str


_Size = int | Callable[[Any], int]
_registered: dict[tuple[int, Owner], tuple[weakref.ref[Any], _Size, Allocator, bool, str]] = {}


def register(
    holder: Any,
    owner: Owner,
    nbytes: _Size,
    *,
    allocator: Allocator,
    estimated: bool = False,
    label: str = "",
) -> None:
    """Count `nbytes` under `owner` while `holder` lives, replacing its earlier entry there.

    `nbytes` may be a function of the holder. That function may be called from another thread,
    so it must only read attributes, and it must not itself refer to the holder.
    """
    key = (id(holder), owner)
    # Bound now: at interpreter exit the module's globals may go before the holder does.
    drop = _registered.pop
    reference = weakref.ref(holder, lambda _: drop(key, None))
    _registered[key] = (reference, nbytes, allocator, estimated, label or type(holder).__name__)


def forget(holder: Any, owner: Owner) -> None:
    """Drop an entry whose memory was freed before its holder died."""
    _registered.pop((id(holder), owner), None)


def entries() -> list[Entry]:
    """Return what the live holders on this rank hold now."""
    found = []
    for (_, owner), (reference, size, allocator, estimated, label) in _registered.copy().items():
        holder = reference()
        if holder is not None:
            nbytes = size(holder) if callable(size) else size
            found.append(Entry(holder, owner, int(nbytes), allocator, estimated, label))
    return found
