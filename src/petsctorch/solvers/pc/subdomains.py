"""Let a Python Mat hand out overlapping subdomains, which `asm` asks for.

petsc4py passes neither operation on to a context, so they go into the Mat's own table. Both are
answered by the AIJ matrix that the context's `assembled(mat)` returns.
"""

import ctypes
import traceback
from typing import Any

from petsc4py import PETSc

from petsctorch.runtime import libpetsc

# Their numbers in PETSc's MatOperation, and its code for an error in a library that it called.
_CREATE_SUBMATRICES, _INCREASE_OVERLAP = 40, 41
_ERROR_IN_LIBRARY = 76
# Releases renumber the operations. On an unknown one, PETSc refuses asm, and nothing crashes.
_NUMBERS_ARE_KNOWN = (3, 24) <= PETSc.Sys.getVersion()[:2] <= (3, 26)


def offer_subdomains(mat: PETSc.Mat) -> None:
    for operation, callback in _CALLBACKS.items() if _NUMBERS_ARE_KNOWN else ():
        libpetsc.call("MatSetOperation", mat, operation, callback)


def _exported(name: str, prototype: Any) -> Any:
    """Return a function of petsc4py's C interface."""
    capsule, api = PETSc.__pyx_capi__[name], ctypes.pythonapi  # type: ignore[attr-defined]
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return prototype(address(capsule, signature(capsule)))


def _forwarding(name: str, *kinds: Any) -> Any:
    def forward(handle: int, *values: Any) -> int:
        try:
            mat = _mat_at(handle)
            arguments = (kind(value) for kind, value in zip(kinds, values, strict=True))
            libpetsc.call(name, mat.getPythonContext().assembled(mat), *arguments)
        except BaseException as error:  # ctypes would drop it, and report success.
            traceback.print_exc()
            return error.ierr if isinstance(error, PETSc.Error) else _ERROR_IN_LIBRARY
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *kinds)(forward)


_mat_at = _exported("PyPetscMat_New", ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p))
_INT, _ARRAY = libpetsc.PetscInt, ctypes.c_void_p
_CALLBACKS = {
    _CREATE_SUBMATRICES: _forwarding(
        "MatCreateSubMatrices", _INT, _ARRAY, _ARRAY, ctypes.c_int, _ARRAY
    ),
    _INCREASE_OVERLAP: _forwarding("MatIncreaseOverlap", _INT, _ARRAY, _INT),
}
