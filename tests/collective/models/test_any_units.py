"""Problems with known answers, at default settings, in the units that people use.

A slow one runs once: on one rank if its cells are all alike, unless all ranks must raise.
"""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.build import needs_real_petsc
from support.reactions import during, robertson
from support.turns import in_turns

import petsctorch as pt

pytestmark = needs_real_petsc
on_one_rank, on_two_ranks = (partial(pytest.param, marks=pytest.mark.on_ranks(n)) for n in (1, 2))


def model_of(reaction, cells=6, **arguments):
    arguments = {"species": 1, "diffusion": 0.0, "compile": False} | arguments
    return pt.ReactionDiffusion(pt.Grid(cells), reaction, **arguments)


def whole(model):
    return np.concatenate(model.grid.comm.allgather(model.state.array))


def along(x):
    return x[..., 0]


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize(("b0", "atol"), [(1e6, 1.0), (100.0, 1e-4), (1e-30, None)])
def test_a_large_species_does_not_hide_a_small_one(b0, atol):
    def reaction(y):
        return y.new_tensor([0, -2 / b0]) * y * y

    model = model_of(reaction, species=2, diffusion=0.1, initial=(2.5e19, b0), compile=True)
    model.solve(5.0, atol=atol)
    np.testing.assert_allclose(model.state.array / [2.5e19, b0 / 11], 1, rtol=1e-4)


@pytest.mark.two_or_three
def test_a_large_region_does_not_hide_a_small_one():
    def start(x):
        return torch.where(along(x) < 0.5, 2.5e19, 100.0)

    model = model_of(lambda y: torch.where(y < 1e3, -y * y / 50, 0), initial=start)
    model.solve(5.0, atol=1e-4)
    np.testing.assert_allclose(whole(model)[3:], 100 / 11, rtol=1e-4)


@pytest.mark.parametrize("arguments", [{"dt": 1e-6, "atol": 1e-12}, {}, {"rtol": 1e-5}])
@pytest.mark.on_ranks(1)
def test_robertson_reaches_the_published_values(arguments):
    model = model_of(robertson, 3, species=3, initial=(1, 0, 0), compile=True)
    assert model.solve(1e11, **arguments).rejected_steps < 30
    published = [2.083340149701255e-8, 8.333360770334713e-14, 0.9999999791665050]
    np.testing.assert_allclose(model.state.array / published, 1, rtol=1e-3)


@pytest.mark.on_ranks(2)
def test_a_front_in_tiny_units_is_scipys():
    def rates(t, u):
        return 2.5 * np.diff(np.pad(u, 1, "edge"), 2) + u * (1 - u)

    start = np.exp(-400 * ((np.arange(50) + 0.5) / 50) ** 2)
    expected = solve_ivp(rates, (0, 12), start, rtol=1e-10, atol=1e-30).y[:, -1]
    model = model_of(lambda y: y * (1 - y / 1e-12), 50, diffusion=1e-3)
    model.state.array = 1e-12 * start[model.grid.slices][:, None]
    model.solve(12.0)
    np.testing.assert_allclose(whole(model)[:, 0] / 1e-12, expected, atol=1e-3)


@pytest.mark.two_or_three
def test_a_thin_film_keeps_its_mass_for_hours():
    def step(x):
        return (along(x) < 5e-8).double()

    model = model_of(None, 20, diffusion=lambda x: 1e-9 + x / 100, lengths=1e-7, initial=step)
    model.solve(1e4)
    np.testing.assert_allclose(model.state.array, 0.5, rtol=1e-8)


@pytest.mark.on_ranks(3)
def test_very_long_steps_keep_the_boundaries():
    ends = {"y-": pt.Dirichlet(1.0), "y+": pt.Robin(1e-2, 3.0)}
    grid = pt.Grid((4, 7), periodic=(True, False))
    box = {"species": 2, "diffusion": 1e-9, "lengths": 1e-7, "boundaries": ends}
    model = pt.ReactionDiffusion(grid, None, **box)
    model.solve(1e4)
    line = 1 + model.coordinates()[..., 1:].expand(-1, -1, 2) / 1e-7
    np.testing.assert_allclose(model.state.array, line, rtol=1e-7)


