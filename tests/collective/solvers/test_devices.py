"""The solvers' paths for a device, as far as a CPU can take them."""

import numpy as np
import pytest
import torch
from petsc4py import PETSc
from support.block_pcs import applied, set_up, view_of
from support.build import PRECONDITIONERS, needs_real_petsc
from support.devices import ELSEWHERE, no_unplaced_tensors
from support.matrices import distributed
from support.stencils import box, dense_stencil, owned_stencil, random_stencil, star

import petsctorch as pt
from petsctorch.bridge.staging import Staging
from petsctorch.codegen.backends import forced
from petsctorch.grid.layout import Layout
from petsctorch.runtime.device import missing_for_cuda, petsc_has_cuda
from petsctorch.solvers.pc.line.blocks import LineBlocks

SIZES, DOF = (7, 6), 2
ROWS = 7 * 6 * DOF
without_cuda = pytest.mark.skipif(not missing_for_cuda(in_petsc=False), reason="CUDA is here")


@pytest.fixture(autouse=True)
def plain_torch():
    """The kernels that run on any device, and need no compiling."""
    with forced("torch"):
        yield


def coefficients(offsets=None, **options):
    random = np.random.default_rng(0)
    return random_stencil(random, offsets or star(2), SIZES, DOF, PETSc.ScalarType, **options)


def stencil_matrix(device=None, **options):
    grid = pt.Grid(SIZES, periodic=(True, False))
    owned = owned_stencil(coefficients(**options), grid)
    return pt.StencilMatrix(grid, owned, dof=DOF, device=device)


@pytest.mark.two_or_three
@pytest.mark.parametrize("assembled", [False, True])
@pytest.mark.parametrize("name", PRECONDITIONERS)
def test_a_staged_apply_gives_the_same_numbers(name, assembled, shared_path):
    mat = stencil_matrix().to_aij() if assembled else stencil_matrix()
    axes = {"axis": "x,y"} if name == "Line" else {}
    direct = set_up(mat, name=name, device="auto", **axes)
    staged = set_up(mat, name=name, device=ELSEWHERE, **axes)
    x = np.random.default_rng(1).standard_normal(ROWS)
    for transpose in (False, True):
        np.testing.assert_array_equal(applied(staged, x, transpose), applied(direct, x, transpose))
    assert f"device: {ELSEWHERE}, with copies" in view_of(staged, shared_path)
    assert "device" not in view_of(direct, shared_path)


def test_staging_takes_several_right_hand_sides():
    mat = stencil_matrix()
    x = PETSc.Mat().createDense(((mat.getLocalSize()[0], None), (None, 3)))
    x.setUp()
    x.setRandom()
    results = [x.duplicate(), x.duplicate()]
    for device, y in zip(("auto", ELSEWHERE), results, strict=True):
        pc = set_up(mat, device=device)
        applied(pc, np.ones(ROWS))  # Leaves buffers that are too short.
        pc.matApply(x, y)
    assert results[0].norm() > 0
    assert results[0].equal(results[1])


def test_staging_keeps_its_buffers():
    staging, addresses = Staging(torch.device(ELSEWHERE)), set()

    def double(x, out):
        addresses.add((x.data_ptr(), out.data_ptr()))
        torch.mul(x, 2, out=out)

    for length in (5, 3):
        x = torch.arange(float(length))
        staging.run(double, x, x)
        assert x.tolist() == [2 * i for i in range(length)]
    assert len(addresses) == 1


@pytest.mark.two_or_three
@pytest.mark.parametrize("assembled", [False, True])
@pytest.mark.parametrize("name", PRECONDITIONERS)
def test_a_solve_makes_every_tensor_on_the_device_of_its_matrix(name, assembled):
    mat = stencil_matrix().to_aij() if assembled else stencil_matrix()
    ksp = PETSc.KSP().create()
    ksp.setPC(set_up(mat, name=name))
    ksp.setTolerances(rtol=1e-10)
    x, b = mat.createVecs()
    b.set(1.0)
    with no_unplaced_tensors():
        ksp.solve(b, x)
    assert ksp.is_converged
    assert (mat * x - b).norm() < 1e-7


