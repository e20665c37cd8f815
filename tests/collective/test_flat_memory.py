"""Memory stays flat over time steps, and over making and dropping things with no `destroy()`."""

import gc
import itertools

import numpy as np
import pytest
import torch
from petsc4py import PETSc
from support.build import PRECONDITIONERS, needs_real_petsc

import petsctorch as pt
from petsctorch.bridge.scalars import SCALAR
from petsctorch.memory.probes import live_heap

pytestmark = pytest.mark.skipif(live_heap() is None, reason="needs glibc's mallinfo2")

STENCIL = {(0, 0): 5.0, (1, 0): -1.0, (-1, 0): -1.0, (0, 1): -1.0, (0, -1): -1.0}
WINDOWS = 4
# Less than three of the smallest PETSc objects.
MOST_BYTES, MOST_OBJECTS = 4000, 4


def usage():
    gc.collect()
    return np.array([live_heap(), len(gc.get_objects())])


def assert_flat(readings):
    """A leak grows in every window; a cache that fills, or one of MPI's pools, in only some."""
    heap, objects = np.diff(readings, axis=0).min(axis=0)
    assert len(readings) == WINDOWS + 1
    assert heap < MOST_BYTES and objects < MOST_OBJECTS, readings


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def new_grid(comm):
    return pt.Grid((8, 6), periodic=True, comm=comm)


def new_model(comm, options, reaction=torch.neg, **more):
    return pt.ReactionDiffusion(
        new_grid(comm), reaction, species=2, diffusion=0.1, initial=1, options=options, **more
    )


def grids(comm):
    field = new_grid(comm).field(2, 1)
    field.exchange()
    field.grid.axis_comm(0)
    field.from_vec(field.to_vec())
    field.dmda().createGlobalVec()
    with field.lease_dmda() as leased:
        PETSc.KSP().create(comm).setDM(leased)
    pt.as_vec(torch.ones(4, dtype=SCALAR), comm=comm)


def solvers(comm):
    stencil = pt.StencilMatrix(new_grid(comm), STENCIL, dof=2)
    x, b = stencil.createVecs()
    b.set(1)
    pairs = [(stencil, getattr(pt, name)()) for name in PRECONDITIONERS]
    pairs.append((stencil, pt.Line(axis="alternate")))
    # The ranks' rows are not whole planes of this grid.
    pairs.append((stencil.to_aij(), pt.Line(grid=(96, 1), block_size=1)))
    for matrix, context in pairs:
        ksp = PETSc.KSP().create(comm)
        ksp.setPC(PETSc.PC().createPython(context, comm))
        ksp.setOperators(matrix)
        ksp.solve(b, x)
        assert ksp.is_converged


def models(comm):
    def failing(y, t):
        if comm.rank == 0 and t.max() > 0:
            raise KeyError("table")
        return -y

    with pytest.raises(ZeroDivisionError):
        new_model(comm, "-ts_type beuler").solve(1, on_step=lambda model: 1 / comm.rank)
    with pytest.raises(KeyError):
        new_model(comm, "-ts_type euler", failing, compile=False).solve(1)
    new_model(comm, "-ts_type beuler -pc_type mg -pc_mg_levels 1").solve(0.1, dt=0.1)


def cycle(make, comm):
    make(comm)
    part = comm.Split(comm.rank // 2)
    make(part)
    part.Free()


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("make", [grids, solvers, pytest.param(models, marks=needs_real_petsc)])
def test_making_and_dropping(make, comm):
    readings = []
    for _ in range(WINDOWS + 1):
        for _ in range(3):
            cycle(make, comm)
        readings.append(usage())
    assert_flat(readings)


@pytest.mark.on_ranks(2)
@needs_real_petsc
@pytest.mark.parametrize("name", PRECONDITIONERS)
def test_time_steps(name, comm):
    readings, steps = [], itertools.count(1)

    def on_step(model):
        if next(steps) % 20 == 0:
            readings.append(usage())
        return len(readings) > WINDOWS

    model = new_model(comm, f"-ts_type beuler -pc_python_type petsctorch.{name}")
    model.solve(1, dt=1e-3, on_step=on_step)
    assert_flat(readings)
