"""Serial systems of many dense blocks, for the benchmarks of the block preconditioners."""

from typing import Any

import numpy as np
import scipy.sparse
from petsc4py import PETSc


def stiff_blocks(count: int, size: int) -> np.ndarray:
    """Return the identity minus mass-conserving rate matrices with entries of order 100."""
    blocks = np.random.default_rng(0).uniform(-100, 0, (count, size, size))
    np.einsum("bii->bi", blocks)[:] += 1 - np.einsum("bij->bj", blocks)
    return blocks


def block_diagonal(blocks: np.ndarray) -> scipy.sparse.bsr_array:
    return scipy.sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))


def with_diffusion(blocks: np.ndarray, side: int) -> scipy.sparse.bsr_array:
    """Add 7-point diffusion of each unknown on a cube of side³ cells."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    cube = scipy.sparse.kronsum(scipy.sparse.kronsum(line, line), line, format="csr")
    values = cube.data[:, None, None] * np.eye(blocks.shape[1])
    values[cube.indices == np.repeat(np.arange(side**3), np.diff(cube.indptr))] += blocks
    return scipy.sparse.bsr_array((values, cube.indices, cube.indptr))


def as_petsc(entries: Any, kind: str) -> PETSc.Mat:
    """Copy a SciPy BSR array to a serial "aij" Mat without its zeros, or a "baij" one."""
    mat, size = PETSc.Mat(), entries.blocksize[0]
    if kind == "aij":
        entries = entries.tocsr()
        entries.eliminate_zeros()
    entries.sort_indices()
    indices = (array.astype(PETSc.IntType) for array in (entries.indptr, entries.indices))
    create = mat.createAIJ if kind == "aij" else mat.createBAIJ
    return create(entries.shape, size, csr=(*indices, entries.data.ravel()), comm=PETSc.COMM_SELF)


def new_pc(mat: PETSc.Mat, kind: Any) -> PETSc.PC:
    """Return a PC, set up, of a PETSc type or with a Python context."""
    pc = PETSc.PC().create(PETSc.COMM_SELF)
    pc.setType(kind if isinstance(kind, str) else "python")
    if not isinstance(kind, str):
        pc.setPythonContext(kind)
    pc.setOperators(mat)
    pc.setUp()
    return pc


def solved(mat: PETSc.Mat, pc: PETSc.PC) -> int | None:
    """Return GMRES's iterations to a true relative residual of 1e-8, or None if it fails."""
    ksp = PETSc.KSP().create(PETSc.COMM_SELF)
    ksp.setPC(pc)
    ksp.setPCSide(PETSc.PC.Side.RIGHT)
    ksp.setTolerances(rtol=1e-8, max_it=1000)
    x, b = mat.createVecRight(), mat.createVecLeft()
    b.array[:] = np.random.default_rng(1).random(b.size)
    ksp.solve(b, x)
    return ksp.its if ksp.is_converged else None
