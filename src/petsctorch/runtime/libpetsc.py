"""Call the few PETSc functions that petsc4py does not wrap."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from petsc4py import PETSc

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
    return getattr(_LIBRARY, name)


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
