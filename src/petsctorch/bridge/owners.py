"""Find out what keeps a host Vec's memory alive.

Many Vecs lie in another object's memory, which a reference to them does not hold: a local form,
a contiguous subvector, a dense Mat's column, most of GMRES's work vectors.

This is the one place that reads a Vec's private structure, and the attributes under which petsc4py
keeps arrays. Use it only where `petsc_is_tested()`.
"""

import contextlib
import copy
import ctypes
import functools
import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from petsc4py import PETSc

from petsctorch.runtime import libpetsc

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_pointer_at = ctypes.c_size_t.from_address
_SCALAR_BYTES = np.dtype(PETSc.ScalarType).itemsize
# By id. A loop finds its owner here, where a search of all objects takes milliseconds.
_found_before: weakref.WeakValueDictionary[int, PETSc.Object] = weakref.WeakValueDictionary()


@functools.cache
def _data_offset() -> int:
    """Return where a Vec keeps `data`, which follows `map` in PETSc's vecimpl.h."""
    vec, layout = PETSc.Vec().createSeq(1, comm=PETSc.COMM_SELF), ctypes.c_size_t()
    libpetsc.call("VecGetLayout", vec, ctypes.byref(layout))
    places = itertools.count(0, _POINTER)
    return _POINTER + next(
        at for at in places if _pointer_at(vec.handle + at).value == layout.value
    )


def allocated_address(vec: PETSc.Vec) -> int:
    """Return the address of the array that a Vec frees when it is destroyed, or 0."""
    # No call of PETSc's says. `data` starts with VECHEADER: `array`, then `array_allocated`.
    data = _pointer_at(vec.handle + _data_offset()).value
    return data and _pointer_at(data + _POINTER).value


def is_locked(vec: PETSc.Vec) -> bool:
    locks = libpetsc.PetscInt()
    libpetsc.call("VecLockGet", vec, ctypes.byref(locks))
    return locks.value != 0


def array_under(vec: PETSc.Vec, address: int) -> np.ndarray | None:
    """Return the array, given to `placeArray` or `createWithArray`, that holds this address."""
    for name in ("__placed_array__", "__array__"):
        array = vec.getAttr(name)
        if isinstance(array, np.ndarray) and _holds(array, address):
            return array
    return None


def owners_of(address: int, borrower_id: int) -> list[Any]:
    """Return new references that keep `address` alive, from the program's Vecs and dense Mats."""
    for candidates in (_found_before.values, gc.get_objects):
        if owners := list(_owners_among(candidates(), address, borrower_id)):
            return owners
    return []


def _owners_among(candidates: Any, address: int, borrower_id: int) -> Iterator[Any]:
    for thing in candidates:
        # An object that is younger than the borrower has only been given the same address.
        if issubclass(type(thing), PETSc.Vec | PETSc.Mat) and thing and thing.id <= borrower_id:
            with contextlib.suppress(PETSc.Error):  # A Mat may be in the midst of something.
                if (owner := _as_owner(thing, address)) is not None:
                    _found_before[id(thing)] = thing
                    yield owner


def _as_owner(thing: PETSc.Vec | PETSc.Mat, address: int) -> Any:
    kind = thing.getType()
    if kind in ("seq", "mpi"):
        start = allocated_address(thing)
        if start and 0 <= address - start < max(thing.getLocalSize(), 1) * _SCALAR_BYTES:
            return copy.copy(thing)
        return array_under(thing, address)
    if kind in ("seqdense", "mpidense") and _holds(thing.getDenseArray(readonly=True), address):
        return copy.copy(thing), thing.getAttr("__array__")
    return None


def _holds(array: np.ndarray, address: int) -> bool:
    last = sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
    return array.size > 0 and 0 <= address - array.ctypes.data <= last
