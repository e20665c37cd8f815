"""What a PDE conserves, what its arguments mean, and what it refuses."""

import math
import warnings

import numpy as np
import pytest
import torch
from support.build import needs_real_petsc
from support.reactions import during
from support.turns import in_turns

import petsctorch as pt
from petsctorch.codegen.cpu.boxwise import over_box

pytestmark = needs_real_petsc

TIGHT = "-snes_rtol 1e-13 -ksp_rtol 1e-13 -ts_type beuler"


def line(rate, cells=12, periodic=False, **arguments):
    arguments = {"species": 1, "compile": False} | arguments
    return pt.PDE(pt.Grid(cells, periodic=periodic), rate, **arguments)


def whole(model):
    return np.concatenate(model.grid.comm.allgather(model.state.array))


def totals(model, capacity=1.0):
    amounts = (model.volumes() * capacity)[..., None] * torch.from_numpy(model.state.array)
    return model.grid.comm.allreduce(amounts.flatten(0, -2).sum(dim=0).numpy())


def diffusing(u, d):
    return d.laplacian(u)


@pytest.mark.two_or_three
def test_totals_change_by_what_the_conditions_let_in():
    def rate(y, d, x):
        u, v = y.unbind(-1)
        cells = d.diffusion(1 + u * u, u) - d.diffusion(u, v) - d.advection(x.flip(-1), v)
        return torch.stack([cells, d.laplacian(v**3 + x[..., 1] - 0.01 * d.laplacian(v))], -1)

    def porosity(x):
        return 0.2 + x[..., 0] * x[..., 1]

    model = pt.PDE(
        pt.Grid((9, 7)),
        rate,
        species=2,
        initial=lambda x: 1 + x * x,
        edges={"x": np.linspace(0, 1, 10) ** 1.3},
        symmetry="cylindrical",
        capacity=porosity,
        mask=lambda x: (x - 0.4).norm(dim=-1) > 0.15,
        boundaries={"y+": [pt.Neumann(2.0), None]},
        options=TIGHT,
        compile=False,
    )
    x, start = model.coordinates(), model.state.array.copy()
    before = totals(model, porosity(x))
    model.solve(1e-3, dt=1e-3)
    np.testing.assert_allclose(totals(model, porosity(x)) - before, [2e-3 * math.pi, 0], atol=1e-13)
    outside = ((x - 0.4).norm(dim=-1) <= 0.15).numpy()
    np.testing.assert_allclose(model.state.array[outside], start[outside], rtol=1e-14)


@pytest.mark.two_or_three
def test_it_equals_reaction_diffusion():
    def reaction(y):
        return torch.stack([-y[..., 0] * y[..., 1], y[..., 0]], dim=-1)

    grid = pt.Grid((7, 6), periodic=(True, False))
    k = 0.1 + pt.PDE(grid, diffusing, species=1).coordinates()
    ends = {"y-": [pt.Robin(2.0, 0.3), pt.Neumann(0.1)], "y+": pt.Dirichlet(lambda x, t: x + t)}
    same = {"species": 2, "initial": torch.cos, "boundaries": ends, "compile": False}
    for scheme in ("implicit", "imex"):
        same |= {"scheme": scheme, "options": "-ts_adapt_type none"}
        models = [
            pt.ReactionDiffusion(grid, reaction, diffusion=k, **same),
            pt.PDE(
                grid, lambda u, d, k: d.diffusion(k, u) + reaction(u), parameters={"k": k}, **same
            ),
        ]
        for model in models:
            model.solve(0.1, dt=0.1)
        np.testing.assert_allclose(*(model.state.array for model in models), rtol=1e-7)
    slopes = (model.evaluate(lambda u, d: d.gradient(u, "y")) for model in models)
    np.testing.assert_allclose(*slopes, rtol=1e-5)


@pytest.mark.two_or_three
def test_layers_meet_in_series_but_a_front_enters_empty_cells():
    def layered(x):
        return torch.where(x[..., 0] < 0.5, 1.0, 1e-3)

    ends = {"x-": pt.Dirichlet(1.0), "x+": pt.Dirichlet(0.0)}
    layers = line(lambda u, d, x: d.diffusion(layered(x), u), boundaries=ends, options=TIGHT)
    layers.solve(1e20, dt=1e20)
    fluxes = layers.evaluate(lambda u, d, x: d.flux(layered(x), u))
    np.testing.assert_allclose(fluxes, 1 / 500.5, rtol=1e-6)
    front = line(lambda u, d: d.diffusion(u, u), boundaries=ends, options="-ts_type beuler")
    front.solve(0.1, dt=0.025)
    assert whole(front)[4] > 0.1


