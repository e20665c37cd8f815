"""Ranks that pass different arguments to a collective call all get an error that names one."""

import numpy as np
import pytest
import torch
from mpi4py import MPI
from petsc4py import PETSc
from support.build import needs_real_petsc

import petsctorch as pt
from petsctorch.bridge.scalars import SCALAR

WORLD = MPI.COMM_WORLD
pytestmark = pytest.mark.skipif(WORLD.size == 1, reason="one rank cannot disagree")


def either(usual, on_last_rank):
    return on_last_rank if WORLD.rank == WORLD.size - 1 else usual


def grid():
    return pt.Grid((12, 6))


def either_grid():
    return either(grid(), pt.Grid((12, 6), periodic=True))


def matrix():
    return pt.StencilMatrix(grid(), {(0, 0): 4.0, (1, 0): -1.0})


def lease(**arguments):
    with pt.lease_dmda(**arguments):
        pass


def with_ghosts(own=None, requires_grad=True):
    own = own or grid()
    return pt.with_ghosts(own, torch.ones(own.shape, requires_grad=requires_grad))


def leave_one_exchange_out():
    own = grid()
    either(with_ghosts(own), with_ghosts(own)).sum().backward()


def refresh():
    stencil = matrix()
    stencil.to_aij(out=either(None, stencil.to_aij()))


def solve_stencil(**arguments):
    pt.solve_stencil(grid(), {(0, 0): 2.0}, torch.ones(grid().shape, dtype=SCALAR), **arguments)


def model(**arguments):
    usual = {"grid": grid(), "reaction": None, "species": 1, "diffusion": 1, "initial": 1}
    return pt.ReactionDiffusion(**usual | arguments)


def solve_from(time):
    moved = model()
    moved.time = time
    moved.solve(1, dt=1)


def assert_refused(call, name):
    with pytest.raises(ValueError, match=rf"is collective, but .*{name}.* rank {WORLD.size - 1}"):
        call()


CALLS = [
    ("sizes", lambda: pt.Grid(either(9, 10))),
    ("periodic", lambda: pt.Grid(9, periodic=either(False, True))),
    ("ownership_ranges", lambda: pt.Grid((9, 9), proc_sizes=either((1, None), (None, 1)))),
    ("dof", lambda: grid().field(either(1, 2))),
    ("ghost", lambda: grid().field(ghost=either(1, 2))),
    ("dtype", lambda: grid().field(dtype=either("f4", "f8"))),
    ("grid", lambda: either_grid().field()),
    ("grid", lambda: pt.TensorField(either_grid(), device="cpu")),
    ("stencil", lambda: pt.TensorField(grid(), device="cpu", stencil=either("box", "star"))),
    ("ghost", lambda: pt.with_ghosts((own := grid()), torch.ones(own.shape), either(1, 2))),
    ("requires_grad", lambda: with_ghosts(requires_grad=either(True, False))),
    ("the number of the call", leave_one_exchange_out),
    ("stencil_width", lambda: pt.dmda(sizes=(9,), stencil_width=either(0, 1))),
    ("dof", lambda: lease(sizes=(9,), dof=either(1, 2))),
    ("nbytes", lambda: pt.dmda_pool().set_budget(either(1, 2))),
    ("block_size", lambda: pt.as_vec(torch.ones(4, dtype=SCALAR), block_size=either(1, 2))),
    ("grid", lambda: pt.StencilMatrix(either_grid(), {})),
    ("dof", lambda: pt.StencilMatrix(grid(), {}, dof=either(1, 2))),
    ("has_out", refresh),
    ("mat_type", lambda: matrix().convert(either("aij", "dense"))),
    ("options", lambda: solve_stencil(rtol=either(1e-3, 1e-9))),
    ("prefix", lambda: solve_stencil(prefix=either("a_", "b_"))),
    ("path", lambda: pt.save_checkpoint(either("a.h5", "b.h5"), {"q": grid().field()})),
    ("fields", lambda: pt.save_checkpoint("a.h5", {either("p", "q"): grid().field()})),
    ("time", lambda: pt.save_checkpoint("a.h5", {"q": grid().field()}, time=either(1, 2))),
    ("path", lambda: pt.load_checkpoint(either("a.h5", "b.h5"))),
]
MODEL_CALLS = [
    ("grid", lambda: model(grid=either_grid())),
    ("species", lambda: model(species=either(1, 2))),
    ("has_reaction", lambda: model(reaction=either(None, torch.neg))),
    ("diffusion", lambda: model(diffusion=either(1, lambda x: x[..., 0]))),
    ("lengths", lambda: model(lengths=either(1, 2))),
    ("origin", lambda: model(origin=either(1, 2))),
    ("scheme", lambda: model(scheme=either("imex", "implicit"))),
    ("options", lambda: model(options=either(None, "-ts_type rk"))),
    ("prefix", lambda: model(prefix=either("a_", "b_"))),
    ("end_time", lambda: model().solve(either(1, 2))),
    ("rtol", lambda: model().solve(1, rtol=either(1e-3, 1e-4))),
    ("time", lambda: solve_from(either(0, 0.5))),
    ("path", lambda: model().save(either("a.h5", "b.h5"))),
    ("path", lambda: model().restore(either("a.h5", "b.h5"))),
    ("path", lambda: model().plot(either("a.png", "b.png"))),
]


@pytest.mark.parametrize(
    ("name", "call"), CALLS + [pytest.param(*case, marks=needs_real_petsc) for case in MODEL_CALLS]
)
def test_the_argument_is_named(name, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(call, name)
    assert not list(tmp_path.iterdir())


def test_lines_of_ranks_along_different_axes():
    own = WORLD.Dup()
    lined = pt.Grid((12, 6), proc_sizes=(None, 1), comm=own)
    assert_refused(lambda: lined.axis_comm(either(0, 1)), "stride")
    own.Free()


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("precision", lambda: pt.BlockJacobi(precision="single"), pt.BlockJacobi),
        ("rank", lambda: pt.LowRank(rank=1), pt.LowRank),
        ("axis", lambda: pt.Line(axis="x"), lambda: pt.Line(axis="y")),
        ("overlap", lambda: pt.BlockILU(overlap=1), pt.BlockILU),
        ("called Line", pt.Line, pt.BlockJacobi),
    ],
)
def test_preconditioners_with_different_settings(name, usual, other):
    pc = PETSc.PC().createPython(either(usual(), other()))
    pc.setOperators(matrix())

    def set_up():
        with pytest.raises(PETSc.Error) as caught:
            pc.setUp()
        raise caught.value.__cause__

    assert_refused(set_up, name)


@needs_real_petsc
def test_a_monitor_may_be_given_on_one_rank_alone():
    watched = model(options="-ts_type beuler")
    watched.solve(1, dt=0.25, on_step=either(None, lambda model: model.time > 0.3))
    assert watched.time == 0.5


@needs_real_petsc
def test_each_rank_may_give_the_diffusion_of_its_own_material():
    states = []
    for diffusion in (either(0.1, 0.5), np.full(grid().shape, either(0.1, 0.5))):
        layered = model(diffusion=diffusion, initial=lambda x: x[..., 0])
        layered.solve(0.01, dt=0.01)
        states.append(layered.state.array)
    np.testing.assert_array_equal(*states)
