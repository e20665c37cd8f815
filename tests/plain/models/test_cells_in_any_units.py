"""Cells with known answers, at default settings. Few functions, since each compiles."""

import math

import numpy as np
import pytest
import torch
from support.reactions import during, robertson

import petsctorch as pt

both_paths = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])


def solved(rhs, start, duration, **arguments):
    return pt.integrate_cells(rhs, [start], duration, **arguments)[0].numpy()


def fed(window, decay=0.0, pairing=0.0):
    """Return y' = [window] - decay y - pairing y². The numbers are no part of the kernel."""
    # Zeros and ones would be folded into the code.
    return lambda y, t: during(t, *window) - (decay + 1e-99) * y - (pairing + 1e-99) * y * y


@both_paths
@pytest.mark.parametrize(("seed", "start"), [(0, 0), (1e-30, 0), (0, 1e6)])
def test_forcing_is_not_jumped_over(compile, seed, start):
    rhs = fed((start + 16, start + 23), decay=0.1)
    found = solved(rhs, [seed], 24.0, start_time=start, compile=compile)
    assert found == pytest.approx(10 * -math.expm1(-0.7) * math.exp(-0.1), rel=1e-5)


@both_paths
def test_an_event_of_two_per_cent_is_seen_in_every_cell(compile):
    def rhs(y, t, first):
        # The second species is still zero when the first step begins.
        return y.new_tensor([1, 1e-3]) * torch.cat(
            [during(t, first, first + 0.2), 1 - 5e3 * during(t, first, first + 0.2) * y[..., 1:]],
            -1,
        )

    first = torch.linspace(0.5, 9.7, 23, dtype=torch.float64)
    y = pt.integrate_cells(
        rhs, np.zeros((23, 2)), 10.0, parameters={"first": first}, compile=compile
    )
    after = 0.2 + (first - 0.2) / math.e
    expected = torch.stack([0.2 + 0 * first, 1e-3 * (after + 9.8 - first)], dim=-1)
    torch.testing.assert_close(y, expected, rtol=1e-4, atol=0)


@both_paths
def test_a_short_event_is_seen_on_request(compile):
    rhs = fed((6.1, 6.1 + 1e-6))
    named = solved(rhs, [0.0], 10.0, switch_times=[6.1 + 1e-6, 6.1, -3], compile=compile)
    assert named == pytest.approx(1e-6, rel=1e-8)
    bounded = solved(fed((6.1, 6.13)), [0.0], 10.0, max_step=0.029, compile=compile)
    assert bounded == pytest.approx(0.03, rel=1e-4)


@both_paths
def test_a_cell_that_fails_before_a_switch_stays_as_it_was(compile):
    with pytest.raises(pt.CellsFailedError, match="1 of 2") as caught:
        rhs = fed((2.0, 3.0))
        pt.integrate_cells(rhs, [[math.inf], [2.0]], 4.0, switch_times=[2, 3], compile=compile)
    assert caught.value.times.tolist() == [0]
    assert caught.value.y[:, 0].tolist() == pytest.approx([math.inf, 3])


@both_paths
def test_a_short_call_with_no_event_takes_one_step(compile):
    rhs = fed((0.5, 9.0), decay=0.1)
    found = solved(rhs, [2.0], 1e-3, start_time=1.0, max_steps=1, compile=compile)
    assert found == pytest.approx(10 - 8 * math.exp(-1e-4))


@both_paths
def test_a_stiff_balance_and_a_fast_transient_begin_late(compile):
    found = solved(fed((1.5, 9.0), pairing=1e12), [0.0], 2.0, compile=compile)
    assert found == pytest.approx(1e-6, rel=1e-6)
    found = solved(fed((3600.5, 4e3), decay=1e15), [0.0], 3601.0, compile=compile)
    assert found == pytest.approx(1e-15, rel=1e-6, abs=0)