@pytest.mark.parametrize("unit", in_turns([1e-25, 1e-15, 1e25]))
def test_many_short_solves_in_any_unit_of_time(unit):
    def heating(y, t):
        return (100 * torch.exp(-t[..., None] / (3 * unit)) - (y - 300) / 10) / unit

    model = model_of(heating, initial=300.0, diffusion=0.01 / unit, compile=True)
    for end in range(1, 21):
        model.solve(end * unit)
    rise = 100 * (math.exp(-2) - math.exp(-20 / 3)) / (1 / 3 - 1 / 10)
    np.testing.assert_allclose(model.state.array, 300 + rise, rtol=2e-6)


@pytest.mark.on_ranks(1)
def test_a_fast_decay_on_a_late_clock():
    early, late = (
        model_of(lambda y: -1e9 * y, initial=1.0, time=t, compile=True) for t in (0, 3600)
    )
    for model in (early, late):
        model.solve(model.time + 1)
    assert late.time == 3601 and abs(late.state.array).max() < 1e-12
    np.testing.assert_array_equal(late.state.array, early.state.array)


@pytest.mark.on_ranks(1)
def test_a_transient_below_the_clocks_last_digit():
    model = model_of(lambda y, t: 1e15 * (during(t, 3600.5, 4e3) - y), initial=1e-3)
    model.solve(3601.0, rtol=1e-4)
    np.testing.assert_allclose(model.state.array, 1, rtol=1e-6)


@pytest.mark.two_or_three
@pytest.mark.parametrize("end", [-1.0, -2.0, -3.0, 0.0])
def test_no_time_is_taken_for_a_sentinel(end):
    model = model_of(torch.ones_like, time=-5.0)
    model.solve(end)
    assert model.time == end
    np.testing.assert_allclose(model.state.array, end + 5)


@pytest.mark.parametrize("seed", [on_two_ranks(1), on_one_rank(4)])
def test_units_and_the_clock_change_no_result(seed):
    def solved(second, metre, amounts, start):
        def reaction(y, t):
            a, b, _ = (y / y.new_tensor(amounts)).unbind(-1)
            feed = during((t - start) / second, 0.9, 1.2)[..., 0]
            rates = torch.stack([feed - 3 * a * b, a * a - b, a * b], dim=-1)
            return rates * y.new_tensor(amounts) / second

        model = model_of(
            reaction,
            7,
            species=3,
            diffusion=(np.array([0.05, 0.01, 0]) * metre**2 / second).tolist(),
            lengths=metre,
            initial=lambda x: x / metre * x.new_tensor([amounts[0], 0, 0]),
            boundaries={"x+": pt.Robin(0.3 * metre / second, amounts)},
            time=start,
            compile=True,
        )
        model.solve(start + 2 * second)
        return model.state.array / amounts

    random = np.random.default_rng(seed)
    second, metre, *amounts = (10 ** random.uniform(-25, 25, 5)).tolist()
    found = solved(second, metre, amounts, second * random.uniform(-1e4, 1e4))
    np.testing.assert_allclose(found, solved(1.0, 1.0, [1.0] * 3, 0.0), rtol=1e-6)


@pytest.mark.two_or_three
@pytest.mark.parametrize("seed", [0.0, 1e-40])
@pytest.mark.parametrize("compile", [True, False])
def test_a_source_that_lasts_two_per_cent_is_seen(seed, compile):
    model = model_of(lambda y, t: during(t, 6.1, 6.3), initial=seed, compile=compile)
    model.solve(10.0)
    np.testing.assert_allclose(model.state.array, 0.2, rtol=1e-9)


