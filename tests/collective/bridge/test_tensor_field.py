"""TensorField against the plain Field, through the code that a GPU would run."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from petsc4py import PETSc
from support.devices import ELSEWHERE, no_unplaced_tensors
from support.grids import grid_arguments

import petsctorch as pt
from petsctorch.memory import ledger

RANKS = MPI.COMM_WORLD.size


def filled_pair(grid, dof=2, ghost=1, device=ELSEWHERE, **options):
    plain = grid.field(dof, ghost, **options)
    field = pt.TensorField(grid, dof, ghost, device=device, **options)
    plain.ghosted = np.random.default_rng(grid.comm.rank).integers(1, 99, plain.ghosted.shape)
    field.ghosted = plain.ghosted
    return plain, field


@pytest.mark.parametrize("gpu_aware", [False, True])
@given(
    arguments=grid_arguments(RANKS, least=2),
    ghost=st.integers(0, 2),
    stencil=st.sampled_from(["box", "star"]),
    dtype=st.sampled_from(["float64", "complex64", "int16"]),
)
def test_an_exchange_matches_the_plain_one(gpu_aware, arguments, ghost, stencil, dtype):
    PETSc.Options()["use_gpu_aware_mpi"] = gpu_aware
    with no_unplaced_tensors():
        plain, field = filled_pair(pt.Grid(**arguments), 3, ghost, stencil=stencil, dtype=dtype)
        swap = field._halo._swap
        assert swap is None or swap.staged != gpu_aware
        for _ in range(2):  # The second reuses the buffers.
            for one in (plain, field):
                one.array += 1
                one.exchange()
            np.testing.assert_array_equal(field.ghosted, plain.ghosted)


def test_exchanges_may_overlap():
    grid = pt.Grid((9, 7), periodic=True)
    pairs = [filled_pair(grid, dof) for dof in (1, 1, 3)]
    pairs[1][0].array *= 2
    pairs[1][1].array *= 2
    for _, field in pairs:
        field.exchange_begin()
    with pytest.raises(RuntimeError, match="during an exchange"):
        field.exchange()
    for plain, field in reversed(pairs):
        field.exchange_end()
        plain.exchange()
        np.testing.assert_array_equal(field.ghosted, plain.ghosted)


def test_vecs_are_those_of_the_plain_field():
    plain, field = filled_pair(pt.Grid((7, 5)))
    vec = field.to_vec()
    assert vec.equal(plain.to_vec())
    before = vec.norm()
    field.array *= 2
    assert field.to_vec(vec).norm() == pytest.approx(2 * before)
    np.testing.assert_array_equal(field.from_vec(plain.to_vec()).array, plain.array)
    with pytest.raises(TypeError, match="int32 cannot hold"):
        pt.TensorField(field.grid, 2, device="cpu", dtype=torch.int32).from_vec(vec)


def test_views_share_memory_and_copies_do_not():
    plain, field = filled_pair(pt.Grid((7, 5), periodic=True))
    twin, on_host = copy.deepcopy(field), field.to_host()
    with pt.as_tensor(field) as values:
        values.zero_()
    assert not field.array.any()
    assert isinstance(twin, pt.TensorField)
    assert type(on_host) is pt.Field
    np.testing.assert_array_equal(on_host.ghosted, plain.ghosted)
    for one in (plain, twin):
        one.exchange()
    np.testing.assert_array_equal(twin.ghosted, plain.ghosted)


def test_a_checkpoint_saves_and_restores_it(shared_path):
    plain, field = filled_pair(pt.Grid((7, 5)))
    pt.save_checkpoint(shared_path / "q.h5", {"q": field})
    field.array = 0
    pt.load_checkpoint(shared_path / "q.h5", {"q": field})
    np.testing.assert_array_equal(field.ghosted, plain.ghosted)


def test_the_ledger_counts_it_until_it_is_freed():
    field = pt.TensorField(pt.Grid((7, 5)), 2, 1, device=ELSEWHERE)
    (held,) = (entry.nbytes for entry in ledger.entries() if entry.holder is field)
    assert held == field.nbytes if RANKS == 1 else held > field.nbytes
    field.free()
    assert not any(entry.holder is field for entry in ledger.entries())
    with pytest.raises(RuntimeError, match="freed"):
        field.exchange()


@pytest.mark.parametrize("device", ["gpu", "meta", None])
def test_a_bad_device_on_one_rank_fails_on_all(comm, device):
    with pytest.raises(ValueError, match=f"cpu, cuda or cuda:N, not {device!r}"):
        pt.TensorField(pt.Grid((7,)), device=device if comm.rank == RANKS - 1 else "cpu")
