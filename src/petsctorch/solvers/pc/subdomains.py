"""Let a Python Mat hand out overlapping subdomains, which `asm` asks for.

petsc4py passes neither operation on to a context, so they go into the Mat's own table. Both are
answered by the AIJ matrix that the context's `assembled(mat)` returns. Releases of PETSc renumber
that table, so the running one is asked where the two belong.
"""

import contextlib
import ctypes
import functools
import traceback
from typing import Any

from petsc4py import PETSc

from petsctorch.runtime import libpetsc

# Well within a Mat's table, which has about 150 operations; the two wanted come near the 40th.
_OPERATIONS_SEARCHED = 100
_ERROR_IN_LIBRARY = 76  # PETSC_ERR_LIB
_INT, _ARRAY = libpetsc.PetscInt, ctypes.c_void_p


def offer_subdomains(mat: PETSc.Mat) -> None:
    """Give a Python Mat both operations. If they can't be placed, PETSc refuses `asm` itself."""
    for number, callback in _callbacks().items():
        libpetsc.call("MatSetOperation", mat, number, callback)


@functools.cache
def _callbacks() -> dict[int, Any]:
    everything = PETSc.IS().createStride(1, comm=PETSc.COMM_SELF)
    sets, results = ctypes.pointer(_ARRAY(everything.handle)), ctypes.pointer(_ARRAY())
    anew = ctypes.c_int(0)  # MAT_INITIAL_MATRIX
    # Harmless arguments, which also give the types that the callback takes.
    trials = {
        "MatCreateSubMatrices": (_INT(0), *_addresses(sets, sets), anew, *_addresses(results)),
        "MatIncreaseOverlap": (_INT(1), *_addresses(sets), _INT(1)),
    }
    return {
        number: _forwarding(name, *map(type, arguments))
        for name, arguments in trials.items()
        if (number := _operation_behind(name, *arguments)) is not None
    }


def _addresses(*pointers: Any) -> list[ctypes.c_void_p]:
    return [ctypes.cast(pointer, _ARRAY) for pointer in pointers]


def _operation_behind(name: str, *arguments: Any) -> int | None:
    """Fill the gaps in a shell matrix's table with spies, and see which one a function calls."""
    shell = PETSc.Mat().create(PETSc.COMM_SELF)
    shell.setSizes(1)
    shell.setType(PETSc.Mat.Type.SHELL)
    shell.setUp()
    shell.assemble()
    called: list[int] = []

    def spy(number: int) -> int:
        called.append(number)
        return 0

    spies = {}
    for number in range(_OPERATIONS_SEARCHED):
        libpetsc.call("MatGetOperation", shell, number, ctypes.byref(present := _ARRAY()))
        if not present:
            spies[number] = ctypes.CFUNCTYPE(ctypes.c_int)(functools.partial(spy, number))
            libpetsc.call("MatSetOperation", shell, number, spies[number])
    with contextlib.suppress(PETSc.Error):
        libpetsc.call(name, shell, *arguments)
    for number in spies:
        libpetsc.call("MatSetOperation", shell, number, None)
    shell.destroy()
    return called[0] if len(called) == 1 else None


def _forwarding(name: str, *kinds: Any) -> Any:
    def forward(handle: int, *values: Any) -> int:
        try:
            mat = libpetsc.mat_at(handle)
            arguments = (kind(value) for kind, value in zip(kinds, values, strict=True))
            libpetsc.call(name, mat.getPythonContext().assembled(mat), *arguments)
        except BaseException as error:  # ctypes would drop it, and report success.
            traceback.print_exc()
            return error.ierr if isinstance(error, PETSc.Error) else _ERROR_IN_LIBRARY
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *kinds)(forward)