@pytest.mark.two_or_three
def test_a_limited_pulse_makes_no_extremes_and_leaves_by_an_open_face():
    def carried(scheme, outlet):
        model = line(
            lambda u, d: -d.advection((1.0,), u, scheme=scheme),
            40,
            initial=lambda x: ((x - 0.3).abs() < 0.2).double(),
            boundaries={"x+": outlet},
            options="-ts_type ssp",
        )
        model.solve(0.5, dt=0.05)
        return whole(model), totals(model)[0]

    limited, left = carried("limited", pt.Neumann())
    assert limited.min() >= 0 and 0.999 < limited.max() <= 1 and 0.37 < left < 0.39
    assert carried("upwind", pt.Neumann())[0].max() < 0.95
    assert carried("limited", None)[1] == pytest.approx(0.4, abs=1e-14)


def test_a_converging_flow_is_not_taken_for_a_sink():
    flow = line(diffusing, periodic=True).evaluate(
        lambda u, d, x: d.faces(2 + (6 * x[..., 0]).sin())
    )
    model = line(
        lambda u, d, flow: -d.advection(flow, u, scheme="central"),
        periodic=True,
        initial=lambda x: (x < 0.3).double(),
        parameters={"flow": flow},
        options="-snes_rtol 1e-13 -ksp_rtol 1e-13",
        compile=True,
    )
    model.solve(0.01, rtol=1e-3, atol=1e-3)
    assert totals(model)[0] == pytest.approx(1 / 3, abs=1e-14)


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize("form", ["drift", "product", "parameter"])
def test_a_wall_stops_a_species_that_drifts_in_one_that_is_held(form):
    def rate(y, d, x):
        c, potential = y.unbind(-1)
        if form == "product":
            own = d.laplacian(c * potential.exp())
        else:
            own = d.laplacian(c) + d.diffusion(c, potential if form == "drift" else x[..., 0])
        return torch.stack([own, d.laplacian(potential)], dim=-1)

    held = [None, pt.Dirichlet(lambda x, t: x[..., 0])]
    model = line(rate, species=2, initial=(1, 0), boundaries=held)
    model.solve_steady()
    boltzmann = np.exp(-(np.arange(12) + 0.5) / 12)
    np.testing.assert_allclose(whole(model)[:, 0], boltzmann / boltzmann.mean(), rtol=1e-3)


def test_a_held_species_still_drives_one_that_has_no_condition():
    def string(y, d):
        u, speed = y.unbind(-1)
        return torch.stack([speed, d.laplacian(u + 1e-3 * speed)], dim=-1)

    model = line(string, species=2, initial=(1, 0), boundaries=[pt.Dirichlet(0), None])
    force = np.concatenate(model.grid.comm.allgather(model.evaluate(string)[:, 1]))
    np.testing.assert_allclose(force[[0, -1]], -2 * 12**2)


def test_one_condition_for_all_faces_leaves_out_the_axis_of_symmetry():
    model = line(diffusing, symmetry="spherical", initial=torch.square, boundaries=pt.Dirichlet(1))
    error = model.evaluate(lambda u, d, x: d.gradient(u, 0) - 2 * x)
    assert error.abs().max() < 0.05


def test_what_only_looks_like_values_on_faces_is_refused():
    tensor = {"k": torch.tensor([[[[2.0, 0], [0, 1]]]])}
    model = pt.PDE(pt.Grid((6, 6)), lambda u, d, k: -u, species=2, parameters=tensor)
    with pytest.raises(ValueError, match="vectors in cells"):
        model.evaluate(lambda u, d: d.divergence(2 * d.gradient(u)))
    with pytest.raises(ValueError, match="symmetric tensor"):
        model.evaluate(lambda u, d, k: d.diffusion(k, u))
    steepness = model.evaluate(lambda u, d: d.divergence(d.flux(d.gradient(u).norm(dim=-1), u)))
    assert not steepness.any()


def test_a_transfer_may_change_between_solves():
    transfer = 1.0
    model = line(lambda u, d: d.laplacian(u) + 1, boundaries={"x+": pt.Robin(lambda x: transfer)})
    for transfer in (1.0, 2.0):
        model.solve_steady()
        assert whole(model)[0, 0] == pytest.approx(0.5 + 1 / transfer)


@pytest.mark.two_or_three
def test_a_robin_inlet_admits_the_velocity_times_its_value():
    model = line(
        lambda c, d: d.diffusion(0.01, c) - d.advection(0.5, c),
        boundaries={"x-": pt.Robin(0.5, 3.0)},
        options=TIGHT,
    )
    model.solve(0.2, dt=0.1)
    assert totals(model)[0] == pytest.approx(0.5 * 3 * 0.2, rel=1e-12)