@pytest.mark.on_ranks(3)
def test_a_smooth_pulse_and_a_travelling_one_are_seen():
    def pulses(y, t, x):
        smooth = torch.exp(-(((t - 7) / 0.05) ** 2))[..., None] / (0.05 * math.sqrt(math.pi))
        return torch.cat([smooth, during(t - 5 * along(x), 1, 1.2)], dim=-1)

    model = model_of(pulses, 3, species=2, initial=1.0)
    model.solve(10.0)
    np.testing.assert_allclose(model.state.array / [2, 1.2], 1, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [on_two_ranks(""), *(on_one_rank(f"-ts_type {kind}") for kind in ("bdf", "rosw", "rk"))],
)
def test_a_flux_for_a_while_is_seen(options):
    inflow = pt.Neumann(lambda x, t: during(t, 2, 4)[0])
    model = model_of(None, diffusion=0.1, boundaries={"x-": inflow}, options=options)
    model.solve(10.0)
    assert whole(model).mean() == pytest.approx(2, rel=1e-6)


@pytest.mark.two_or_three
@pytest.mark.parametrize("arguments", [{"switch_times": [6.1, 6.101, 99]}, {"max_step": 2.0**-8}])
def test_a_short_event_is_seen_on_request(arguments):
    length = 0.001 if "switch_times" in arguments else 0.004
    model, times = model_of(lambda y, t: during(t, 6.1, 6.1 + length), time=5.9, initial=1.0), []
    model.solve(6.5, on_step=lambda model: times.append(model.time), **arguments)
    np.testing.assert_allclose(
        model.state.array - 1, length, rtol=2e-2 if len(times) > 99 else 1e-9
    )
    assert {6.1, 6.101} <= set(times) or np.diff(times).max() <= 1.0001 * 2.0**-8


@pytest.mark.parametrize("compile", [True, False])
def test_smooth_forcing_leaves_a_short_solve_one_step(compile):
    wave = pt.Dirichlet(lambda x, t: torch.cos(t))
    model = model_of(lambda y, t: y.cos() * t.sin()[..., None], boundaries=wave, compile=compile)
    model.state.array = 1.0
    assert model.solve(1e-3, dt=1e-3).steps == 1


APPEARING = {
    "a long chain": (
        lambda y: torch.cat([-y[..., :1], y[..., :-1] - y[..., 1:]], dim=-1),
        [1] + [0] * 6,
        2**6 * math.exp(-2) / math.factorial(6),
    ),
    "a flash": (lambda y, t: 1e9 * torch.exp(-t / 1e-9)[..., None], [0], 1),
    "a stiff balance": (lambda y, t: during(t, 1, 9) - 1e12 * y * y, [0], 1e-6),
    "ignition": (lambda y: torch.cat([y[..., :1] ** 0, y[..., :1] > 2], -1), [1, 1e-30], 1),
    "a seed": (lambda y: 1e-20 + 10 * y, [0], 1e-21 * math.expm1(20)),
}


@pytest.mark.parametrize("name", APPEARING)
@pytest.mark.on_ranks(1)
def test_a_species_may_appear_from_nothing(name):
    reaction, start, last = APPEARING[name]
    model = model_of(reaction, 3, species=len(start), initial=start)
    model.solve(2.0)
    np.testing.assert_allclose(model.state.array[:, -1], last, rtol=2e-4)


@pytest.mark.on_ranks(1)
def test_a_species_of_rounding_errors_does_not_hold_up_the_rest():
    def reaction(y):
        return torch.cat([-y[..., :2], 3 * y[..., :1] - y[..., 1:2]], dim=-1)

    model = model_of(reaction, 3, species=3, initial=(0.1, 0.1 * 3, 0))
    assert model.solve(3.0).steps < 100
    expected = np.array([[0.1, 0.3, 0]] * len(model.state.array)) * math.exp(-3)
    np.testing.assert_allclose(model.state.array, expected, rtol=1e-4, atol=1e-14)


