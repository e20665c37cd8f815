"""The model against exact solutions and SciPy. Small grids run eagerly, to compile little."""

import math

import numpy as np
import pytest
import torch
from petsc4py import PETSc
from scipy.integrate import solve_ivp
from support.build import TIME_STEP, needs_real_petsc

import petsctorch as pt
from petsctorch.models.cases import gray_scott

pytestmark = needs_real_petsc

TIGHT = {"ksp_rtol": 1e-13, "snes_rtol": 1e-13, "snes_atol": 1e-13, "snes_stol": 1e-14}
STEP = f"{TIME_STEP} 0.25"
STEADY = {"ts_type": "beuler", "ksp_type": "gmres", "ksp_gmres_restart": 300, "pc_type": "jacobi"}


def largest_error(model, expected):
    return model.grid.comm.allreduce(float(np.abs(model.state.array - expected.numpy()).max()), max)


def whole(model):
    state = np.zeros((*model.grid.sizes[::-1], len(model.species)))
    state[model.grid.slices] = model.state.array
    return model.grid.comm.allreduce(state)


def solution(x):
    waves = torch.sin(2 * math.pi * x[..., :1] + 0.3) if x.shape[-1] > 1 else 1
    return waves * torch.cos(1.3 * x[..., -1:] + x.new_tensor([0.2, 1.0])) + x[..., -1:] ** 2


def diffusivity(x, axis):
    return (1.5 + torch.sin(2 * math.pi * x[..., :1]) / 2 + x[..., -1:]) * x.new_tensor(
        [1, 2 + axis]
    )


def derivative(function, x, axis):
    direction = torch.eye(x.shape[-1], dtype=x.dtype)[axis].expand_as(x)
    return torch.autograd.functional.jvp(function, x, direction, create_graph=True)[1]


def flux(x, axis):
    return diffusivity(x, axis) * derivative(solution, x, axis)


def manufactured_error(dim, cells, by_cell):
    """Solve ∇·(D ∇u) - u + source = 0, with every kind of face, for a known u."""
    last = "xyz"[dim - 1]
    robin = pt.Robin(3.0, lambda x, t: solution(x) + flux(x, dim - 1) / 3)
    boundaries = {
        last + "-": pt.Dirichlet(lambda x, t: solution(x)),
        last + "+": [robin, pt.Neumann(lambda x, t: flux(x, dim - 1))],
    }
    if dim == 3:
        boundaries |= {"y-": pt.Neumann(), "y+": pt.Dirichlet(lambda x, t: solution(x))}
    grid = pt.Grid([cells + axis for axis in range(dim)], periodic=[dim > 1, False, False][:dim])
    box = {"species": 2, "lengths": [1.0, 0.7, 1.2][:dim], "origin": 0.1}
    x = pt.ReactionDiffusion(grid, None, diffusion=0, **box).coordinates()
    divergence = sum(derivative(lambda x, a=a: flux(x, a), x, a) for a in range(dim))
    model = pt.ReactionDiffusion(
        grid,
        lambda y, source: source - y,
        diffusion={
            name: diffusivity(x, a) if by_cell else lambda x, a=a: diffusivity(x, a)
            for a, name in enumerate("xyz"[:dim])
        },
        boundaries=boundaries,
        parameters={"source": solution(x) - divergence},
        options=STEADY | {"ksp_rtol": 1e-8, "snes_type": "ksponly"},
        **box,
    )
    model.solve(1e9, dt=1e9)
    return largest_error(model, solution(x))


@pytest.mark.on_ranks(2)
@pytest.mark.parametrize(
    ("dim", "cells", "by_cell"), [(1, 40, False), (1, 40, True), (2, 16, True), (3, 10, False)]
)
def test_space_is_second_order(dim, cells, by_cell):
    coarse, fine = (manufactured_error(dim, n, by_cell) for n in (cells, 2 * cells))
    assert math.log2(coarse / fine) == pytest.approx(2, abs=0.15)


