"""The differentiable ghost exchange, against the same on a global tensor."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from support.grids import grid_arguments

import petsctorch as pt

WORLD = MPI.COMM_WORLD


def window(grid, whole, ghost, stencil, rank):
    """Cut a rank's ghosted values out of the whole grid's, in plain torch."""
    outside = 0
    for axis, ((start, stop), size, wraps) in enumerate(
        zip(grid.ranges_of(rank)[::-1], grid.sizes[::-1], grid.periodic[::-1], strict=True)
    ):
        places, shape = torch.arange(start - ghost, stop + ghost), [1] * (whole.ndim - axis - 1)
        exists = (places >= 0) & (places < size) | wraps
        whole = whole.index_select(axis, places % size) * exists.view(-1, *shape)
        outside = outside + ((places < start) | (places >= stop)).view(-1, *shape)
    return whole * (outside <= 1) if stencil == "star" else whole


@settings(max_examples=30)
@given(
    st.data(),
    st.integers(0, 2),
    st.sampled_from([(), (2,), (2, 3)]),
    st.sampled_from(["box", "star"]),
)
def test_values_and_two_derivatives_equal_those_on_the_whole_grid(data, ghost, point, stencil):
    grid = pt.Grid(**data.draw(grid_arguments(WORLD.size, ghost)))
    torch.manual_seed(0)
    whole = torch.rand(*grid.sizes[::-1], *point, dtype=torch.float64, requires_grad=True)
    windows = [window(grid, whole, ghost, stencil, rank) for rank in range(WORLD.size)]
    weights = list(map(torch.rand_like, windows))

    def derivatives(loss, values):
        (first,) = torch.autograd.grad(loss, values, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), values)[0]

    own = whole.detach()[grid.slices].requires_grad_()
    ghosted = pt.with_ghosts(grid, own, ghost, stencil=stencil)
    assert ghosted.equal(windows[WORLD.rank])
    found = derivatives((weights[WORLD.rank] * ghosted**3).sum(), own)
    total = sum((w * each**3).sum() for w, each in zip(weights, windows, strict=True))
    for ours, theirs in zip(found, derivatives(total, whole), strict=True):
        torch.testing.assert_close(ours, theirs[grid.slices], rtol=1e-13, atol=0)


def test_a_loop_may_fill_the_ghosts_of_walls_in_place():
    grid = pt.Grid(7)
    start = torch.rand(grid.shape, dtype=torch.float64, requires_grad=True)
    u = start
    for _ in range(5):
        g = pt.with_ghosts(grid, u)
        for ghost, inner, step in ((0, 1, -1), (-1, -2, 1)):
            if grid.neighbour(0, step) is None:
                g[ghost] = g[inner]
        u = u + 0.3 * (g[2:] - 2 * u + g[:-2])
    u.sum().backward()  # No heat passes the walls.
    torch.testing.assert_close(start.grad, torch.ones_like(u))


def test_a_wrong_shape_on_one_rank_raises_on_all():
    grid = pt.Grid(7)
    with pytest.raises(ValueError, match="must be this rank's points"):
        pt.with_ghosts(grid, torch.ones(grid.shape[0] + (WORLD.rank == WORLD.size - 1)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("how", ["leaf", "written", "of a slice", "TensorField"])
def test_an_exchange_under_a_tensor_that_requires_a_gradient_warns(how):
    grid = pt.Grid(7, periodic=True)
    field = pt.TensorField(grid, 1, 1, device="cpu") if how == "TensorField" else grid.field(1, 1)
    field.exchange()
    tensor = torch.as_tensor(field.ghosted[:, 0] if how == "of a slice" else field.ghosted)
    for _ in range(4):
        field.exchange()
    if how == "leaf":
        tensor.requires_grad_()
    else:
        tensor[1:-1] = torch.ones((), requires_grad=True)
    with torch.no_grad():
        field.exchange()
    with pytest.warns(UserWarning, match="with_ghosts"):
        field.exchange()