SINKS = {
    "a quarter power": lambda a: a.clamp(min=0) ** 0.25,
    "a step": lambda a: (a > 0).double(),
    "a root": torch.sqrt,
    "saturation": lambda a: a / (a + 1e-15),
}


@pytest.mark.on_ranks(1)  # test_pde.py has one run out on two ranks.
@pytest.mark.parametrize("name", SINKS)
def test_a_reactant_runs_out_and_its_product_gets_all_of_it(name):
    def reaction(y):
        return SINKS[name](y[..., :1]) * y.new_tensor([-1, 1])

    def start(x):
        return x * x.new_tensor([1, 0])

    model = model_of(reaction, 3, species=2, diffusion=0.01, initial=start, compile=True)
    model.solve(5.0)
    np.testing.assert_allclose(whole(model).mean(axis=0), [0, 0.5], atol=1e-6)
    assert model.state.array.min() > -1e-12


@pytest.mark.on_ranks(2)
def test_a_dead_core_has_its_exact_depth():
    feed = {"x-": pt.Dirichlet(1.0)}
    model = model_of(lambda y: -(y > 0).double(), 20, diffusion=0.125, boundaries=feed)
    model.solve(20.0, rtol=1e-3, atol=1e-3)
    expected = (1 - 2 * model.coordinates()).clamp(min=0) ** 2
    np.testing.assert_allclose(model.state.array, expected, atol=3e-3)


@pytest.mark.on_ranks(2)
def test_a_field_with_a_sign_may_cross_zero():
    def run(**arguments):
        cold = {"x-": pt.Dirichlet(-1.0)}
        model = model_of(lambda y: y - y**3, 9, diffusion=0.1, boundaries=cold, **arguments)
        model.solve(5.0)
        return model.state.array

    start = {"initial": lambda x: 0.1 * x}
    np.testing.assert_allclose(run(**start), run(options="-ts_type rk", **start), atol=1e-4)


@pytest.mark.on_ranks(2)
def test_a_rate_that_jumps_where_the_state_stays_is_named():
    model = model_of(lambda y: 0.5 - (y > 0.3).double(), 3, initial=1.0, compile=True)
    with pytest.raises(FloatingPointError, match="smooth the jump"):
        model.solve(5.0)
    assert model.time == pytest.approx(1.4, abs=1e-3)


@pytest.mark.on_ranks(1)
def test_a_gradual_switch_from_nothing_is_quick():
    def ramp(x, t):
        return (1 + math.tanh((t - 5) / 0.2)) / 2

    model = model_of(None, 4, diffusion=1, boundaries={"x-": pt.Neumann(ramp)})
    statistics = model.solve(10.0)
    assert statistics.steps + statistics.rejected_steps < 200
    assert whole(model).mean() == pytest.approx(5, rel=1e-5)


@pytest.mark.parametrize("method", in_turns(["cn", "alpha", "beuler"]))
def test_a_method_with_no_first_error_estimate_follows_a_jump(method):
    def reaction(y, t):
        return 100 * (1 + during(t, 9.98, 11) - y)

    options = f"-ts_type {method} -ts_adapt_type basic"
    model = model_of(reaction, 3, initial=1.0, options=options)
    model.solve(10.0, rtol=1e-4)
    np.testing.assert_allclose(model.state.array, 2 - math.exp(-2), rtol=3e-3)


@pytest.mark.on_ranks(1)
def test_an_event_that_the_state_masks_at_first_is_seen():
    def reaction(y, t):
        return torch.cat([y[..., :1] ** 0, (y[..., :1] - 3).clamp(min=0) * during(t, 5, 5.5)], -1)

    model = model_of(reaction, 3, species=2, initial=(0, 1))
    model.solve(10.0)
    np.testing.assert_allclose(model.state.array[:, 1], 2.125, rtol=1e-5)
