import gc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from petsc4py import PETSc

import petsctorch as pt
from petsctorch.bridge import torch_internals
from petsctorch.bridge.scalars import SCALAR
from petsctorch.bridge.vec import _through_dlpack


def uneven_vec(comm, value=1.0):
    vec = PETSc.Vec().createMPI((3 + 2 * comm.rank, None))
    vec.set(value)
    return vec


@given(st.lists(st.integers(0, 9), min_size=3, max_size=3), st.sampled_from(["w", "rw"]))
def test_a_write_reaches_the_vec_and_its_norm(sizes, mode):
    world = PETSc.COMM_WORLD
    vec = PETSc.Vec().createMPI((sizes[world.rank], None))
    vec.set(1.0)
    with pt.as_tensor(vec, mode) as tensor:
        assert tensor.shape == (sizes[world.rank],)
        assert tensor.dtype == SCALAR
        vec.norm()  # Cached in the middle of the write.
        tensor.fill_(-2.0)
    assert vec.norm() == pytest.approx(2 * sum(sizes[: world.size]) ** 0.5)


def test_the_tensor_is_the_vecs_memory(comm):
    vec = uneven_vec(comm)
    with pt.as_tensor(vec, "r") as tensor:
        assert tensor.data_ptr() == vec.array_r.ctypes.data


def test_zeroing_works_after_a_write_on_one_rank(comm):
    vec = uneven_vec(comm, 0.0)
    with pt.as_tensor(vec) as tensor:
        assert vec.norm() == 0
        if comm.rank == 0:
            tensor[0] = 5.0
    assert vec.norm() == 5
    vec.zeroEntries()
    assert not vec.array_r.any()


def test_an_exception_in_the_block_still_drops_the_norm(comm):
    vec = uneven_vec(comm, 0.0)
    with pytest.raises(KeyError), pt.as_tensor(vec) as tensor:
        vec.norm()
        tensor.fill_(1.0)
        raise KeyError
    assert vec.norm(PETSc.NormType.INFINITY) == 1


def test_reading_leaves_the_state_and_writing_while_reading_is_reported(comm):
    vec = uneven_vec(comm)
    state = vec.stateGet()
    with pt.as_tensor(vec, "r"):
        pass
    assert vec.stateGet() == state
    with pytest.raises(ValueError, match='under mode "r"'), pt.as_tensor(vec, "r") as tensor:
        tensor.mul_(3)
    assert vec.norm(PETSc.NormType.INFINITY) == 3


def test_views_work_in_inference_mode(comm):
    with torch.inference_mode(), pt.as_tensor(uneven_vec(comm), "r") as tensor:
        assert tensor.sum() == len(tensor)


def test_the_locked_input_of_a_callback_can_only_be_read(comm):
    class Doubling:
        def mult(self, mat, x, y):
            with pytest.raises(ValueError, match="locked"), pt.as_tensor(x, "rw"):
                pass
            with pt.as_tensor(x, "r") as source, pt.as_tensor(y, "w") as target:
                torch.mul(source, 2, out=target)

    x, y = uneven_vec(comm), uneven_vec(comm)
    mat = PETSc.Mat().createPython((x.sizes, x.sizes), Doubling())
    mat.mult(x, y)
    assert (y.array_r == 2).all()


def test_each_view_follows_a_placed_array(comm):
    vec = uneven_vec(comm)
    view = pt.as_tensor(vec, "r")
    with view as tensor:
        assert (tensor == 1).all()
    vec.placeArray(np.full(vec.local_size, 7, PETSc.ScalarType))
    with view as tensor:
        assert (tensor == 7).all()
    vec.resetArray()


def test_a_tensor_outlives_its_vec():
    vec = PETSc.Vec().createSeq(1 << 18)
    vec.set(4.0)
    with pt.as_tensor(vec) as tensor:
        vec.destroy()
    PETSc.Vec().createSeq(1 << 18).set(9.0)
    assert (tensor == 4).all()


def test_a_ghosted_vec_gives_its_owned_part(comm):
    vec = PETSc.Vec().createGhost([0], (4, None))
    with pt.as_tensor(vec) as tensor:
        assert tensor.shape == (4,)


def test_autograd_refuses_values_that_petsc_may_have_changed(comm):
    vec = uneven_vec(comm, 3.0)
    weight = torch.ones((), dtype=SCALAR, requires_grad=True)
    with pt.as_tensor(vec, "r") as tensor:
        shared, cloned = (weight * tensor).sum().real, (weight * tensor.clone()).sum().real
    vec.set(100.0)
    with pytest.raises(RuntimeError, match="inplace"):
        shared.backward()
    cloned.backward()
    assert weight.grad == 3 * vec.local_size