@pytest.mark.two_or_three
@pytest.mark.parametrize("scheme", ["implicit", "imex"])
def test_totals_change_by_the_inflow_alone(comm, scheme):
    def exchange(y):
        return (y[..., :1] ** 2 - y[..., 1:]) * y.new_tensor([-1, 1])

    model = pt.ReactionDiffusion(
        pt.Grid((9, 7), periodic=(True, False)),
        exchange,
        species=2,
        diffusion=lambda x: 0.01 + 0.1 * x[..., 0] * x[..., 1],  # It jumps at the seam.
        initial=lambda x: torch.exp(-10 * (x - 0.3) ** 2),
        boundaries={"y+": pt.Neumann([0.25, 0.0])},
        scheme=scheme,
        options=TIGHT,
    )
    before = whole(model).sum() / 63
    model.solve(0.5, rtol=1e-3, atol=1e-3)
    assert whole(model).sum() / 63 - before == pytest.approx(0.25 * 0.5, abs=1e-13)


@pytest.mark.two_or_three
@pytest.mark.parametrize(("scheme", "compile"), [("implicit", 1), ("implicit", 0), ("imex", 1)])
def test_time_position_and_parameters_reach_the_reaction(scheme, compile):
    def exact(x, t):
        return math.exp(-t) * (1 + x.expand(-1, 2))

    def reaction(y, t, x, k):
        return -y + k[..., None] * (torch.exp(-t)[..., None] * (1 + x) - y)

    grid = pt.Grid(7)
    model = pt.ReactionDiffusion(
        grid,
        reaction,
        species=2,
        diffusion=(0.1, 0.2),
        initial=lambda x: exact(x, 1.0),
        time=1.0,
        boundaries=pt.Dirichlet(exact),
        parameters={"k": torch.arange(*grid.ranges[0]) + 1.0},
        scheme=scheme,
        options={"ts_adapt_type": "none"},
        compile=compile,
    )
    for end_time in (1.2, 1.4):
        assert model.solve(end_time, dt=0.025).steps == 8
        assert largest_error(model, exact(model.coordinates(), end_time)) < 2e-6


