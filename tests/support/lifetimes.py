"""Uses of memory after its owner has gone. A fault is a crash, so this runs as a program."""

import gc
import weakref
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.multiprocessing
from petsc4py import PETSc

import petsctorch as pt
from petsctorch.bridge.scalars import SCALAR

SIZE = 1 << 15


def collect():
    gc.collect()
    PETSc.garbage_cleanup()


def values():
    return np.full(SIZE, 4, PETSc.ScalarType)


@contextmanager
def local_form(owners, on_numpy=False):
    vec = PETSc.Vec()
    owners.append(vec)
    if on_numpy:
        vec.createGhostWithArray([0], values())
    else:
        vec.createGhost([0], (SIZE - 1, None))
    with vec.localForm() as local:
        yield local


@contextmanager
def subvector(owners, restored=True, on_tensor=False):
    if on_tensor:
        vec = pt.as_vec(torch.zeros(SIZE + 2, dtype=SCALAR))
    else:
        vec = PETSc.Vec().createMPI((SIZE + 2, None))
    owners.append(vec)
    places = PETSc.IS().createStride(SIZE, vec.owner_range[0] + 2, 1)
    part = vec.getSubVector(places)
    yield part
    if restored:
        vec.restoreSubVector(places, part)


@contextmanager
def column(owners):
    mat = PETSc.Mat().createDense(((SIZE, None), (None, 3)))
    owners.append(mat)
    mat.assemble()
    yield mat.getDenseColumnVec(2)
    mat.restoreDenseColumnVec(2)


BORROWERS = [
    local_form,
    lambda owners: local_form(owners, on_numpy=True),
    subvector,
    lambda owners: subvector(owners, restored=False),
    lambda owners: subvector(owners, on_tensor=True),
    column,
]


def kept_tensors(vec, collections=()):
    with pt.as_tensor(vec, "w") as tensor:
        assert type(tensor) is torch.Tensor and tensor.data_ptr() == vec.array_r.ctypes.data
        views = [tensor, tensor[1:], tensor.detach().view(2, -1).T, torch.nn.Parameter(tensor)]
        for generation in collections:
            gc.collect(generation)
        tensor.fill_(4)
    return views


def check_borrowed_memory_raises_once_its_owner_has_gone():
    uses = [torch.sum, repr, np.asarray, lambda t: torch.cat([t, t]), lambda t: t.data.fill_(0)]
    for borrower, collections in zip(BORROWERS, [(), [0], [1], [2], [0, 0], ()], strict=True):
        owners = []
        with borrower(owners) as vec:
            kept = kept_tensors(vec, collections)
        owners.pop().destroy()
        successor = PETSc.Vec().createMPI((SIZE + 2, None))  # Perhaps at the same address.
        for tensor, use in [*zip(kept, uses, strict=False), (kept[0], uses[-1])]:
            with pytest.raises(RuntimeError, match=r"only borrowed.*clone\(\)"):
                use(tensor)
        successor.destroy()


def check_borrowed_memory_is_held_from_its_first_later_use():
    for borrower in BORROWERS:
        owners = []
        with borrower(owners) as vec:
            first, *others = kept_tensors(vec)
        assert torch.as_tensor(first, dtype=torch.complex64).sum() == 4 * SIZE
        first += 1
        owners.pop().destroy()
        collect()
        assert all((tensor == 5).all() for tensor in [first, *others])
        assert first.shape == (SIZE,) and type(others[-1]) is torch.nn.Parameter


def check_a_solvers_work_vectors():
    kept = []

    class Diagonal:
        def mult(self, mat, x, y):
            with pt.as_tensor(x, "r") as source, pt.as_tensor(y, "w") as target:
                torch.mul(source, torch.arange(SIZE) % 5 + 1, out=target)
                kept.append(source)
            # The callback is still running, so its input is there, and shapes need no memory.
            assert torch.equal(source.view(target.shape), torch.from_numpy(x.array_r.copy()))

    b = pt.as_vec(torch.ones(SIZE, dtype=SCALAR))
    ksp, x = PETSc.KSP().create(), b.duplicate()
    ksp.setOperators(PETSc.Mat().createPython((b.sizes, b.sizes), Diagonal()))
    with torch.inference_mode():
        ksp.solve(b, x)
    np.testing.assert_allclose(x.array, 1 / (np.arange(SIZE) % 5 + 1))
    ksp.destroy()
    with pytest.raises(RuntimeError, match="only borrowed"):
        [tensor.sum() for tensor in kept]