@pytest.mark.parametrize("method", in_turns(["arkimex", "bdf", "rosw"]))
def test_an_algebraic_species_in_odd_units_needs_no_initial_value(method):
    def split(y, d):
        c, potential = y.unbind(-1)
        held = potential * 1e20 - c + 1e-3 * d.laplacian(c)
        return torch.stack([d.laplacian(potential) * 1e20, 1e-9 * held], dim=-1)

    def wave(x):
        return torch.cos(math.pi * x) * x.new_tensor([1, 0])

    model = line(
        split, species=2, capacity=(2, 0), initial=wave, options={"ts_type": method}, compile=True
    )
    model.solve(0.1)
    mode = (24 * math.sin(math.pi / 24)) ** 2
    c = wave(model.coordinates())[:, :1] * math.exp(-0.05 * mode * (1 + 1e-3 * mode))
    np.testing.assert_allclose(
        model.state.array * [1, 1e20 / (1 + 1e-3 * mode)], c.expand(-1, 2), atol=1e-4
    )


def test_boundary_rows_on_vertices_may_be_algebraic():
    def rate(u, d, t):
        i, h = d.index, 1 / 10
        inside = (d.shift(u, 1) - 2 * u + d.shift(u, -1)) / h**2
        return torch.where((i == 0) | (i == 10), 2 * t[..., None] + (i * h) ** 2 - u, inside)

    vertices = {"lengths": 1.1, "origin": -0.05, "initial": torch.square, "compile": True}
    model = line(rate, 11, capacity=lambda x: (x - 0.5).abs() < 0.49, **vertices)
    model.solve(0.3)
    np.testing.assert_allclose(model.state.array, 0.6 + model.coordinates() ** 2, rtol=1e-6)


@pytest.mark.two_or_three
def test_new_values_take_effect_and_compile_nothing():
    closed_over = [2.0]

    def rate(u, d, k):
        return closed_over[0] * d.diffusion(k, u) - k[..., None] * u * u

    def solved(model):
        model.state.array, model.time = 1 + model.coordinates().numpy(), 0.0
        model.solve(0.01, dt=0.01)
        return model.state.array

    model = line(rate, parameters={"k": 0.5}, options=TIGHT, compile=True)
    solved(model)
    compiled = over_box.cache_info().misses
    for k, closed_over[0] in [(0.0, 2.0), (1.0, 2.0), (0.3, 7.0)]:
        model.parameters["k"] = k
        eager = line(rate, parameters={"k": k}, options=TIGHT)
        np.testing.assert_allclose(solved(model), solved(eager), rtol=1e-11)
    assert over_box.cache_info().misses == compiled


@pytest.mark.parametrize("compile", [True, False])
def test_on_step_may_change_the_stencil_itself(comm, compile):
    def rate(u, d, k):
        return k[..., None] * (d.shift(u, offset[0]) - u)

    def change(model):
        offset[0], model.parameters["k"] = -2, torch.full(model.grid.shape, 3.0)

    def started():
        return line(rate, periodic=True, initial=torch.exp, options=TIGHT, compile=compile)

    offset, states = [1], []
    for during_the_solve in (True, False):
        model, offset[0] = started(), 1
        model.parameters["k"] = 1.0
        if not during_the_solve:
            model.solve(0.1, dt=0.1)
            change(model)
        model.solve(0.2, dt=0.1, on_step=change)
        states.append(model.state.array)
    np.testing.assert_allclose(*states, rtol=1e-11)


@pytest.mark.parametrize("compile", in_turns([True, False, False]))
def test_a_gust_that_lasts_two_per_cent_is_seen(compile):
    def rate(u, d, t):
        return -d.advection(during(t, 6.1, 6.3), u, scheme="central")

    model = line(rate, periodic=True, initial=lambda x: torch.sin(2 * math.pi * x), compile=compile)
    model.solve(10.0, rtol=1e-4)
    turned = 2 * math.pi * model.coordinates() - 0.2 * 12 * math.sin(2 * math.pi / 12)
    np.testing.assert_allclose(model.state.array, turned.sin(), atol=1e-3)


