"""Checks of PETSc and torch on one GPU. Each takes a device; those that can also run on the CPU."""

import contextlib
import ctypes
import functools

import numpy as np
import torch
from petsc4py import PETSc

import petsctorch as pt
from petsctorch.bridge.devices import vec_type_for
from petsctorch.bridge.scalars import SCALAR
from petsctorch.runtime import libpetsc
from support.build import PRECONDITIONERS
from support.stencils import owned_stencil, random_stencil, star

# About 50 ms: work that is not ordered after this overtakes it.
_DELAY_CYCLES = 100_000_000


def _side(device):
    return 40 if device.type == "cuda" else 5


def stencil_system(device, side, dof=3):
    grid = pt.Grid((side, side, side + 1), periodic=(True, False, False))
    random = np.random.default_rng(0)
    given = random_stencil(random, star(3), grid.sizes, dof, PETSc.ScalarType, kinds=(1,))
    blocks = random.standard_normal((*grid.sizes[::-1], dof, dof))
    given[0, 0, 0] = blocks + 20 * dof * np.eye(dof)
    return pt.StencilMatrix(grid, owned_stencil(given, grid), dof=dof, device=device)


def preconditioner(mat, name, **settings):
    pc = PETSc.PC().create(mat.comm)
    pc.setOperators(mat)
    pc.setType("python" if name in PRECONDITIONERS else name)
    if name in PRECONDITIONERS:
        pc.setPythonContext(getattr(pt, name)(**settings))
    return pc


def _vectors(mat):
    x, b = mat.createVecs()
    b.array = np.cos(np.arange(*b.getOwnershipRange()))
    return x, b


def _applied(pc):
    x, b = _vectors(pc.getOperators()[0])
    pc.apply(b, x)
    return x.getArray(readonly=True).copy()


def _assert_close(found, expected, tolerance=1e3):
    scale = tolerance * np.finfo(PETSc.RealType).eps * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=scale)


def _new_vec(device, size=1000):
    vec = PETSc.Vec().create(PETSc.COMM_SELF)
    vec.setSizes(size)
    vec.setType(vec_type_for(device))
    vec.set(1.0)
    return vec


def _address(vec):
    if not vec.getType().endswith("cuda"):
        return vec.getArray(readonly=True).ctypes.data
    address = vec.getCUDAHandle("r")
    vec.restoreCUDAHandle(address, "r")
    return address


def views_have_the_same_address(device):
    vec = _new_vec(device)
    for mode in ("r", "w", "rw"):
        with pt.as_tensor(vec, mode) as values:
            assert (values.device, values.data_ptr()) == (device, _address(vec))
    tensor = torch.ones((10, 3), dtype=SCALAR, device=device)
    vec, address = pt.as_vec(tensor, comm=PETSc.COMM_SELF), tensor.data_ptr()
    del tensor
    torch.zeros((10, 3), dtype=SCALAR, device=device)  # Would take the memory if it were free.
    assert (_address(vec), vec.sum()) == (address, 30)
    with pt.as_tensor(_new_vec(device, 0)) as nothing:
        assert (nothing.device, nothing.shape) == (device, (0,))


def petsc_knows_which_copy_is_valid(device):
    vec = _new_vec(device)
    vec.array = 2.0
    with pt.as_tensor(vec, "rw") as values:
        assert (values == 2).all()
        assert vec.getArray(readonly=True)[0] == 2
        values += 1
    assert vec.getArray(readonly=True)[0] == 3
    assert vec.norm(PETSc.NormType.INFINITY) == 3


@contextlib.contextmanager
def _petsc_on_its_own_stream():
    before, context = PETSc.DeviceContext.getCurrent(), PETSc.DeviceContext().create()
    context.setStreamType("nonblocking")
    context.setUp()
    torch.cuda.synchronize()
    PETSc.DeviceContext.setCurrent(context)
    try:
        yield
    finally:
        torch.cuda.synchronize()
        PETSc.DeviceContext.setCurrent(before)