def check_memory_with_a_known_owner_stays_alive():
    def placed():
        vec = PETSc.Vec().createMPI((SIZE, None))
        vec.placeArray(values())
        return vec, vec.resetArray

    def nested():
        nest = PETSc.Vec().createNest([PETSc.Vec().createMPI((SIZE, None))])
        return nest.getNestSubVecs()[0], nest.destroy

    def lent_by_a_dmda(kind):
        dmda = PETSc.DMDA().create([SIZE * PETSc.COMM_WORLD.size], stencil_width=0)
        vec = getattr(dmda, f"get{kind}Vec")()
        return vec, lambda: (getattr(dmda, f"restore{kind}Vec")(vec), dmda.destroy())

    def on_array():
        return PETSc.Vec().createWithArray(values()), collect

    def on_tensor():
        return pt.as_vec(torch.zeros(SIZE, dtype=SCALAR)), collect

    for vec, release in (
        *(make() for make in (placed, nested, on_array, on_tensor)),
        *map(lent_by_a_dmda, ("Global", "Local")),
    ):
        tensor = kept_tensors(vec)[1]
        release()
        vec.destroy()
        collect()
        assert (tensor == 4).all()

    grid = pt.Grid(SIZE)
    for field in (grid.field(), pt.TensorField(grid, device="cpu")):
        with pt.as_tensor(field) as tensor:
            tensor.fill_(4)
        field.free()
        assert (tensor == 4).all()


def check_a_vecs_tensor_does_not_move():
    whole = torch.ones(SIZE + 1, dtype=SCALAR)
    tensor = whole[1:]
    first, second = pt.as_vec(tensor), pt.as_vec(whole)
    second.destroy()
    for strategy in ("file_system", "file_descriptor"):
        torch.multiprocessing.set_sharing_strategy(strategy)
        for move in (
            tensor.share_memory_,
            whole.share_memory_,
            lambda: ForkingPickler.dumps(whole),
        ):
            with pytest.raises(RuntimeError, match=r"share_memory_\(\) before as_vec"):
                move()
    for grow in (lambda: whole.resize_(4 * SIZE), lambda: tensor.untyped_storage().resize_(0)):
        with pytest.raises(RuntimeError, match="not resizable"):
            grow()
    first.scale(2)
    assert (tensor == 2).all()
    first.destroy()
    shared = pt.as_vec(tensor.share_memory_())
    tensor.share_memory_().fill_(3)
    assert shared.sum() == 3 * shared.size


def check_a_stencils_coefficients_do_not_move():
    grid = pt.Grid(SIZE)
    matrix = pt.StencilMatrix(grid, {0: torch.ones(grid.shape)})
    with pytest.raises(RuntimeError, match="cannot move to shared memory"):
        matrix.coefficients[(0,)].share_memory_()


def check_a_vec_outlives_what_its_tensor_becomes():
    for replace in (torch.Tensor.set_, lambda t: setattr(t, "data", torch.zeros(1))):
        tensor = torch.ones(SIZE, dtype=SCALAR)
        vec = pt.as_vec(tensor)
        replace(tensor)
        assert vec.sum() == vec.size
    nest, memory = PETSc.Vec().createNest([vec]), weakref.ref(vec.getAttr("__array__"))
    vec.setAttr("cycle", [])
    cycle = [vec]
    cycle.append(cycle)
    del vec, cycle
    collect()
    assert memory() is not None and nest.max()[1] == 1
    nest.destroy()
    assert memory() is None


def check_writes_to_a_tensor_that_has_moved_are_not_lost_in_silence():
    for source in (PETSc.Vec().createMPI((SIZE, None)), pt.Grid(SIZE).field()):
        for move in (torch.Tensor.share_memory_, lambda t: setattr(t, "data", t + 1)):
            with pytest.raises(ValueError, match="other memory"), pt.as_tensor(source) as tensor:
                move(tensor)


if __name__ == "__main__":
    gc.freeze()  # Collections then pass over what was imported.
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    print("survived")
