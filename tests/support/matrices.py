"""Distributed test matrices whose dense twin every rank knows."""

import numpy as np
import scipy.sparse
from petsc4py import PETSc


def uneven_counts(total, ranks, *, empty_rank=False):
    """Split `total` into unequal shares; with `empty_rank`, rank 0 of several gets none."""
    weights = np.arange(ranks) + (0 if empty_rank and ranks > 1 else 1)
    edges = np.round(total * np.cumsum([0, *weights]) / weights.sum()).astype(int)
    return np.diff(edges).tolist()


def block_sparse(blocks, size, seed=0):
    """Return a dense array with a random block pattern and dominant diagonal blocks."""
    random = np.random.default_rng(seed)
    pattern = np.eye(blocks, dtype=bool) | (random.random((blocks, blocks)) < 3 / blocks)
    dense = random.standard_normal((blocks * size,) * 2) * np.kron(pattern, np.ones((size, size)))
    return dense + np.diag(np.abs(dense).sum(axis=1))


def distributed(dense, size=1, kind="aij", *, empty_rank=False):
    """Return `dense` as a Mat with block size `size`, split unevenly over all ranks."""
    world = PETSc.COMM_WORLD
    rows = size * uneven_counts(len(dense) // size, world.size, empty_rank=empty_rank)[world.rank]
    mat = PETSc.Mat().create()
    mat.setSizes(((rows, None), (rows, None)), bsize=size)
    mat.setType(kind)
    mat.setUp()
    if kind == "sbaij":
        mat.setOption(PETSc.Mat.Option.IGNORE_LOWER_TRIANGULAR, True)
    start, stop = mat.getOwnershipRange()
    owned = scipy.sparse.csr_array(dense[start:stop].astype(PETSc.ScalarType))
    indices = (array.astype(PETSc.IntType) for array in (owned.indptr, owned.indices))
    if rows:
        mat.setValuesCSR(*indices, owned.data)
    mat.assemble()
    return mat


def gathered(vec):
    """Return the whole of a Vec on every rank."""
    return np.concatenate(vec.comm.tompi4py().allgather(vec.array_r))


def scattered(values, mat):
    """Return the Vec, laid out like the rows of `mat`, that holds `values`."""
    vec = mat.createVecLeft()
    vec.array[:] = values[slice(*vec.getOwnershipRange())]
    return vec