def other_streams_are_ordered(device):
    pc = preconditioner(stencil_system(device, _side(device)), "BlockJacobi")
    expected = _applied(pc)
    x, b = _vectors(pc.getOperators()[0])
    for stream in (torch.cuda.stream(torch.cuda.Stream(device)), _petsc_on_its_own_stream()):
        with stream:
            with pt.as_tensor(b) as values:
                values *= 1  # CUDA loads a kernel at its first use, and may wait for the GPU then.
                torch.cuda._sleep(_DELAY_CYCLES)
                values *= 4
            assert not torch.cuda.current_stream(device).query(), "the host waited for the GPU"
            b.scale(0.25)
            pc.apply(b, x)
            x.scale(2.0)
            with pt.as_tensor(x, "r") as values:
                _assert_close(values.cpu().numpy(), 2 * expected)


def _bytes_moved():
    """Return the total of both columns of transfers in -log_view."""
    names = ("petsc_ctog_sz", "petsc_gtoc_sz")
    return sum(libpetsc.variable(name, ctypes.c_double).value for name in names)


def _solve_stays_on_the_device(device, name, assembled):
    stencil, on_host = (stencil_system(where, _side(device)) for where in (device, "cpu"))
    mat = stencil.to_aij() if assembled else stencil
    ksp = PETSc.KSP().create()
    ksp.setPC(preconditioner(mat, name))
    x, b = _vectors(mat)
    ksp.solve(b, x)
    before = _bytes_moved()
    stencil.scale(2.0)  # Asks for another set-up.
    if assembled:
        stencil.to_aij(out=mat)
    ksp.solve(b, x)
    moved = _bytes_moved() - before
    assert ksp.is_converged
    if mat.comm.size == 1:  # Others may send their surfaces through the host.
        # Dot products do travel, but all together they are far less than one vector.
        assert moved < 0.1 * b.getSize() * SCALAR.itemsize, f"PETSc moved {moved:.0f} bytes"
    on_host.scale(2.0)
    _assert_close(_applied(ksp.getPC()), _applied(preconditioner(on_host, name)), 1e5)


def block_jacobi_matches_pbjacobi(device):
    mat = stencil_system(device, _side(device)).to_aij()
    _assert_close(*(_applied(preconditioner(mat, name)) for name in ("BlockJacobi", "pbjacobi")))


def host_vecs_are_staged(device):
    mat = stencil_system("cpu", _side(device))
    for name in PRECONDITIONERS:
        staged = preconditioner(mat, name, device=device)
        _assert_close(_applied(staged), _applied(preconditioner(mat, name)), 1e5)


def fields_exchange_ghosts(device):
    grid = pt.Grid((9, 8, 7), periodic=True)
    plain, field = grid.field(2, 2), pt.TensorField(grid, 2, 2, device=device)
    plain.array = field.array = np.random.default_rng(grid.comm.rank).random(plain.array.shape)
    field.from_vec(field.to_vec())
    for one in (plain, field):
        one.exchange()
    np.testing.assert_array_equal(field.ghosted.cpu(), plain.ghosted)


_FUNCTIONS = (
    views_have_the_same_address,
    petsc_knows_which_copy_is_valid,
    other_streams_are_ordered,
    block_jacobi_matches_pbjacobi,
    host_vecs_are_staged,
    fields_exchange_ghosts,
)
CHECKS = {check.__name__: check for check in _FUNCTIONS} | {
    f"{name}_on_{form}_stays_on_the_device": functools.partial(
        _solve_stays_on_the_device, name=name, assembled=form == "aij"
    )
    for name in PRECONDITIONERS
    for form in ("a_stencil", "aij")
}
ONLY_ON_A_GPU = {"other_streams_are_ordered"}
NEED_NO_CUDA_IN_PETSC = {"host_vecs_are_staged", "fields_exchange_ghosts"}
