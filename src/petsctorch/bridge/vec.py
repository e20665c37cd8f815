"""View a tensor as a Vec."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc
from torch.utils.dlpack import to_dlpack

from petsctorch.bridge.pins import pinned_array
from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.streams import petsc_waits_for_torch
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.runtime.device import usable_device
from petsctorch.runtime.together import failing_together, mpi_comm, require_same

_SERIAL = MPI.COMM_WORLD.size == 1


def _ignoring_cached_norms(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def fresh(vec: PETSc.Vec, *arguments: Any, **keywords: Any) -> Any:
        vec.stateIncrease()
        return method(vec, *arguments, **keywords)

    return fresh


class TensorVec(PETSc.Vec):
    """A Vec whose tensor may have been written behind its back, so it trusts no cached norm."""

    __slots__ = ()

    copy = _ignoring_cached_norms(PETSc.Vec.copy)
    norm = _ignoring_cached_norms(PETSc.Vec.norm)
    normalize = _ignoring_cached_norms(PETSc.Vec.normalize)
    set = _ignoring_cached_norms(PETSc.Vec.set)
    zeroEntries = _ignoring_cached_norms(PETSc.Vec.zeroEntries)

    _is_finalized = PETSc.Sys.isFinalized  # As Python exits, `PETSc` itself may be gone.

    def __del__(self) -> None:
        # With a wrapper that lies in a cycle, Python would collect the Vec's attributes, and so
        # its memory, even while PETSc holds the Vec. Only a count falls here, on this rank alone.
        if self and not self._is_finalized() and self.getRefCount() > 1:
            self.destroy()


def _check(tensor: torch.Tensor, block_size: int) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"as_vec takes a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype != SCALAR:
        raise TypeError(f"the tensor is {tensor.dtype}, but this PETSc's scalars are {SCALAR}")
    if tensor.layout != torch.strided:
        raise ValueError(f"the tensor is {tensor.layout}, but a Vec needs dense memory")
    if not tensor.is_contiguous():
        raise ValueError(
            f"the tensor of shape {tuple(tensor.shape)} has strides {tensor.stride()}, but a Vec "
            "needs contiguous memory; tensor.contiguous() makes a copy that has it"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy conjugate or negative; call resolve_conj() on it")
    if tensor.requires_grad:
        raise ValueError("autograd would not see PETSc's writes; pass tensor.detach()")
    if tensor.is_cuda:
        usable_device(tensor.device, "the tensor given to as_vec", in_petsc=True)
    elif not tensor.is_cpu:
        raise ValueError(f"the tensor is on {tensor.device}, but as_vec needs the CPU or CUDA")
    if block_size < 1 or tensor.numel() % block_size:
        raise ValueError(f"block_size {block_size} does not divide {tensor.numel()} entries")


def as_vec(tensor: torch.Tensor, *, block_size: int = 1, comm: Any = None) -> PETSc.Vec:
    """Return a Vec whose local part is the memory of a contiguous tensor of any shape.

    Collective over `comm`, by default PETSc's. The Vec keeps the memory alive, and on the host
    in place. PETSc's solvers cache norms, so between solves write inside `as_tensor(vec)`, or call
    `vec.stateIncrease()`.

    A CUDA tensor gives a CUDA Vec, which may come to have a copy on the host too: then only
    `as_tensor(vec)` keeps the two in step.
    """
    if _SERIAL or (ranks := mpi_comm(comm)).size == 1:
        _check(tensor, block_size)
    else:
        with failing_together(ranks):
            _check(tensor, block_size)
        require_same(ranks, "as_vec", block_size=block_size, device=tensor.device.type)
        free_dropped_objects(ranks)
    if tensor.is_cuda:
        vec = _through_dlpack(tensor, block_size, comm)
        petsc_waits_for_torch(tensor)
        return vec
    return TensorVec().createWithArray(pinned_array(tensor), None, block_size, comm)


def _through_dlpack(tensor: torch.Tensor, block_size: int, comm: Any) -> PETSc.Vec:
    """Go round createCUDAWithArrays, which before petsc4py 3.26 wants a host array too."""
    flat = tensor.detach().view(-1)
    vec = TensorVec().createWithDLPack(to_dlpack(flat), None, block_size, comm)
    vec.setAttr("petsctorch_tensor", flat)  # petsc4py would let it die.
    return vec
