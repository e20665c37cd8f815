"""End the loan of memory that a tensor cannot keep alive, as the block of `as_tensor` ends.

The tensor and its views are set aside. Their next use looks for the memory's owner, and either
takes hold of it and goes on, or raises. Within the block they are plain tensors, at no cost.
"""

import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from petsc4py import PETSc

from petsctorch.bridge import torch_internals
from petsctorch.bridge.owners import allocated_address, array_under, is_locked, owners_of
from petsctorch.runtime.tested_petsc import petsc_is_tested

_READ_NO_VALUES = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous"),
    *("dtype", "device", "is_cuda", "is_cpu", "grad", "requires_grad", "__hash__"),
}


def _collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()]


def hold_or_borrow(tensor: torch.Tensor, address: int, vec: PETSc.Vec) -> "Loan | None":
    """Make a host tensor of `vec`, at `address`, keep its memory alive, or else return a Loan."""
    if not (torch_internals.CAN_FIND_VIEWS and petsc_is_tested()):
        return None  # Then it is as safe as the array of petsc4py's getArray, and no more.
    if address == allocated_address(vec) or not len(tensor):
        return None  # The tensor holds a reference to the Vec.
    array = array_under(vec, address)
    if array is None:
        return Loan(tensor, address, vec)
    _hold(tensor.untyped_storage(), array)
    return None


def _hold(storage: torch.UntypedStorage, owners: Any) -> None:
    storage.petsctorch_owners = owners  # type: ignore[attr-defined]


class Loan:
    """A tensor's use of memory that belongs to some other object than its Vec."""

    def __init__(self, tensor: torch.Tensor, address: int, vec: PETSc.Vec) -> None:
        self._storage = tensor.untyped_storage()
        self._address, self._vec, self._vec_id = address, vec, vec.id
        self._collections = _collections()
        self._is_held = False

    def end(self, tensor: torch.Tensor) -> None:
        """Set aside every tensor on this memory."""
        # Of the storage's uses, one is `tensor` and one is `_storage`.
        views = max(0, torch_internals.use_count(self._storage) - 2)
        for user in [tensor, *itertools.islice(self._views_of(tensor), views)]:
            vars(user)["petsctorch_loan"] = self, type(user)
            user.__class__ = _SetAside

    def _views_of(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        # They were made during the loan, so only a collection since then can have aged them.
        pairs = zip(self._collections, _collections(), strict=True)
        oldest = max((age + 1 for age, (then, now) in enumerate(pairs) if then != now), default=0)
        for age in range(min(oldest, 2) + 1):
            for thing in reversed(gc.get_objects(age)):
                is_other = issubclass(type(thing), torch.Tensor) and thing is not tensor
                if is_other and torch_internals.share_storage(thing, tensor):
                    yield thing

    def is_in_a_callback(self) -> bool:
        """PETSc locks the input of a callback, and its memory lasts at least as long."""
        vec = self._vec
        return bool(vec) and is_locked(vec) and vec.array_r.ctypes.data == self._address

    def hold_owner(self) -> None:
        """Keep the memory alive from here on, or raise if it may be gone."""
        if not self._is_held:
            owners = owners_of(self._address, self._vec_id)
            if not owners:
                raise RuntimeError(
                    "this tensor was used after its as_tensor block, but its Vec only borrowed the "
                    "memory, from an object that is gone or is PETSc's own; clone() it in the block"
                )
            _hold(self._storage, owners)
            self._is_held = True


def _leaves(nested: object) -> Iterator[object]:
    if isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from _leaves(item)
    else:
        yield nested


class _SetAside(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(getattr(function, "__self__", None), "__name__", function.__name__)
        for tensor in _leaves((arguments, keywords)) if name not in _READ_NO_VALUES else ():
            if type(tensor) is cls:
                loan, kind = vars(tensor)["petsctorch_loan"]
                if not loan.is_in_a_callback():
                    loan.hold_owner()
                    del vars(tensor)["petsctorch_loan"]
                    tensor.__class__ = kind
        with torch_internals.as_plain_tensors():
            return function(*arguments, **keywords or {})
