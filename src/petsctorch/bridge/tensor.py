"""View a Vec or a Field as a tensor."""

import copy
from typing import Any, Literal

import torch
from petsc4py import PETSc
from torch.autograd.graph import increment_version
from torch.utils.dlpack import from_dlpack

from petsctorch.bridge.devices import HOST, PETSC_HAS_CUDA, device_of
from petsctorch.bridge.loans import Loan, hold_or_borrow
from petsctorch.bridge.owners import is_locked
from petsctorch.bridge.pointers import tensor_at
from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.streams import petsc_waits_for_torch, torch_waits_for_petsc
from petsctorch.bridge.torch_internals import writes_so_far
from petsctorch.grid.field import Field
from petsctorch.runtime.gradients import warn_of_no_gradient
from petsctorch.runtime.threads import limit_blas_threads, limit_torch_threads

Mode = Literal["r", "w", "rw"]

limit_torch_threads()
limit_blas_threads()


def export(vec: PETSc.Vec, mode: Mode) -> torch.Tensor:
    """Return the (local size,) tensor that shares a Vec's memory at this moment.

    The lean form of `as_tensor` for callbacks, where PETSc reads no norm between the export and
    the write. Export at each use: a kept tensor follows neither `placeArray` nor a move between
    host and device. On a GPU, use it under `one_stream`.
    """
    kind = vec.getType()
    if kind == "nest":
        raise TypeError("a nested Vec is not one array; view each of vec.getNestSubVecs()")
    if kind is None:
        raise ValueError("the Vec has no type yet; call its setFromOptions() or setUp()")
    if "kokkos" in kind:
        raise TypeError(f"petsc4py exports a {kind} Vec as host memory even where it is not")
    if kind.endswith(("hip", "cuda")):
        if kind.endswith("hip"):
            raise TypeError(f"a {kind} Vec cannot be viewed; of the GPU types only cuda can")
        device_of(vec)  # Says so if torch lacks CUDA.
    try:
        tensor = (
            _export_complex(vec, mode) if SCALAR.is_complex else from_dlpack(vec.toDLPack(mode))
        )
    except PETSc.Error as error:
        if mode != "r" and is_locked(vec):
            raise ValueError(f'PETSc has locked this Vec, so use mode "r", not "{mode}"') from error
        raise
    # A Vec from createWithDLPack remembers the shape of its tensor.
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def export_on(device: torch.device, vec: PETSc.Vec, mode: Mode) -> torch.Tensor:
    """As `export`, for a matrix on `device`. PETSc copies a CUDA Vec for one on the host."""
    if PETSC_HAS_CUDA and device == HOST and vec.getType().endswith("cuda"):
        return _export_host(vec, mode)
    tensor = export(vec, mode)
    if PETSC_HAS_CUDA and tensor.device != device:
        raise ValueError(
            f"the matrix is on {device}, but the Vec is on {tensor.device}; "
            "take Vecs from the matrix's createVecs(), or give them the type cuda"
        )
    return tensor


def _export_complex(vec: PETSc.Vec, mode: Mode) -> torch.Tensor:
    """Go round toDLPack, which rejects complex128 and mislabels complex64."""
    device = device_of(vec)
    if device == HOST:
        return _export_host(vec, mode)
    # PETSc takes a reference of its own, as toDLPack does, so `vec.destroy()` frees nothing yet.
    return tensor_at(_gpu_address(vec, mode), vec.getLocalSize(), SCALAR, copy.copy(vec), device)


def _gpu_address(vec: PETSc.Vec, mode: Mode) -> int:
    """Upload unless `mode` is "w"; unless it is "r", make the GPU's values the only valid ones."""
    address = vec.getCUDAHandle(mode)
    vec.restoreCUDAHandle(address, mode)
    return address


def _export_host(vec: PETSc.Vec, mode: Mode) -> torch.Tensor:
    if mode != "r":
        vec.getArray()  # Checks the lock and raises the state.
    array = vec.getArray(readonly=True)
    return tensor_at(array.ctypes.data, array.size, SCALAR, array)


class _View:
    __slots__ = ("_address", "_loan", "_mode", "_source", "_tensor", "_version")

    def __init__(self, source: Any, mode: Mode) -> None:
        self._source = source
        self._mode = mode

    def __enter__(self) -> torch.Tensor:
        source = self._source
        self._address: int | None = None
        self._loan: Loan | None = None
        if not isinstance(source, PETSc.Vec):
            array = source.array
            if isinstance(array, torch.Tensor):
                tensor = array[...]  # A view of its own, so that reshaping it harms nothing.
            else:
                tensor = torch.from_numpy(array)
                self._address = tensor.data_ptr()
        elif source:
            tensor = export(source, self._mode)
            self._address = tensor.data_ptr()
            if tensor.is_cuda:
                torch_waits_for_petsc(tensor)
            else:
                self._loan = hold_or_borrow(tensor, self._address, source)
        else:
            raise ValueError("the Vec was destroyed, or never created")
        self._tensor = tensor
        self._version = writes_so_far(tensor) if self._mode == "r" else None
        return tensor

    def __exit__(self, error_type: object, *_: object) -> None:
        tensor, source, loan = self._tensor, self._source, self._loan
        del self._tensor, self._loan
        moved = self._mode != "r" and self._address not in (None, tensor.data_ptr())
        written = self._version is not None and writes_so_far(tensor) != self._version
        is_followed = tensor.requires_grad and not tensor.is_leaf and self._mode != "r"
        # Autograd cannot see PETSc's later writes; this makes it refuse a tensor it has saved.
        increment_version(tensor)
        if isinstance(source, PETSc.Vec) and source:
            if tensor.is_cuda:
                petsc_waits_for_torch(tensor)  # After a read too, which PETSc must not overwrite.
                if self._mode != "r":
                    # A read on the host within the block has left a copy there, marked as valid.
                    _gpu_address(source, "rw")
            if self._mode != "r" or written:
                source.stateIncrease()  # Drops the cached norms.
        if loan:
            loan.end(tensor)
        if moved and error_type is None:
            raise ValueError(
                "the tensor was given other memory, as by share_memory_(), set_() or .data =, so "
                "writes to it are lost; use copy_()"
            )
        if written and error_type is None:
            raise ValueError('the tensor was changed under mode "r"; use "rw"')
        if is_followed and error_type is None:
            warn_of_no_gradient("as_tensor", {"what was written in the block": tensor})


def as_tensor(source: PETSc.Vec | Field, mode: Mode = "rw") -> _View:
    """Return a context manager that yields a tensor sharing memory with a Vec or a Field.

    A Vec gives (local size,); a Field gives its owned points, ([nz, [ny,]] nx, dof). `mode` is
    "r" to read, "w" to overwrite, or "rw". No message is sent, but "w" and "rw" on a Vec are
    collective: every rank must enter, even one that writes nothing, or the ranks disagree about
    a cached norm and the next `norm()` hangs.

    PETSc learns of writes only as the block ends, so clone what you need after that. A kept host
    tensor holds the memory of a Vec that owns it. If the Vec borrows it, as a local form does, the
    tensor raises once the owner has gone. A CUDA Vec gives a CUDA tensor, and the block's work on
    torch's current stream is ordered after and before PETSc's.
    """
    if mode not in ("r", "w", "rw"):
        raise ValueError(f'mode must be "r", "w" or "rw", not {mode!r}')
    if not isinstance(source, PETSc.Vec | Field):
        raise TypeError(f"as_tensor takes a PETSc.Vec or a Field, not {type(source).__name__}")
    return _View(source, mode)