@pytest.mark.parametrize("sink", in_turns([torch.sqrt, lambda a: (a > 0).double()]))
def test_a_reactant_runs_out(sink):
    def rate(y, d):
        return 0.01 * d.laplacian(y) + sink(y[..., :1]) * y.new_tensor([-1, 1])

    model = line(rate, 3, species=2, initial=lambda x: x * x.new_tensor([1, 0]), compile=True)
    model.solve(5.0, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(totals(model), [0, 0.5], atol=1e-4)
    assert model.state.array.min() > -1e-12


@pytest.mark.two_or_three
def test_what_cannot_be_traced_runs_eagerly_with_one_warning():
    model = line(lambda u, d: d.laplacian(torch.lgamma(u)), initial=lambda x: 3 + x, compile=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for end in (0.001, 0.002):
            model.solve(end, rtol=1e-3)
    assert [str(each.message).count("aten.lgamma") for each in caught] == [1]
    assert totals(model)[0] == pytest.approx(3.5) and whole(model)[0] > 3.05


@pytest.mark.two_or_three
@pytest.mark.parametrize("compile", [True, False])
def test_a_nan_names_its_cell(compile):
    def rate(u, d, x, t):
        return d.laplacian(u) + torch.where((t[..., None] > 0.001) & (x > 0.9), math.nan, 0.0)

    with pytest.raises(FloatingPointError, match=r"rate is not finite in cell \(11,\) at t = 0.00"):
        line(rate, options="-ts_type rk", compile=compile).solve(0.01)


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_a_jacobian_that_raises_is_not_buried_under_the_preconditioners_complaints(capfd):
    with pytest.raises(TypeError, match="to NumPy"):
        line(lambda u, d: np.exp(-u), compile=False).solve(1.0)
    assert "singular" not in capfd.readouterr().err


FLUX = {"boundaries": pt.Neumann(1.0)}
REFUSED = [
    (lambda u, d: d.laplacian(u)[..., 0], {}, ValueError, r"returned shape \(...\) for"),
    (lambda u, d, k: k * u, {"parameters": {"k": 1}}, ValueError, r"k\[..., None\] \* u"),
    (lambda u, d: [u], {}, TypeError, "a list, not a tensor"),
    (diffusing, {"parameters": {"k": torch.exp}}, TypeError, r"model.coordinates\(\)"),
    (diffusing, {"capacity": lambda x: (x, x), "species": 2}, TypeError, "tuple of tensors"),
    (lambda u, d: d.laplacian(u) - u.mean(), {}, ValueError, "in on_step, as a parameter"),
    (lambda u, d: u * d.gradient(u, 0).abs().max(), {}, ValueError, "in on_step"),
    (lambda u, d: d.diffusion(u.sum(), u), {}, ValueError, "in on_step"),
    (lambda u, d: u - u.sum().item(), {}, ValueError, "in on_step"),
    (lambda u, d: -u if u.max() > 5 else u, {}, ValueError, "in on_step"),
    (lambda u, d, x: u * x.max(), {"periodic": True}, ValueError, "in on_step"),
    (lambda u, d: (d.shift(u, 1) - u) * len(u), {}, ValueError, "sizes from the grid"),
    (lambda u, d: u.roll(1, 0), {}, ValueError, "d.shift"),
    (lambda u, d: d.shift(u, 13), {}, ValueError, "reaches 13 cells along x, but a rank has only"),
    (lambda u, d: d.shift(u, (1, 0)), {}, ValueError, "offset on this grid is 1 integers"),
    (lambda u, d: d.gradient(u, "y"), {}, ValueError, "axis must be one of"),
    (lambda u, d: d.diffusion((1, 2, 3), u), {"species": 2}, ValueError, "does not fit"),
    (lambda u, d: d.advection((1, 2), u), {}, ValueError, "2 components"),
    (lambda u, d: d.advection(1, u, scheme="weno"), {}, ValueError, "scheme must be"),
    (lambda u, d: d.divergence(u), {}, ValueError, "values on faces"),
    (lambda u, d: d.laplacian(u) + d.diffusion(2, u), FLUX, ValueError, "join them"),
    (lambda u: u, {}, TypeError, r"write \(u, d, ...\)"),
    (diffusing, {"capacity": -1}, ValueError, "capacity .* -1"),
    (diffusing, {"capacity": 0, "options": "-ts_type rk"}, ValueError, "explicit"),
    (lambda u, d: u * u + 1, {"capacity": 0}, ArithmeticError, "algebraic equations"),
    (diffusing, {"mask": lambda x: x}, ValueError, "True or False"),
    (diffusing, {"edges": {"x": [0, 1]}}, ValueError, "12 cells have 13"),
    (diffusing, {"edges": {"x": [0] * 13}}, ValueError, "rise"),
    (diffusing, {"symmetry": "spherical", "origin": -1}, ValueError, "radius"),
]


@pytest.mark.parametrize(("rate", "arguments", "error", "words"), REFUSED)
@pytest.mark.parametrize("compile", in_turns([True, False, True]))
@pytest.mark.filterwarnings("ignore:the rate runs eagerly")
def test_what_is_wrong_is_named_on_all_ranks(rate, arguments, error, words, compile):
    with pytest.raises(error, match=words):
        line(rate, initial=torch.exp, compile=compile, **arguments).solve(1.0)
