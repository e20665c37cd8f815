import numpy as np
import pytest
import scipy.sparse
from petsc4py import PETSc
from support.matrices import block_sparse, distributed

from petsctorch.bridge.mat import other_columns, owned_columns, pattern_stamp, with_sparse_rows


def densified(rows, columns, width):
    shape = ((len(rows.starts) - 1) * rows.block_size, width)
    arrays = (rows.values.mT.numpy(), np.asarray(columns), rows.starts.numpy())
    return (
        scipy.sparse.bsr_array(arrays, shape=shape).toarray() if len(columns) else np.zeros(shape)
    )


@pytest.mark.parametrize("empty_rank", [False, True])
@pytest.mark.parametrize(("kind", "size"), [("aij", 1), ("aij", 3), ("baij", 1), ("baij", 3)])
def test_the_views_hold_the_matrix_and_leave_its_state(kind, size, empty_rank):
    dense = block_sparse(11, size)
    mat = distributed(dense, size, kind, empty_rank=empty_rank)
    start, stop = mat.getOwnershipRange()
    state = mat.stateGet()

    owned = owned_columns(mat)
    seen = densified(owned, owned.columns + start // owned.block_size, len(dense))
    if other := other_columns(mat):
        rows, global_columns = other
        seen += densified(rows, global_columns[rows.columns], len(dense))

    np.testing.assert_array_equal(seen, dense[start:stop])
    assert mat.stateGet() == state
    before = owned.values.clone()
    mat.scale(2.0)
    assert (owned.values == 2 * before).all()


def test_the_stamp_follows_the_pattern_and_not_the_values():
    mat = distributed(np.eye(6))
    stamp = pattern_stamp(mat)
    mat.scale(2.0)
    assert pattern_stamp(mat) == stamp != pattern_stamp(mat.copy())
    mat.setOption(PETSc.Mat.Option.NEW_NONZERO_ALLOCATION_ERR, False)
    if mat.comm.rank == 0:
        mat.setValue(0, 5, 1.0)
    mat.assemble()
    assert pattern_stamp(mat) != stamp


@pytest.mark.parametrize("kind", ["sbaij", "dense"])
def test_other_types_are_copied_with_a_warning(kind):
    dense = block_sparse(6, 2)
    dense += dense.T
    mat = distributed(dense, 2, kind)
    with pytest.warns(UserWarning, match=f"Reader copies a ...{kind}"):
        copy = with_sparse_rows(mat, "Reader")
    assert kind in mat.getType()
    assert copy.getBlockSize() == 2
    assert copy.norm() == pytest.approx(np.linalg.norm(dense))


def test_a_matrix_without_entries_is_refused():
    with pytest.raises(TypeError, match="type python has none"):
        with_sparse_rows(PETSc.Mat().createPython(6, object()), "Reader")
