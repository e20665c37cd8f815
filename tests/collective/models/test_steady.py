import math

import numpy as np
import pytest
import scipy.optimize
import torch
from mpi4py import MPI
from support.build import needs_real_petsc

import petsctorch as pt
from petsctorch.models.stepping import newton
from petsctorch.solvers.pc import automatic

pytestmark = needs_real_petsc
CELLS = 23
on_one_rank = pytest.mark.skipif(MPI.COMM_WORLD.size > 1, reason="it takes many steps")


def bratu(u, d, strength, unit, pace):
    source = (strength * unit)[..., None] * (u / unit[..., None]).exp()
    return pace[..., None] * (d.laplacian(u) + source)


def burning(sizes, strength, unit=1.0, pace=1.0, **arguments):
    numbers = {"strength": strength, "unit": unit, "pace": pace}
    grid = pt.Grid(sizes)
    return pt.PDE(
        grid, bratu, species=1, boundaries=pt.Dirichlet(0), parameters=numbers, **arguments
    )


def heated(u, d, source):
    return d.laplacian(u) + source[..., None]


def rod(source=0.0, **arguments):
    model = pt.PDE(pt.Grid(CELLS), heated, species=1, **arguments)
    model.parameters["source"] = source * torch.ones(model.grid.shape, dtype=torch.float64)
    return model


def whole(model):
    return model.to_xarray(whole=True).to_array().values.squeeze()


def bratu_by_scipy(strength):
    def rate(u):
        return np.diff(np.r_[-u[0], u, -u[-1]], 2) * CELLS**2 + strength * np.exp(u)

    return scipy.optimize.root(rate, np.zeros(CELLS), tol=1e-13).x


@pytest.mark.parametrize(("unit", "pace"), [(1, 1), (1e-20, 1e25), (1e20, 1e-25)])
def test_newton_is_right_in_any_units(unit, pace):
    model = burning(CELLS, 3.0, unit, pace)
    statistics = model.solve_steady()
    np.testing.assert_allclose(whole(model) / unit, bratu_by_scipy(3.0), atol=1e-8, rtol=0)
    assert statistics.steps == 0 and statistics.nonlinear_iterations < 8 and model.time == 0


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    "options",
    [
        "-snes_linesearch_type bt -ksp_type preonly -pc_type redundant",
        "-snes_type newtontr -pc_python_type petsctorch.Line",
        "-snes_type ksponly -ksp_rtol 1e-9",
        "-snes_type qn -snes_qn_scale_type jacobian",
        "-snes_mf_operator",
        "-snes_type ngmres -npc_snes_type newtonls",
        "-snes_atol 1e9 -ksp_rtol 0.1",
    ],
)
def test_options_change_the_way_and_not_the_answer(options):
    model = burning(CELLS, 1.0, options=options)
    assert model.solve_steady().steps == 0
    np.testing.assert_allclose(whole(model), bratu_by_scipy(1.0), atol=1e-8, rtol=0)


@on_one_rank
def test_the_bratu_fold_is_where_it_is_published():
    """Near the fold at 6.808, λ falls with the square of the distance along the branch."""
    folds = []
    for cells in (12, 24):
        model, peaks, strengths = burning((cells, cells), 0.0), [], (6.68, 6.71, 6.73, 6.74)
        for model.parameters["strength"] in strengths:
            model.solve_steady()
            peaks.append(whole(model).max())
        curve = np.polynomial.Polynomial.fit(peaks, strengths, 3)
        folds.append(curve(min(curve.deriv().roots())))
    assert folds[1] + (folds[1] - folds[0]) / 3 == pytest.approx(6.808, abs=1e-3)


@pytest.mark.on_ranks(2)
def test_beyond_the_fold_all_ranks_fail_and_keep_their_state():
    model = burning(CELLS, 3.6, initial=0.1)  # In 1D it is at 3.51.
    with pytest.raises(pt.NotConvergedError, match="no steady state was found"):
        model.solve_steady()
    assert (model.state.array == 0.1).all()
    model.parameters["strength"] = 3.0
    model.solve_steady()
    np.testing.assert_allclose(whole(model), bratu_by_scipy(3.0), atol=1e-8, rtol=0)


@pytest.mark.two_or_three
@pytest.mark.parametrize("capacity", [None, 0.0])
def test_between_closed_walls_the_total_stays(capacity, capfd):
    model = rod(initial=3.0, capacity=capacity)
    model.parameters["source"] = torch.cos(math.pi * model.coordinates()[..., 0])
    for _ in range(2):
        model.solve_steady()
        wave = np.cos(np.pi * (np.arange(CELLS) + 0.5) / CELLS)
        exact = 3 + wave / (2 * CELLS * math.sin(math.pi / 2 / CELLS)) ** 2
        np.testing.assert_allclose(whole(model), exact, rtol=1e-7)
    assert not capfd.readouterr().err  # The attempt that met a singular matrix says nothing.


@pytest.mark.parametrize("source", [1.0, 1e-7])
@on_one_rank
def test_a_closed_box_that_is_fed_has_no_steady_state(source):
    model = rod(source, initial=lambda x: x)
    with pytest.raises(pt.NotConvergedError, match="more enters than can leave"):
        model.solve_steady()


def test_a_part_that_a_mask_cuts_off_keeps_its_own_total():
    model = rod(
        initial=lambda x: x,
        mask=lambda x: (x[..., 0] - 0.5).abs() > 0.01,
        boundaries={"x-": pt.Dirichlet(2)},
    )
    model.solve_steady()
    np.testing.assert_allclose(whole(model), [2] * 11 + [0.5] + [17.5 / 23] * 11, rtol=1e-7)