@pytest.fixture(scope="module")
def gray_scott_by_scipy():
    cells = 24
    line = torch.arange(cells, dtype=torch.float64) * 2.5 / cells
    start = gray_scott.initial(torch.cartesian_prod(line, line)).numpy()

    def rates(t, y):
        y = y.reshape(cells, cells, 2)
        u, v = y[..., 0], y[..., 1]
        around = sum(np.roll(y, step, axis) for step in (-1, 1) for axis in (0, 1))
        reaction = np.stack([-u * v**2 + 0.024 * (1 - u), u * v**2 - 0.084 * v], axis=-1)
        return ((around - 4 * y) * [8e-5, 4e-5] * (cells / 2.5) ** 2 + reaction).ravel()

    return solve_ivp(rates, (0, 10), start.ravel(), rtol=1e-11, atol=1e-13).y[:, -1]


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    "options",
    [
        "",
        "-ts_type rk",
        "-ts_type glee -ts_glee_type 35 -ts_adapt_type none " + STEP,
        "-ts_type rosw",
        "-ts_type bdf -ts_bdf_order 4",
        "-snes_mf",
        "-ts_type cn " + STEP,
        "-snes_mf_operator",
        "-snes_fd_color",
        "-pc_type bjacobi -ksp_type gmres",
        "-pc_type pbjacobi",
        "-pc_type mg -pc_mg_levels 2",
        "-pc_type fieldsplit",
        "-pc_type asm -sub_pc_type python -sub_pc_python_type petsctorch.BlockJacobi",
        "-pc_python_type petsctorch.Line",
        "-pc_python_type petsctorch.BlockILU",
    ],
)
def test_every_kind_of_solver_gives_the_solution(gray_scott_by_scipy, options):
    model = gray_scott.build(24, prefix="model_")
    PETSc.Options().insertString(options.replace(" -", " -model_").replace("-", "-model_", 1))
    before = PETSc.Options().getAll()
    statistics = model.solve(10.0, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(whole(model).ravel(), gray_scott_by_scipy, atol=3e-5)
    assert (statistics.linear_iterations == 0) == ("rk" in options or "glee" in options)
    assert PETSc.Options().getAll() == before


@pytest.mark.two_or_three
def test_a_stalled_quasi_newton_solve_is_not_taken_for_converged():
    models = [gray_scott.build(32, options=options) for options in ("", "-snes_type qn")]
    for model in models:
        model.solve(100.0)
    np.testing.assert_allclose(*map(whole, models), atol=1e-4)


def test_newton_converges_at_once_on_a_linear_problem():
    model = pt.ReactionDiffusion(
        pt.Grid(12), None, species=2, diffusion=1, initial=lambda x: x, options="-ksp_rtol 1e-12"
    )
    statistics = model.solve(0.1, rtol=1e-3, atol=1e-3)
    assert statistics.nonlinear_iterations == 5 * (statistics.steps + statistics.rejected_steps)


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    ("sizes", "periodic"), [((32, 16), False), ((33, 17), False), ((32, 16), (True, False))]
)
def test_multigrid_leases_one_dmda_for_all_runs(sizes, periodic):
    def run():
        options = {"pc_type": "mg", "pc_mg_levels": 3}
        model = pt.ReactionDiffusion(
            pt.Grid(sizes, periodic=periodic),
            None,
            species=2,
            diffusion=1,
            initial=lambda x: x,
            options=options,
        )
        statistics = model.solve(0.5, dt=0.1, rtol=1e-2, atol=1e-2)
        assert statistics.linear_iterations < 6 * statistics.nonlinear_iterations
        return pt.dmda_pool().statistics()

    first, second = run(), run()
    assert (second.hits, second.misses, second.leased) == (first.hits + 1, first.misses, 0)


def test_some_ranks_may_give_one_number_for_their_cells(comm):
    grid, states = pt.Grid(12), []
    by_cell = np.full(12, 0.1)
    by_cell[-1] = 0.5
    own = by_cell[::-1][grid.slices]
    for diffusion in (own, 0.1 if comm.rank else own):
        model = pt.ReactionDiffusion(grid, None, species=1, diffusion=diffusion, initial=torch.exp)
        model.solve(0.01, dt=0.01)
        states.append(model.state.array)
    np.testing.assert_array_equal(*states)


def test_values_that_fit_both_cells_and_species_are_refused(comm):
    grid = pt.Grid(2 * comm.size)
    with pytest.raises(ValueError, match="fits both"):
        pt.ReactionDiffusion(grid, None, species=2, diffusion=1, initial=np.array([1.0, 2.0]))


def decaying(reaction, **options):
    return pt.ReactionDiffusion(pt.Grid(9), reaction, species=2, diffusion=0, initial=1, **options)


@pytest.mark.two_or_three
@pytest.mark.parametrize("options", ["", "-ts_type rk", "-ts_type euler", "-ts_type beuler"])
def test_a_nan_names_its_cell_and_keeps_the_last_good_state(options):
    def reaction(y, t, x):
        return torch.where((t[..., None] > 0.5) & (x > 0.9), math.nan, -y)

    model = decaying(reaction, options=options)
    with pytest.raises(FloatingPointError, match=r"not finite in cell \(8,\) at t = 0\.[5-9]"):
        model.solve(1.0, dt=0.01)
    assert 0.2 < model.time <= 0.511
    np.testing.assert_allclose(model.state.array, math.exp(-model.time), rtol=3e-3)


def test_an_exception_on_one_rank_is_raised_on_all(comm):
    def reaction(y, t):
        if comm.rank == comm.size - 1 and t.max() > 0.1:
            raise KeyError("table")
        return -y

    with pytest.raises(KeyError, match="table"):
        decaying(reaction, compile=False).solve(1.0)
    model = decaying(None)
    with pytest.raises(ZeroDivisionError):
        model.solve(1.0, on_step=lambda model: 1 / comm.rank)
    assert model.time > 0


