"""Call the few functions of PETSc's C interface that petsc4py does not wrap."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from petsc4py import PETSc

from petsctorch.runtime.tested_petsc import NEWEST, OLDEST

PetscInt: Any = ctypes.c_int64 if PETSc.IntType().itemsize == 8 else ctypes.c_int32

# Looking through petsc4py's extension finds the very library that it loaded. The GIL stays held,
# since PETSc may call back into Python.
_LIBRARY = ctypes.PyDLL(PETSc.__file__)

if hasattr(_LIBRARY, "MPIUNI_TMP"):
    raise ImportError(
        "this PETSc was built --with-mpi=0, as pip does when it finds no mpicc, and mpi4py cannot "
        "share its communicators; build it with an MPI, such as PyPI's mpich"
    )


@functools.cache
def _function(name: str) -> Callable[..., int]:
    if not hasattr(_LIBRARY, name):
        raise _lacking(name)
    return getattr(_LIBRARY, name)


def _lacking(name: str) -> NotImplementedError:
    have, oldest, newest = (".".join(map(str, v)) for v in (PETSc.Sys.getVersion(), OLDEST, NEWEST))
    return NotImplementedError(
        f"this PETSc, {have}, has no {name}; petsctorch is tested with {oldest} to {newest}"
    )


def variable(name: str, kind: Any) -> Any:
    """Return one of PETSc's global variables as a ctypes value of type `kind`."""
    return kind.in_dll(_LIBRARY, name)


def call(name: str, *arguments: Any) -> None:
    """Call a PETSc function with petsc4py objects and ctypes values; raise PETSc.Error."""
    code = _function(name)(
        *(ctypes.c_void_p(a.handle) if isinstance(a, PETSc.Object) else a for a in arguments)
    )
    if code:
        raise PETSc.Error(code)


def mat_at(handle: int) -> PETSc.Mat:
    """Return a new reference to the Mat that PETSc has passed to a C callback."""
    return _exported("PyPetscMat_New")(handle)


def set_fixed_steps(ts: PETSc.TS) -> None:
    adapt = ctypes.c_void_p()
    call("TSGetAdapt", ts, ctypes.byref(adapt))
    call("TSAdaptSetType", adapt, b"none")


def rk_tableau(ts: PETSc.TS) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and the weights of a TS of type rk."""
    count, (a, b) = PetscInt(), (ctypes.POINTER(ctypes.c_double)() for _ in range(2))
    call("TSRKGetTableau", ts, *map(ctypes.byref, (count, a, b)), *[None] * 5)
    stages = count.value
    return np.reshape(a[: stages**2], (stages, stages)), np.array(b[:stages])


def stages_of(ts: PETSc.TS) -> list[PETSc.Vec]:
    """Return new references to the Vecs in which a TS that is set up keeps its stages."""
    count, handles = PetscInt(), ctypes.POINTER(ctypes.c_void_p)()
    call("TSGetStages", ts, ctypes.byref(count), ctypes.byref(handles))
    return [_exported("PyPetscVec_New")(handle) for handle in handles[: count.value]]


@functools.cache
def _exported(name: str) -> Callable[[int], Any]:
    """Return a function of petsc4py's C interface, found as its header petsc4py.h finds it."""
    capsule, api = getattr(PETSc, "__pyx_capi__", {}).get(name), ctypes.pythonapi
    if capsule is None:
        raise _lacking(name)
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(
        address(capsule, signature(capsule))
    )
