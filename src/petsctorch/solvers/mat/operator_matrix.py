"""An operator of `petsctorch.kernels` as a PETSc Mat."""

from typing import Any

from petsc4py import PETSc

from petsctorch.bridge.devices import allocator_of, vec_type_for
from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.streams import on_one_stream
from petsctorch.bridge.tensor import export_on
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.kernels.operator import Operator
from petsctorch.memory import ledger
from petsctorch.runtime.device import usable_device
from petsctorch.runtime.gradients import warn_of_no_gradient
from petsctorch.runtime.together import (
    abort_on_uncaught_exception,
    failing_together,
    mpi_comm,
    require_same,
)


def as_mat(operator: Operator, *, comm: Any = None) -> PETSc.Mat:
    """Return the Mat whose diagonal part on each rank is that rank's `operator`. Collective.

    It shares the operator's storage, and has mult, multTranspose, solve, solveTranspose and
    getDiagonal. After `operator.update(...)`, call the Mat's `assemble()` so that solvers notice.
    """
    comm = mpi_comm(comm)
    with failing_together(comm):
        if not isinstance(operator, Operator):
            raise TypeError(
                f"as_mat takes an operator of petsctorch.kernels, not a {type(operator).__name__}"
            )
        if operator.dtype != SCALAR:
            raise TypeError(f"this PETSc works in {SCALAR}, but the operator is {operator.dtype}")
        if operator.device.type not in ("cpu", "cuda"):
            raise ValueError(f"as_mat takes operators on the CPU or CUDA, not {operator.device}")
        usable_device(operator.device, "the operator given to as_mat", in_petsc=True)
        _warn_if_followed(operator)
    require_same(comm, "as_mat", device=operator.device.type)
    abort_on_uncaught_exception()
    free_dropped_objects(comm)
    shape = operator._vector_shape
    block_sizes = set(comm.allgather(max(1, shape[-1]) if len(shape) > 1 else 1))
    mat = PETSc.Mat().create(comm)
    mat.setSizes(
        ((operator.shape[0], PETSc.DECIDE),) * 2, min(block_sizes) if len(block_sizes) == 1 else 1
    )
    mat.setType(PETSc.Mat.Type.PYTHON)
    mat.setPythonContext(_Context(operator))
    mat.setVecType(vec_type_for(operator.device))
    mat.setUp()
    return mat


def _warn_if_followed(operator: Operator) -> None:
    values = {f"the values of the {type(operator).__name__}": operator._tracked}
    warn_of_no_gradient("as_mat", values, "call the operator itself")


def operator_of(mat: PETSc.Mat) -> Operator | None:
    """Return the operator behind a Mat from `as_mat`, or None for any other Mat."""
    context = mat.getPythonContext() if mat.getType() == PETSc.Mat.Type.PYTHON else None
    return context.operator if isinstance(context, _Context) else None


class _Context:
    def __init__(self, operator: Operator) -> None:
        self.operator, self.device = operator, operator.device
        name, allocator = type(operator).__name__, allocator_of(self.device)
        ledger.register(operator, "mats", lambda held: held.nbytes, allocator=allocator, label=name)

    def assemblyEnd(self, mat: PETSc.Mat, *_: object) -> None:
        _warn_if_followed(self.operator)

    def mult(self, mat: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        self._run(self.operator._multiply, x, y, False)

    def multTranspose(self, mat: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        self._run(self.operator._multiply, x, y, True)

    def solve(self, mat: PETSc.Mat, b: PETSc.Vec, x: PETSc.Vec) -> None:
        self._run(self.operator._solve, b, x, False)

    def solveTranspose(self, mat: PETSc.Mat, b: PETSc.Vec, x: PETSc.Vec) -> None:
        self._run(self.operator._solve, b, x, True)

    @on_one_stream
    def getDiagonal(self, mat: PETSc.Mat, diagonal: PETSc.Vec) -> None:
        self.operator._write_diagonal(export_on(self.device, diagonal, "w"))

    @on_one_stream
    def _run(self, apply: Any, x: PETSc.Vec, y: PETSc.Vec, transpose: bool) -> None:
        apply(export_on(self.device, x, "r"), export_on(self.device, y, "w"), transpose)

    def view(self, mat: PETSc.Mat, viewer: PETSc.Viewer) -> None:
        if viewer.getType() != PETSc.Viewer.Type.ASCII:
            raise ValueError("a Mat from as_mat has only a text view")
        nbytes = mat.comm.tompi4py().allreduce(self.operator.nbytes)
        viewer.printfASCII(f"  {type(self.operator).__name__} in {nbytes} bytes\n")