@pytest.mark.parametrize("kinds", [(0, 1), (2,)])
@pytest.mark.parametrize("kind", ["aij", "baij"])
def test_lines_are_read_from_sparse_rows_in_plain_torch(kind, kinds):
    stencil = stencil_matrix(offsets=box(2), kinds=kinds)
    layout, host = Layout.attached_to(stencil), torch.device("cpu")
    blocks = LineBlocks(stencil.convert(kind), layout, DOF, host)
    for axis in (0, 1):
        with no_unplaced_tensors():
            found = blocks.along(axis)
        with forced("cpu"):
            expected = blocks.along(axis)
        for one, other in zip(found, expected, strict=True):
            assert one.equal(other)


def test_staged_lines_work_where_ranks_own_no_whole_planes():
    dense = dense_stencil(coefficients(), SIZES, (False, False), DOF)
    mat, x = distributed(dense, DOF), np.arange(float(ROWS))
    direct, staged = (set_up(mat, name="Line", grid="7,6", device=d) for d in ("auto", ELSEWHERE))
    np.testing.assert_array_equal(applied(staged, x), applied(direct, x))


@pytest.mark.two_or_three
@needs_real_petsc
def test_a_model_with_its_state_in_a_tensor_gives_the_same_result(shared_path):
    def solved(device):
        model = pt.ReactionDiffusion(
            pt.Grid((6, 5)),
            lambda y, rate: -rate[..., None] * y * y,
            species=2,
            diffusion=(0.1, 0.2),
            initial=lambda x: x,
            boundaries={"x-": pt.Dirichlet(lambda x, t: x[..., 1] + t), "y+": pt.Neumann(0.5)},
            parameters={"rate": 3.0},
            compile=False,
            device=device,
        )
        model.solve(0.01, dt=0.005, rtol=1e-3, atol=1e-3)
        return model

    plain, elsewhere = solved(None), solved(ELSEWHERE)
    assert isinstance(elsewhere.state, pt.TensorField)
    np.testing.assert_array_equal(elsewhere.state.array, plain.state.array)
    elsewhere.save(shared_path / "state.h5")
    elsewhere.state.array = 0
    elsewhere.restore(shared_path / "state.h5")
    np.testing.assert_array_equal(elsewhere.state.array, plain.state.array)


@without_cuda
def test_a_matrix_with_cuda_vecs_names_what_is_missing():
    mat = stencil_matrix().to_aij()
    mat.setVecType("cuda")
    for _ in range(2):  # PETSc itself would crash the second time.
        with pytest.raises(ValueError, match="a Vec of type cuda needs CUDA, but"):
            pt.BlockJacobi().setUp(set_up(mat, kind="none"))


def test_a_bad_device_is_refused():
    with pytest.raises(ValueError, match="device must be auto, cpu, cuda or cuda:N, not 'gpu'"):
        pt.BlockJacobi(device="gpu")


def names_what_is_missing(message, *, in_petsc):
    assert ("was built without CUDA" in message.partition("PETSc")[0]) == (not torch.version.cuda)
    assert ("PETSc was built without CUDA" in message) == (in_petsc and not petsc_has_cuda())
    assert "NVIDIA driver" in message or not torch.version.cuda


@without_cuda
def test_staging_needs_the_driver_and_torch_but_not_petscs_build():
    with pytest.raises((ValueError, PETSc.Error)) as caught:
        set_up(stencil_matrix(), device="cuda")
    message = str(caught.value.__cause__ or caught.value)
    assert message.startswith("-pc_torch_device needs CUDA, but")
    names_what_is_missing(message, in_petsc=False)


@needs_real_petsc
@without_cuda
@pytest.mark.parametrize(
    ("asker", "arguments"),
    [
        ("device='cuda'", {"device": "cuda"}),
        ("-vec_type cuda", {"options": "-vec_type cuda"}),
        ("-heat_dm_vec_type cuda", {"options": {"dm_vec_type": "cuda"}, "prefix": "heat_"}),
    ],
)
def test_a_model_names_what_is_missing_for_cuda(asker, arguments):
    with pytest.raises(ValueError, match=f"^{asker} needs CUDA, but") as caught:
        pt.ReactionDiffusion(pt.Grid((6,)), None, species=1, diffusion=1.0, **arguments)
    names_what_is_missing(str(caught.value), in_petsc=True)


@without_cuda
def test_one_rank_that_asks_for_cuda_fails_all(comm):
    with pytest.raises(ValueError, match="StencilMatrix needs CUDA"):
        stencil_matrix("cuda" if comm.rank == comm.size - 1 else None)