@pytest.mark.two_or_three
@pytest.mark.parametrize("scheme", ["implicit", "imex"])
def test_a_reaction_keeps_what_it_conserves_in_units_far_apart(scheme):
    def binding(y):
        rate = y[..., 0] * y[..., 1] / 1e-12
        return torch.stack([-rate, -1e-12 * rate], dim=-1)

    model = pt.ReactionDiffusion(
        pt.Grid(CELLS),
        binding,
        species=2,
        diffusion=0.1,
        initial=lambda x: x * x.new_tensor([2, 1e-12]),
        scheme=scheme,
    )
    model.solve_steady()
    np.testing.assert_allclose(whole(model) / [[1], [1e-12]], [[0.5] * 23, [0] * 23], atol=1e-6)


@on_one_rank
def test_pseudo_time_leaves_a_guess_at_which_nothing_diffuses():
    def rate(u, d):
        edge = (d.index == 0) | (d.index == CELLS - 1)
        return torch.where(edge, 0, d.laplacian(u**3))

    model = pt.PDE(pt.Grid(CELLS), rate, species=1, initial=lambda x: 1.0 * (x < 0.03))
    model.solve_steady()
    np.testing.assert_allclose(whole(model) ** 3, np.linspace(1, 0, CELLS), atol=1e-8)


def test_darcy_flow_through_layers_of_high_contrast():
    def darcy(p, d, k):
        return d.diffusion(k, p)

    layers = 10.0 ** (-9 - 7 * (np.arange(CELLS) % 6 < 2))
    ends = {"x-": pt.Dirichlet(1e5), "x+": pt.Dirichlet(0)}
    model = pt.PDE(pt.Grid(CELLS), darcy, species=1, boundaries=ends)
    model.parameters["k"] = layers[model.grid.slices]
    model.solve_steady()
    flux = model.evaluate(lambda p, d, k: d.flux(k, p[..., 0]))
    np.testing.assert_allclose(flux, 1e5 / (1 / layers).mean(), rtol=1e-5)


@pytest.mark.parametrize("rtol", [1e-4, 1e-9])
def test_cycles_as_newton_steps_end_within_the_tolerance(rtol):
    model = burning(CELLS, 3.0, options="-pc_python_type petsctorch.Multigrid")
    assert model.solve_steady(rtol=rtol).steps == 0
    expected = bratu_by_scipy(3.0)
    assert abs(whole(model) - expected).max() <= rtol * expected.max()


@pytest.mark.two_or_three
@pytest.mark.parametrize("way", ["", "-snes_max_it 30", "-snes_type newtontr", "in time"])
def test_multigrid_leaves_masked_cells_as_they_are(way, monkeypatch):
    def costs(*arguments, **settings):
        return {automatic._MULTIGRID: automatic.Cost(*[1] * len(automatic.Cost._fields))}

    monkeypatch.setattr(automatic, "costs", costs)  # As on a large grid.
    monkeypatch.setattr(newton, "FEWEST_FOR_THRIFT", 0)
    grid, i = pt.Grid((24, 24)), np.arange(24)
    is_open = (i % 8 < 4) | (i % 8 < 4)[:, None]
    given = {"species": 1, "initial": 1, "boundaries": pt.Dirichlet(2)}
    options = None if way == "in time" else way
    model = pt.PDE(
        grid, lambda u, d: d.laplacian(u), mask=is_open[grid.slices], options=options, **given
    )
    model.solve(1.0, dt=0.5, rtol=1e-3) if way == "in time" else model.solve_steady()
    assert (whole(model)[~is_open] == 1).all()
    np.testing.assert_allclose(whole(model)[is_open], 2, rtol=1e-3 if way == "in time" else 1e-8)


@pytest.mark.parametrize("unit", [1e-12, 1e-24])
def test_a_guess_that_is_far_too_large_costs_no_accuracy(unit):
    given = {"boundaries": pt.Dirichlet(0), "options": "-pc_python_type petsctorch.BlockJacobi"}
    model = rod(unit, initial=lambda x: 1 + x, **given)
    model.solve_steady()
    x = (np.arange(CELLS) + 0.5) / CELLS
    expected = (x * (1 - x) + 0.25 / CELLS**2) / 2
    np.testing.assert_allclose(whole(model) / unit, expected, atol=1e-8 / 8, rtol=0)


def test_a_steady_state_of_zero_is_found():
    model = rod(initial=1, boundaries=pt.Dirichlet(0))
    assert model.solve_steady().steps == 0 and abs(whole(model)).max() < 1e-14


def test_lu_steps_in_where_the_default_solver_cannot():
    """Short waves make this matrix so indefinite that no iteration gets through it."""
    model = pt.PDE(
        pt.Grid((31, 29)),
        lambda u, d, x: d.laplacian(u) + 3000 * u - x[..., :1] * x[..., 1:],
        species=1,
        boundaries=pt.Dirichlet(0),
    )
    assert model.solve_steady().steps == 0
    left = model.evaluate(lambda u, d, x: d.laplacian(u) + 3000 * u - x[..., :1] * x[..., 1:])
    assert abs(left).max() < 1e-7


def test_faults_on_one_rank_reach_all():
    with pytest.raises(ValueError, match="rtol must be positive"):
        rod().solve_steady(rtol=0)
    model = burning(CELLS, 1.0, initial=lambda x: 1e3 * (x > 0.99 - 1 / CELLS))
    with pytest.raises(FloatingPointError, match=r"not finite in cell \(22,\)"):
        model.solve_steady()