def test_what_is_no_single_array_is_refused(comm):
    nested = PETSc.Vec().createNest([uneven_vec(comm), uneven_vec(comm)])
    for source, mode, error, words in [
        (nested, "rw", TypeError, "nested"),
        (nested, "r", TypeError, "nested"),
        (PETSc.Vec(), "r", ValueError, "destroyed"),
        (PETSc.Vec().create(), "r", ValueError, "no type"),
        (np.ones(3), "r", TypeError, "ndarray"),
        (uneven_vec(comm), "a", ValueError, "'a'"),
    ]:
        with pytest.raises(error, match=words), pt.as_tensor(source, mode):
            pass


def test_a_field_gives_its_owned_points():
    field = pt.Grid((7, 5)).field(dof=2, ghost=1)
    with pt.as_tensor(field, "w") as tensor:
        tensor.fill_(1.0)
    assert tensor.shape == field.array.shape
    assert field.ghosted.sum() == field.array.sum() == field.array.size


def test_as_vec_shares_and_keeps_the_memory(comm):
    tensor = torch.full((comm.rank, 1 << 15, 2), 2.0, dtype=SCALAR)  # Rank 0 owns nothing.
    count = comm.allreduce(tensor.numel())
    vec = pt.as_vec(tensor, block_size=2)
    assert (vec.size, vec.block_size) == (count, 2)
    vec.scale(2.0)
    assert (tensor == 4).all()
    del tensor
    gc.collect()
    torch.zeros(1 << 17, dtype=SCALAR)
    assert vec.sum() == 4 * count


def test_as_vec_sees_direct_writes_to_the_tensor(comm):
    tensor = torch.zeros(4, dtype=SCALAR)
    vec = pt.as_vec(tensor)
    assert vec.norm() == 0
    if comm.rank == 0:
        tensor += 1
    assert vec.norm() == 2
    vec.zeroEntries()
    tensor += 1
    vec.zeroEntries()
    assert not tensor.any()


def test_the_route_of_cuda_tensors_shares_and_keeps_a_host_tensor(comm):
    tensor = torch.ones((comm.rank + 1, 1 << 15, 2), dtype=SCALAR)[1:]  # Rank 0 owns nothing.
    vec = _through_dlpack(tensor, 2, None)
    assert (vec.local_size, vec.block_size) == (tensor.numel(), 2)
    vec.scale(2.0)
    assert (tensor == 2).all()
    alone = _through_dlpack(torch.arange(1 << 18).to(SCALAR)[3:], 1, PETSc.COMM_SELF)
    torch.zeros(1 << 18, dtype=SCALAR)
    np.testing.assert_array_equal(alone.array_r, np.arange(3, 1 << 18))


def test_as_vec_takes_a_communicator():
    assert pt.as_vec(torch.ones(3, dtype=SCALAR), comm=PETSc.COMM_SELF).size == 3


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (torch.ones(4, dtype=torch.int64), TypeError, "int64"),
        (torch.ones(4, dtype=torch.float16), TypeError, "float16"),
        (torch.ones(8, dtype=SCALAR)[::2], ValueError, r"strides \(2,\)"),
        (torch.ones(2, 2, dtype=SCALAR).T, ValueError, "contiguous"),
        (torch.ones(1, dtype=SCALAR).expand(4), ValueError, "contiguous"),
        (torch.ones(4, dtype=SCALAR, requires_grad=True), ValueError, "detach"),
        (torch.ones(4, dtype=SCALAR, device="meta"), ValueError, "meta"),
        (torch.ones(3, dtype=SCALAR), ValueError, "does not divide 3"),
        (np.ones(4), TypeError, "ndarray"),
    ],
)
def test_a_bad_tensor_on_one_rank_is_refused_on_all(comm, bad, error, words):
    tensor = bad if comm.rank == comm.size - 1 else torch.ones(4, dtype=SCALAR)
    with pytest.raises(error, match=words):
        pt.as_vec(tensor, block_size=2)


def test_views_work_on_an_untested_petsc(untested_petsc):
    vec = PETSc.Vec().createGhost([0], (3, None))
    with vec.localForm() as local, pt.as_tensor(local) as tensor:
        tensor.fill_(2)
    assert type(tensor) is torch.Tensor and tensor.sum() == 8
    assert vec.sum() == 2 * vec.size


def test_this_torch_has_the_internals_that_catch_misuse():
    assert torch_internals.CAN_FIND_VIEWS
    assert all(hasattr(torch.UntypedStorage, name) for name in torch_internals.STORAGE_MOVES)
