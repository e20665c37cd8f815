"""Where PETSc keeps an object's values, and which of its types keep them on a device."""

from typing import Any, Literal

import torch
from petsc4py import PETSc

from petsctorch.runtime.device import (
    CUDA_TYPES,
    cuda_option,
    petsc_device,
    petsc_has_cuda,
    usable_device,
)

HOST = torch.device("cpu")
PETSC_HAS_CUDA = petsc_has_cuda()


def vec_type_for(device: torch.device) -> str:
    return PETSc.Vec.Type.CUDA if device.type == "cuda" else PETSc.Vec.Type.STANDARD


def aij_type_for(device: torch.device) -> str:
    return PETSc.Mat.Type.AIJCUSPARSE if device.type == "cuda" else PETSc.Mat.Type.AIJ


def allocator_of(device: torch.device) -> Literal["gpu", "torch"]:
    """Return the name under which the ledger counts tensors on `device`."""
    return "gpu" if device.type == "cuda" else "torch"


def device_of(thing: PETSc.Vec | PETSc.Mat) -> torch.device:
    """Return where a Vec computes, or the Vecs that a Mat makes."""
    own = thing.getType()
    kind = thing.getVecType() if isinstance(thing, PETSc.Mat) else own
    # A Mat that is not of a GPU type, such as a Python one, always says that it is bound.
    if not kind.endswith("cuda") or (own.endswith(CUDA_TYPES) and thing.boundToCPU()):
        return HOST
    return petsc_device()


def device_in_options(prefix: str = "", given: Any = None, asker: str = "device") -> torch.device:
    """Return the device for a solver's Vecs: as `given`, or else as PETSc's type options say.

    Raises ValueError on this rank if that is CUDA and something is missing for it.
    """
    if given is not None:
        return usable_device(given, asker, in_petsc=True)
    option = cuda_option(prefix)
    return usable_device("cuda", option, in_petsc=True) if option else HOST
