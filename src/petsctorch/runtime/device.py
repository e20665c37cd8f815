"""Choose this rank's device, and say what a machine lacks for CUDA."""

from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING, Any

from petsctorch.runtime.launcher import rank_on_node

if TYPE_CHECKING:
    import torch

# How the names of PETSc's Vec and Mat types for CUDA end.
CUDA_TYPES = ("cuda", "cusparse")


def cuda_option(prefix: str = "") -> str | None:
    """Return an option that asks for one of those types, with its value, or None."""
    from petsc4py import PETSc

    database = PETSc.Options(prefix)
    for name in ("vec_type", "dm_vec_type", "mat_type", "dm_mat_type"):
        if (kind := database.getString(name, "")).endswith(CUDA_TYPES):
            return f"-{prefix}{name} {kind}"
    return None


def petsc_has_cuda() -> bool:
    """Say whether PETSc was built with CUDA. This initialises PETSc."""
    from petsc4py import PETSc

    return bool(PETSc.Sys.hasExternalPackage("cuda"))


def _driver_fault() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed (libcuda.so.1 does not load)"
    if code := driver.cuInit(0):
        return (
            f"the NVIDIA driver finds no usable GPU (CUDA error {code}; "
            "see nvidia-smi and CUDA_VISIBLE_DEVICES)"
        )
    return None


def missing_for_cuda(*, in_petsc: bool) -> list[str]:
    """Name each part that CUDA needs and this machine lacks; PETSc's build only if `in_petsc`."""
    import torch

    missing = [fault] if (fault := _driver_fault()) else []
    if torch.version.cuda is None:
        missing.append(f"torch {torch.__version__} was built without CUDA")
    elif not missing and not torch.cuda.is_available():
        missing.append(f"the NVIDIA driver is too old for torch's CUDA {torch.version.cuda}")
    if in_petsc and not petsc_has_cuda():
        missing.append("PETSc was built without CUDA (configure it --with-cuda)")
    return missing


def require_cuda(asker: str, in_petsc: bool) -> None:
    """Raise ValueError on this rank, naming `asker` and all that is missing for CUDA."""
    if missing := missing_for_cuda(in_petsc=in_petsc):
        raise ValueError(f"{asker} needs CUDA, but {'; '.join(missing)}")


def parsed_device(device: Any) -> torch.device:
    """Return the torch form of a CPU or CUDA device, which need not exist here."""
    import torch

    try:
        parsed = torch.device(device.lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {device!r}")
    return parsed


def usable_device(device: Any, asker: str, *, in_petsc: bool) -> torch.device:
    """Return the device that this rank uses for `device`, or raise ValueError on this rank.

    A bare "cuda" is the rank's own GPU. `in_petsc` says that Vecs must live there too, and `asker`
    names the option or the argument in messages.
    """
    import torch

    wanted = parsed_device(device)
    if wanted.type == "cpu":
        return wanted
    require_cuda(asker, in_petsc)
    count = torch.cuda.device_count()
    if petsc_has_cuda():
        own = petsc_device()
        if wanted.index not in (None, own.index):
            raise ValueError(
                f"{asker} is on {wanted}, but PETSc gave this rank {own}; "
                "use that, or choose with -device_select_cuda"
            )
        return own
    if wanted.index is None:
        return torch.device("cuda", rank_on_node() % count)
    if wanted.index >= count:
        raise ValueError(f"{asker} is {wanted}, but this rank sees only {count} GPUs")
    return wanted


@functools.cache
def petsc_device() -> torch.device:
    """Return the GPU that a CUDA build of PETSc chose: by default, rank modulo their number."""
    import torch
    from petsc4py import PETSc

    from petsctorch.runtime import libpetsc
    from petsctorch.runtime.tested_petsc import petsc_is_tested

    # With no driver, PETSc's first try at a device fails and its second crashes.
    require_cuda("a Vec of type cuda", True)
    # Told nothing, PETSc takes MPI to be GPU-aware, and aborts at its first use of a GPU if not.
    if _gpu_aware_option() is None and _mpi_claims_cuda() is False:
        if not petsc_is_tested():  # The option is read only at the start, into a private variable.
            raise ValueError("this MPI cannot read GPU memory: start with -use_gpu_aware_mpi 0")
        libpetsc.variable("use_gpu_aware_mpi", ctypes.c_bool).value = False
    return torch.device("cuda", PETSc.DeviceContext.getCurrent().getDevice().getDeviceId())


def mpi_reads_gpu_memory() -> bool:
    """Say whether MPI may be given GPU addresses: as -use_gpu_aware_mpi says, or else as MPI."""
    told = _gpu_aware_option()
    return bool(_mpi_claims_cuda()) if told is None else told


def _gpu_aware_option() -> bool | None:
    from petsc4py import PETSc

    database = PETSc.Options()
    given = filter(database.hasName, ("use_gpu_aware_mpi", "sf_use_gpu_aware_mpi"))
    return next(map(database.getBool, given), None)


@functools.cache
def _mpi_claims_cuda() -> bool | None:
    """Ask Open MPI or MPICH; None for an MPI that cannot be asked."""
    from mpi4py import MPI

    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return None if query is None else bool(query())