@pytest.mark.parametrize("error", [KeyError, SystemExit])
@pytest.mark.parametrize(
    "place", ["initial", "diffusion", "transfer", "value", "flux", "reaction", "on_step"]
)
def test_every_callback_may_fail_on_one_rank(comm, place, error):
    def given(name, result):
        def callback(first, t=None):
            if name == place and comm.rank == comm.size - 1 and (t is None or t.max() > 0.1):
                raise error("table")
            return result * first if name == "reaction" else result

        return callback

    def run():
        pt.ReactionDiffusion(
            pt.Grid(9),
            given("reaction", -1),
            species=1,
            diffusion=given("diffusion", 0.01),
            initial=given("initial", 1),
            boundaries=pt.Neumann(given("flux", 0))
            if place == "flux"
            else pt.Robin(given("transfer", 1), given("value", 1)),
            options="-ts_type euler",
            compile=False,
        ).solve(1, dt=0.25, on_step=given("on_step", None))

    with pytest.raises(error, match="table") as caught:
        run()
    if comm.rank < comm.size - 1:
        assert any(f"rank {comm.size - 1}, in callback" in note for note in caught.value.__notes__)


@pytest.mark.parametrize("truth", [bool, np.bool_, torch.tensor])
def test_one_rank_can_stop_all(comm, truth):
    model = decaying(None, options="-ts_type beuler")
    model.solve(1.0, dt=0.125, on_step=lambda model: truth(comm.rank == 0 and model.time > 0.3))
    assert model.time == 0.375


def test_a_checkpoint_resumes_the_same_run(shared_path):
    model, resumed = gray_scott.build(24), gray_scott.build(24)
    model.solve(5.0)
    model.save(shared_path / "state.h5")
    resumed.restore(shared_path / "state.h5")
    for each in (model, resumed):
        each.solve(10.0)
    np.testing.assert_array_equal(resumed.state.array, model.state.array)
    with pytest.raises(ValueError, match=r"holds \['u', 'v'\]"):
        decaying(None).restore(shared_path / "state.h5")


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"reaction": lambda y: y[..., 0]}, ValueError, r"cell \(0,\) at t = 0, .* returned shape"),
        ({"diffusion": -1}, ValueError, "diffusion along x .* -1"),
        ({"diffusion": (1, 2, 3, 4, 5, 6, 7)}, ValueError, r"shape \(7,\)"),
        ({"diffusion": {"y": 1}}, ValueError, "keys"),
        ({"boundaries": {"left": pt.Neumann()}}, ValueError, "'left' is not among"),
        ({"boundaries": {"x+": 0.0}}, TypeError, "Dirichlet, Neumann or Robin, not 0.0"),
        ({"boundaries": pt.Robin(-2)}, ValueError, "transfer at face x- .* -2"),
        ({"boundaries": pt.Dirichlet(math.nan)}, FloatingPointError, "value at face x-"),
        ({"initial": math.inf}, ValueError, r"not finite in cell \(0,\)"),
        ({"species": ("a", "a")}, ValueError, "distinct"),
        ({"lengths": 0}, ValueError, "lengths must be positive"),
        ({"time": 2}, ValueError, "the model is at t = 2"),
        ({"scheme": "imex", "options": "-ts_type bdf"}, ValueError, "needs -ts_type arkimex"),
        ({"options": "-ts_type irk"}, ValueError, "irk does not apply"),
    ],
)
def test_bad_arguments_are_named_on_all_ranks(changes, error, words):
    arguments = {"reaction": None, "species": 2, "diffusion": 1} | changes
    with pytest.raises(error, match=words):
        pt.ReactionDiffusion(pt.Grid(9), **arguments).solve(1.0)
