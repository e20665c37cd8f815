"""Keep a stencil matrix's null spaces attached for as long as its values have them."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.tensor import export
from petsctorch.runtime.together import failing_together

if TYPE_CHECKING:
    from petsctorch.solvers.mat.stencil.product import Stencil

NullSpace = Literal["constant"] | bool | torch.Tensor | Sequence[torch.Tensor] | None
# A constant for each unknown that has one, or this rank's part of (count, rows) vectors.
Basis = Literal["constant"] | torch.Tensor

# Of a row's sum of magnitudes, and of a vector's length: what rounding may leave.
_ROUNDING = float(np.finfo(PETSc.RealType).eps) ** 0.75


def checked_basis(given: NullSpace, name: str, shape: tuple[int, ...], dof: int) -> Basis | None:
    """Return what a user gave as a basis, which shares no memory with it."""
    if given is None or given is False:
        return None
    if given is True or (isinstance(given, str) and given == "constant"):
        return "constant"
    vectors: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not vectors or not all(isinstance(each, torch.Tensor | np.ndarray) for each in vectors):
        raise TypeError(f'{name} must be "constant", a tensor or a list of tensors, not {given!r}')
    tensors = [torch.tensor(v) if isinstance(v, np.ndarray) else v.detach() for v in vectors]
    for tensor in tensors:
        if tensor.shape != (*shape, dof) and (dof > 1 or tensor.shape != shape):
            raise ValueError(
                f"a vector of {name} has shape {tuple(tensor.shape)}, but this rank's points have "
                f"shape {shape}, with {dof} unknowns at each"
            )
        if tensor.is_complex() and tensor.imag.any():
            raise TypeError(f"the vectors of {name} must be real")
    return torch.stack([tensor.real.flatten().to("cpu", SCALAR.to_real()) for tensor in tensors])


def _orthonormal(basis: Basis, name: str, comm: MPI.Intracomm) -> Basis:
    """Gram-Schmidt, twice over, in place. Collective."""
    if isinstance(basis, str):
        return basis
    for at, vector in enumerate(basis):
        vector /= comm.allreduce(float(vector.abs().max()), MPI.MAX)
        before = comm.allreduce(float(vector @ vector)) ** 0.5
        for _ in range(2):
            vector -= comm.allreduce(basis[:at] @ vector) @ basis[:at]
        length = comm.allreduce(float(vector @ vector)) ** 0.5
        if not length > _ROUNDING**0.5 * before:
            _refuse(comm, f"vector {at} of {name} is zero, not finite, or depends on the others")
        vector /= length
    return basis


class NullSpaces:
    """The null space of a matrix, and that of its transpose. All is collective.

    If the second is not given, it is taken to be the first or constant, where that is so.
    """

    def __init__(self, right: Basis, left: Basis | None, comm: MPI.Intracomm) -> None:
        self._right = _orthonormal(right, "null_space", comm)
        self._left = None if left is None else _orthonormal(left, "transposed_null_space", comm)

    def attach(self, stencil: "Stencil", mat: PETSc.Mat, *, must_hold: bool = False) -> None:
        """Give `mat` the vectors that its present values take to zero."""
        with contextlib.ExitStack() as stack:
            absolute, comm = stencil.absolute(mat), mat.comm.tompi4py()
            x, sizes, image = (mat.createVecRight() for _ in range(3))
            for held in (absolute, x, sizes, image):
                stack.callback(held.destroy)

            def holding(basis: Basis, name: str = "", *, transpose: bool) -> list[PETSc.Vec]:
                x.set(1)
                (absolute.multTranspose if transpose else absolute.mult)(x, sizes)
                sizes.shift(float(np.finfo(PETSc.RealType).tiny))
                vectors, errors = _vectors(basis, x), []
                for vector in vectors:
                    stack.callback(vector.destroy)
                    (stencil.multTranspose if transpose else stencil.mult)(mat, vector, image)
                    image.pointwiseDivide(image, sizes)
                    peak = PETSc.NormType.INFINITY
                    errors.append(image.norm(peak) / vector.norm(peak))
                error = min(errors) if isinstance(basis, str) else max(errors)
                if must_hold and name and not error <= _ROUNDING:
                    _refuse(comm, _refusal(name, basis, error, transpose))
                return [v for v, error in zip(vectors, errors, strict=True) if error <= _ROUNDING]

            right = holding(self._right, "null_space", transpose=False)
            if self._left is None:
                guesses: tuple[Basis, ...] = (self._right, "constant")
                found = (holding(basis, transpose=True) for basis in guesses if right)
                left = next((each for each in found if len(each) == len(right)), [])
            else:
                left = holding(self._left, "transposed_null_space", transpose=True)
                if must_hold and len(left) != len(right):
                    counts = f"{len(right)} and {len(left)}"
                    _refuse(
                        comm, f"the two null spaces have {counts} vectors, but must have as many"
                    )
            for vectors, attach in ((right, mat.setNullSpace), (left, mat.setTransposeNullSpace)):
                space = PETSc.NullSpace()
                if len(vectors) == 1 and vectors[0].min()[1] == vectors[0].max()[1]:
                    space.create(constant=True, comm=mat.comm)
                elif vectors:
                    space.create(vectors=vectors, comm=mat.comm)
                attach(space)
                space.destroy()


def _vectors(basis: Basis, like: PETSc.Vec) -> list[PETSc.Vec]:
    dof = like.getBlockSize()
    vectors = [like.duplicate() for _ in range(dof if isinstance(basis, str) else len(basis))]
    for at, vector in enumerate(vectors):
        if isinstance(basis, str):
            export(vector, "w").zero_()[at::dof] = (dof / like.getSize()) ** 0.5
        else:
            export(vector, "w").copy_(basis[at])
    return vectors


def _refuse(comm: MPI.Intracomm, message: str) -> None:
    with failing_together(comm):
        raise ValueError(message)


def _refusal(name: str, basis: Basis, error: float, transpose: bool) -> str:
    what, line = ("transpose", "column") if transpose else ("matrix", "row")
    cure = "Build the coefficients and the vectors in full precision."
    if isinstance(basis, str):
        cure = (
            "A neighbour beyond an edge is left out, so for a closed edge take its coupling out of "
            "the centre too. If a combination of the unknowns is constant, give that as a tensor."
        )
    return (
        f"the {what} does not take {name} to zero: it leaves up to {error:.2g} of a {line}'s size. "
        + cure
    )
