"""Prepare PETSc for a memory report at the moment when the script itself initialises it.

This wraps petsc4py's private `_initialize` and PETSc's `DMCreate_DA`. On a release that is not
tested, the report estimates PETSc's memory, and does not count the DMDAs made.
"""

import ctypes
import functools
import sys
from types import FrameType, ModuleType
from typing import Any

from petsctorch.memory.imports import ImportAccount
from petsctorch.memory.pulse import Pulse
from petsctorch.runtime.launcher import require_matching_launcher
from petsctorch.runtime.tested_petsc import petsc_is_tested

_TRACE = b"-malloc_dump"
_OUR_VALUE = b"oN"  # True to PETSc, and unlike any value of the user's.


def running_petsc() -> Any:
    """Return `petsc4py.PETSc` if the program has initialised it and not finalised it, else None."""
    petsc = sys.modules.get("petsc4py.PETSc")
    system = getattr(petsc, "Sys", None)
    return petsc if system and system.isInitialized() and not system.isFinalized() else None


@functools.cache
def library() -> Any:
    """Return the PETSc library that petsc4py has loaded. Its calls keep the GIL."""
    return ctypes.PyDLL(sys.modules["petsc4py.PETSc"].__file__)


def _check_launcher() -> None:
    """Stop a job that the report would describe as one, though its ranks each run alone."""
    mpi = sys.modules.get("mpi4py.MPI")  # Importing it would add to the script's memory.
    if mpi and mpi.COMM_WORLD == mpi.COMM_SELF:  # `petsctorch claw` runs the script on rank 0.
        return
    if running := (mpi if mpi and mpi.Is_initialized() else running_petsc()):
        require_matching_launcher(running.COMM_WORLD.size)


class PetscWatch:
    """Turns on PETSc's list of its allocations, and counts the DMDAs that the program makes."""

    def __init__(self, account: ImportAccount, pulse: Pulse) -> None:
        self.dmdas_made: int | None = 0
        self.first_allocation = 0
        self._account, self._pulse = account, pulse
        account.after_import["petsc4py.lib"] = self._wrap_loader
        account.after_import["mpi4py.MPI"] = lambda _: _check_launcher()

    def _wrap_loader(self, loader: Any) -> None:
        # `petsc4py.init` and `from petsc4py import PETSc` both load and initialise through this.
        load = loader.ImportPETSc

        def load_and_wrap(*arguments: Any, **named: Any) -> ModuleType:
            with self._account.charging("imports"):
                petsc = load(*arguments, **named)
            self._pulse.follow_flops(library())
            if not petsc_is_tested():
                self.dmdas_made = None
            elif not isinstance(petsc._initialize, functools.partial):
                petsc._initialize = functools.partial(self._initialise, petsc._initialize)
            return petsc

        loader.ImportPETSc = load_and_wrap

    def _initialise(self, initialise: Any, *arguments: Any, **named: Any) -> None:
        if running_petsc():
            initialise(*arguments, **named)
            return
        petsc = library()
        with self._account.charging("imports"):
            # This option starts the list without -malloc_debug's slow checks. Calling
            # PetscMallocSetDebug here would clash with a user's own -malloc options.
            petsc.PetscOptionsSetValue(None, _TRACE, _OUR_VALUE)
            initialise(*arguments, **named)
            value = ctypes.create_string_buffer(8)
            petsc.PetscOptionsGetString(None, None, _TRACE, value, ctypes.c_size_t(8), None)
            if value.value == _OUR_VALUE:
                petsc.PetscOptionsClearValue(None, _TRACE)
            self._create = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._count_dmda)
            petsc.DMRegister(b"da", self._create)

            from petsctorch.memory.petsc_heap import next_allocation

            self.first_allocation = next_allocation()
        _check_launcher()

    def is_making_dmda(self, frame: FrameType | None) -> bool:
        """Say whether `frame` runs while a DMDA has its type but no data: a query would crash."""
        while frame and frame.f_code is not PetscWatch._count_dmda.__code__:
            frame = frame.f_back
        return frame is not None

    def _count_dmda(self, dm: int) -> int:
        self.dmdas_made = (self.dmdas_made or 0) + 1
        return library().DMCreate_DA(ctypes.c_void_p(dm))