@both_paths
def test_robertson_needs_no_atol(compile):
    published = [2.083340149701255e-8, 8.333360770334713e-14, 0.9999999791665050]
    np.testing.assert_allclose(solved(robertson, [1, 0, 0], 1e11, compile=compile), published, 1e-5)


@pytest.mark.parametrize(("seed", "compile"), [(0, False), *((seed, True) for seed in range(20))])
def test_units_and_the_clock_change_no_result(seed, compile):
    def run(second, amounts, start):
        def rhs(y, t):
            y = y / y.new_tensor(amounts)
            sun = 1.5 + torch.sin((t[..., None] - start) / (7 * second))
            return sun * robertson(y) * y.new_tensor(amounts) / second

        y0 = [amounts[0], 0, 0]
        return solved(rhs, y0, 40 * second, start_time=start, compile=compile) / amounts

    random = np.random.default_rng(seed)
    second, *amounts = (10 ** random.uniform(-25, 25, 4)).tolist()
    found = run(second, amounts, second * random.uniform(-1e4, 1e4))
    np.testing.assert_allclose(found, run(2.0, [2.0, 3.0, 4.0], 0.5), rtol=1e-6)


@both_paths
def test_reactants_run_out(compile):
    def rhs(y, k):
        a, b, c, d = y.unbind(-1)
        return -torch.stack([a.clamp(min=0) ** 0.25, (b > 0).double(), c.sqrt(), d / (d + k)], -1)

    y0, k = torch.eye(4, dtype=torch.float64)[[0, 1, 2, 3, 3]] * 0.7, [1, 1, 1, 1e-6, 1e-15]
    y = pt.integrate_cells(rhs, y0, 5.0, parameters={"k": k}, compile=compile)
    assert y.min() >= 0 and y.max() < 1e-12


EAGER = {
    "a long chain": (
        lambda y: torch.cat([-y[..., :1], y[..., :-1] - y[..., 1:]], dim=-1),
        [1] + [0] * 8,
        2**8 * math.exp(-2) / math.factorial(8),
    ),
    "a flash": (lambda y, t: 1e9 * torch.exp(-t / 1e-9)[..., None], [0], 1),
    "ignition": (lambda y: torch.cat([y[..., :1] ** 0, y[..., :1] > 2], -1), [1, 1e-30], 1),
    "a seed": (lambda y: 1e-20 + 10 * y, [0], 1e-21 * math.expm1(20)),
    "a swing": (lambda y: y.flip(-1) * y.new_tensor([3, -3]), [1, 0], -math.sin(6)),
}


@pytest.mark.parametrize("name", EAGER)
def test_a_species_may_appear_from_nothing(name):
    rhs, start, last = EAGER[name]
    assert solved(rhs, start, 2.0, compile=False)[-1] == pytest.approx(last, rel=2e-5, abs=0)


def test_a_species_of_rounding_errors_does_not_hold_up_the_rest():
    def rhs(y):
        return torch.cat([-y[..., :2], 3 * y[..., :1] - y[..., 1:2]], dim=-1)

    found = solved(rhs, [0.1, 0.1 * 3, 0], 3.0, max_steps=100, compile=False)
    np.testing.assert_allclose(found, np.array([0.1, 0.3, 0]) * math.exp(-3), 1e-5, 1e-14)


@both_paths
def test_a_gradual_switch_from_nothing_is_quick(compile):
    def rhs(y, t):
        return 1e3 * ((1 + torch.tanh((t[..., None] - 5) / 0.2)) / 2 - y)

    assert solved(rhs, [0.0], 10.0, max_steps=1500, compile=compile) == pytest.approx(1)


def test_an_event_that_the_state_masks_at_last_is_seen():
    def rhs(y, t):
        return torch.cat([y[..., :1] ** 0, (8 - y[..., :1]).clamp(min=0) * during(t, 5, 5.5)], -1)

    assert solved(rhs, [0.0, 1.0], 10.0, compile=False)[1] == pytest.approx(2.375, rel=1e-4)
