"""Take from a DMDA all that solvers and users have hung on it, and keep its index maps.

This writes into the DM's private structure, so it is done only on the tested releases of PETSc.
On any other, no call says whether a solver has used a DM, and the pool destroys each that it lent.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from petsc4py import PETSc

from petsctorch.grid.dmda_spec import DMDASpec
from petsctorch.runtime.libpetsc import PetscInt, call
from petsctorch.runtime.tested_petsc import petsc_is_tested

_WORD = ctypes.sizeof(ctypes.c_void_p)
_MOST_WORDS = 4096
# The KSP's, SNES's and TS's callbacks; the coarsen, refine and subdomain hooks; composed objects.
_ATTACHMENTS = 7


def reset(dmda: PETSc.DMDA, spec: DMDASpec) -> bool:
    """Make a DMDA as good as new, and say whether that worked. Collective."""
    slots = _attachment_slots() if petsc_is_tested() else ()
    if not slots or dmda.getSizes() != spec.sizes or dmda.getNumLabels():
        return False
    try:
        for kind in ("Global", "Local", "NamedGlobal", "NamedLocal"):
            call(f"DMClear{kind}Vectors", dmda)
    except PETSc.Error:  # A work vector is still checked out.
        return False
    _restore_settings(dmda, spec)
    with _blank_dmda() as heir:
        for slot in slots:
            _word(heir, slot).value, _word(dmda, slot).value = _word(dmda, slot).value, None
    dmda.getDict().clear()
    return True


def _restore_settings(dmda: PETSc.DMDA, spec: DMDASpec) -> None:
    for setter in (
        "DMSetCoordinateField",
        "DMSetCoordinates",
        "DMSetCoordinateDM",
        "DMSetCoarseDM",
        "DMSetFineDM",
        "DMSetApplicationContext",
        "DMSetOptionsPrefix",
        "PetscObjectSetName",
    ):
        call(setter, dmda, None)
    for setter in (
        "DMSetMatrixPreallocateOnly",
        "DMSetMatrixPreallocateSkip",
        "DMSetMatrixStructureOnly",
    ):
        call(setter, dmda, 0)
    call("DMSetPeriodicity", dmda, None, None, None)
    call("DMClearAuxiliaryVec", dmda)
    call("PetscObjectDestroyOptionsHandlers", dmda)
    for field in range(spec.dof):
        call("DMDASetFieldName", dmda, PetscInt(field), None)
    for axis in range(len(spec.sizes)):
        call("DMDASetCoordinateName", dmda, PetscInt(axis), None)
    dmda.setVecType(PETSc.Vec.Type.STANDARD)
    dmda.setMatType(PETSc.Mat.Type.AIJ)
    dmda.setRefineLevel(0)
    dmda.setRefinementFactor(2, 2, 2)
    call("DMDASetInterpolationType", dmda, PETSc.DMDA.InterpolationType.Q1)
    dmda.setElementType("q1")


@functools.cache
def _attachment_slots() -> tuple[int, ...]:
    """Find the pointers in a DM that solvers fill, by comparing a blank one with a used one.

    Solvers keep their callbacks on the DM, where they outlive the solver. PETSc can overwrite them
    but not remove them, and that is not enough: `SNES.setDM` carries earlier callbacks over only to
    a DM that has none. So `reset` moves these pointers to a blank DM, which PETSc then destroys.
    If the comparison finds anything unexpected, the result is empty and no DMDA is reused.
    """
    # `composed` comes first, so that neither of the others has the creation index 0.
    with _blank_dmda() as composed, _blank_dmda() as blank, _blank_dmda() as used:
        used.compose("petsctorch", composed)
        last = ctypes.c_void_p()
        for solver in ("KSP", "SNES", "TS"):
            call(f"DMGetDM{solver}", used, ctypes.byref(last))
        slots = []
        for slot in range(_MOST_WORDS):
            pointer = _word(used, slot).value
            if pointer and not _word(blank, slot).value:
                slots.append(slot)
            if pointer == last.value:
                return tuple(slots) if len(slots) == _ATTACHMENTS else ()
    return ()


def _word(dm: PETSc.DM, slot: int) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(dm.handle + slot * _WORD)


@contextlib.contextmanager
def _blank_dmda() -> Iterator[PETSc.DMDA]:
    blank = PETSc.DMDA().create(setup=False, comm=PETSc.COMM_SELF)
    try:
        yield blank
    finally:
        blank.destroy()
