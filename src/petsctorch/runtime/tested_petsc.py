"""The releases of PETSc whose insides are known. Importing this loads no PETSc.

Code that reads or writes PETSc's private structures asks here first, and otherwise does without.
To admit a new release, raise `NEWEST` and run the tests on it.
"""

import functools
import sys

OLDEST, NEWEST = (3, 24), (3, 26)


@functools.cache
def petsc_is_tested() -> bool:
    """Say whether the PETSc that petsc4py has loaded is one of those releases."""
    version = sys.modules["petsc4py.PETSc"].Sys.getVersionInfo()
    return bool(version["release"]) and OLDEST <= (version["major"], version["minor"]) <= NEWEST
