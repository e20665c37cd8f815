"""Plans of any widths, on thin and empty ranks, against indexing the whole array."""

import itertools

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from support.grids import grid_arguments

from petsctorch.bridge.halo import DetachedHalo
from petsctorch.grid.exchange_plan import ExchangePlan, faces
from petsctorch.grid.halo import Halo
from petsctorch.grid.layout import Layout, open_mesh

WORLD, DOF = MPI.COMM_WORLD, 2


@st.composite
def layouts(draw):
    arguments = draw(grid_arguments(WORLD.size))
    splits = arguments["ownership_ranges"]
    for split in splits:
        if len(split) > 1 and draw(st.booleans()):
            split[draw(st.integers(0, len(split) - 1))] = 0
    return Layout.of(splits, arguments["periodic"], WORLD.rank)


def widths_for(layout):
    return st.tuples(*[st.tuples(st.integers(0, 6), st.integers(0, 6))] * len(layout.sizes))


def window_points(layout, plan, star):
    """Return the natural number of each point of the window, or -1 where nothing is to come."""
    along = [
        range(start - own.start, start - own.start + extent)
        for (start, _), own, extent in zip(
            layout.ranges, plan.interior[::-1], plan.shape[::-1], strict=True
        )
    ]
    number, missing, outside = 0, not layout.points, 0
    for axis, at in reversed(list(enumerate(open_mesh(along)))):
        size, (start, stop) = layout.sizes[axis], layout.ranges[axis]
        number = number * size + at % size
        missing = missing | (((at < 0) | (at >= size)) & (not layout.periodic[axis]))
        outside = outside + ((at < start) | (at >= stop))
    return np.where(missing | (star & (outside > 1)), -1, number)


def whole_array(layout):
    """Return a row of values for each point, and a last row of -1."""
    return np.vstack([np.arange(np.prod(layout.sizes) * DOF).reshape(-1, DOF), [-1] * DOF])


def summed(layout, points, values):
    total = np.zeros_like(whole_array(layout))
    np.add.at(total, points, values)
    return WORLD.allreduce(total)


@settings(max_examples=150)
@given(st.data(), layouts(), st.booleans(), st.booleans())
def test_an_exchange_in_place_and_its_transpose(data, layout, star, trimmed):
    directions = faces(len(layout.sizes)) if star else None
    plan = ExchangePlan(layout, data.draw(widths_for(layout)), directions, trimmed=trimmed)
    halo, points = Halo(plan, lambda: WORLD), window_points(layout, plan, star)
    expected = whole_array(layout)[points]
    array = np.full_like(expected, -1)
    array[plan.interior] = expected[plan.interior]
    halo.exchange(array)
    np.testing.assert_array_equal(array, expected)
    if trimmed and not star:
        assert (points >= 0).all()

    array[...] = np.random.default_rng(WORLD.rank).integers(100, size=array.shape)
    total = summed(layout, points, array)
    halo.add_back(array)
    np.testing.assert_array_equal(array[plan.interior], total[points[plan.interior]])


@given(st.data(), layouts())
def test_detached_regions_of_chosen_directions_and_their_transpose(data, layout):
    dim = len(layout.sizes)
    widths = [
        (0, 0) if layout.wraps_onto_itself(axis) else width
        for axis, width in enumerate(data.draw(widths_for(layout)))
    ]
    directions = data.draw(st.sets(st.sampled_from([*itertools.product((-1, 0, 1), repeat=dim)])))
    plan = ExchangePlan(layout, widths, directions)
    halo = DetachedHalo(plan, WORLD, 0, DOF, torch.int64, torch.device("cpu"))
    points, whole = window_points(layout, plan, False), whole_array(layout)
    owned = torch.from_numpy(whole[points[plan.interior]])
    halo.fetch(owned)
    fetched = np.full(plan.shape, -1)
    for message, region in zip(plan.receives, halo.regions, strict=True):
        fetched[message.box] = points[message.box]
        np.testing.assert_array_equal(region.ravel(), whole[points[message.box]].ravel())
    for at in np.ndindex(plan.shape):
        sides = [
            (i >= own.stop) - (i < own.start) for i, own in zip(at, plan.interior, strict=True)
        ]
        is_wanted = any(sides) and tuple(sides[::-1]) in directions
        assert fetched[at] == (points[at] if is_wanted else -1)

    halo.add_back(owned)
    total = whole + summed(layout, fetched, whole[fetched])
    np.testing.assert_array_equal(owned, total[points[plan.interior]])


def test_a_layout_finds_the_point_of_any_row():
    layout = Layout.of([(2, 0, 3), (1, 4), (3, 2)], (False,) * 3, 0)
    numbers = np.arange(125)
    np.testing.assert_array_equal(layout.numbers(layout.coordinates_of(numbers)), numbers)
