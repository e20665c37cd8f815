"""Changes, interrupts and PETSc's options while a model runs."""

import math
import signal
import warnings
from itertools import product

import numpy as np
import pytest
import torch
from petsc4py import PETSc
from support.build import needs_real_petsc
from support.turns import in_turns

import petsctorch as pt

pytestmark = needs_real_petsc


def decaying(reaction=torch.neg, **arguments):
    arguments = {"species": 2, "diffusion": 0, "initial": 1} | arguments
    return pt.ReactionDiffusion(pt.Grid(7), reaction, **arguments)


def at_time_one(change):
    return {"switch_times": 1, "on_step": lambda model: model.time == 1 and change(model)}


@pytest.mark.parametrize("method", ["arkimex", *in_turns(["bdf", "rosw", "rk", "glee", "cn"])])
def test_a_state_written_in_on_step_takes_effect(comm, method):
    def dose(model):
        if comm.rank == comm.size - 1:
            model.state.array[-1] += 5

    model = decaying(options={"ts_type": method})
    model.solve(2.0, dt=0.02, **at_time_one(dose))
    doses = (model.coordinates().numpy() > 0.9) * [5, 5]
    np.testing.assert_allclose(model.state.array, math.exp(-2) + doses / math.e, rtol=5e-4)


def test_a_time_and_a_step_written_in_on_step_take_effect():
    def skip(model):
        model.time, model.step_size = 3.0, 0.5

    model = decaying(torch.ones_like, options="-ts_type beuler")
    assert model.solve(4.0, dt=0.25, **at_time_one(skip)).steps == 6
    np.testing.assert_allclose(model.state.array, 3)


HOW = ["assigned", "item", "in place", "closure"]
WHEN = ["between solves", "in on_step"]


@pytest.mark.parametrize(("how", "when", "compile"), in_turns(product(HOW, WHEN, [True, False])))
def test_a_changed_rate_takes_effect(how, when, compile):
    closed_over, k = [1.0], np.ones(1)

    def reaction(y, k):
        return -closed_over[0] * k[..., None] * y

    def change(model):
        if how == "assigned":
            model.parameters = {"k": 3.0}
        elif how == "item":
            model.parameters["k"] = 3.0
        else:
            (k if how == "in place" else closed_over)[0] = 3.0

    model = decaying(reaction, parameters={"k": k}, compile=compile)
    if when == "between solves":
        model.solve(1.0)
        change(model)
    model.solve(2.0, **at_time_one(change))
    np.testing.assert_allclose(model.state.array, math.exp(-4), rtol=1e-4)


def test_a_fixed_explicit_step_reuses_no_slope_from_before_a_change():
    model = decaying(
        lambda y, k: -k[..., None] * y,
        parameters={"k": 1.0},
        options="-ts_type rk -ts_rk_type 5dp -ts_adapt_type none",
    )
    model.solve(2.0, dt=1 / 16, **at_time_one(lambda model: model.parameters.update(k=3.0)))
    np.testing.assert_allclose(model.state.array, math.exp(-4), rtol=1e-6)


def test_what_cannot_change_says_so():
    model = decaying()
    with pytest.warns(UserWarning, match="setting diffusion changes nothing"):
        model.diffusion = 0.5
    model.state = np.ones((7, 2))
    with pytest.raises(TypeError, match=r"state\.array"):
        model.solve(1.0)
    with pytest.raises(ValueError, match="not finite in cell"):
        decaying().solve(1.0, on_step=lambda model: model.state.array.fill(np.nan))


@pytest.mark.two_or_three
@pytest.mark.parametrize("place", ["reaction", "boundary", "preconditioner", "on_step"])
def test_ctrl_c_on_one_rank_interrupts_all(comm, place):
    pressed = []

    def press(here):
        if here == place and comm.rank == 0 and model.time > 0.1 and not pressed:
            pressed.append(model.time)
            signal.raise_signal(signal.SIGINT)
        return 0.0

    Pressing.press = press
    model = decaying(
        lambda y: press("reaction") - y,
        boundaries=pt.Neumann(lambda x, t: press("boundary")),
        compile=False,
        options={"pc_python_type": f"{__name__}.Pressing"} if place == "preconditioner" else {},
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.solve(5.0, on_step=lambda model: press("on_step"))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert model.time == comm.bcast(pressed)[0]
    model.solve(1.0)
    np.testing.assert_allclose(model.state.array, math.exp(-1), rtol=1e-4)


class Pressing:
    def apply(self, pc, x, y):
        Pressing.press("preconditioner")
        x.copy(y)


def test_monitors_get_the_users_time_state_and_grid(comm, shared_path):
    options = {
        "ts_monitor_solution_vtk": f"{shared_path}/u-%03d.vts",
        "ts_monitor": f"ascii:{shared_path}/steps.txt",
        "ts_view_solution": f"binary:{shared_path}/last.bin",
        "ts_type": "cn",
    }
    model = decaying(species=("ozone", "soot"), initial=(1e19, 1e-9), time=100, options=options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.solve(101.0, dt=0.25)
    comm.Barrier()
    files = sorted(shared_path.glob("u-*.vts"))
    assert len(files) == 5 and b"ozone" in files[-1].read_bytes()
    lines = (shared_path / "steps.txt").read_text().splitlines()
    assert [float(line.split()[-1]) for line in lines] == [100, 100.25, 100.5, 100.75, 101]
    stored = np.fromfile(shared_path / "last.bin", ">f8")[-2:]
    np.testing.assert_array_equal(stored, comm.allgather(model.state.array[-1])[-1])


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ("-ts_tpye bdf", "-ts_tpye"),
        ("-ts_bdf_order 4", "-ts_bdf_order"),
        ("-pc_factor_levels 2", "-pc_factor_levels"),
        ("-ts_type rk -ksp_type cg", "-ksp_type"),
        ("-ts_monitor_error", "-ts_monitor_error"),
    ],
)
def test_an_option_that_does_nothing_says_so(options, idle):
    with pytest.warns(UserWarning, match=f"^{idle} had no effect"):
        decaying(options=options).solve(0.01)
    PETSc.Options().insertString(options)
    with pytest.warns(UserWarning, match=f"^{idle} had no effect"):
        decaying().solve(0.01)


@pytest.mark.two_or_three
@pytest.mark.parametrize(
    ("options", "time", "steps"),
    [
        ("-ts_max_time 5.5", 5.5, 2),
        ("-ts_max_steps 2", 5.6, 2),
        ("-ts_exact_final_time stepover", 6.2, 4),
        ("-ts_exact_final_time interpolate", 6.0, 4),
        ("-ts_eval_times 5.1,6", 6.0, 4),
        ("-ts_adapt_dt_max 0.125", 6.0, 8),
    ],
)
def test_options_about_time_are_in_the_users_time(options, time, steps):
    model = decaying(torch.ones_like, initial=5, time=5, options="-ts_type beuler " + options)
    assert model.solve(6.0, dt=0.3).steps == steps
    assert model.time == pytest.approx(time)
    np.testing.assert_allclose(model.state.array, time)


@pytest.mark.two_or_three
def test_tolerances_in_the_database_are_in_the_users_units():
    def steps(options, **arguments):
        return decaying(initial=1e12, options=options).solve(5.0, **arguments).steps

    assert steps("-ts_atol 1e9 -ts_rtol 1e-9") == steps("", atol=1e9, rtol=1e-9) < steps("")


def test_a_fixed_step_grows_back_after_a_failure():
    failures = [KeyError("once")]

    def reaction(y, t):
        if t.max() > 0.3 and failures:
            raise failures.pop()
        return -y

    model = decaying(reaction, options="-ts_type cn", compile=False)
    assert model.solve(2.0, dt=0.125).steps < 20
    assert model.step_size == 0.125
    np.testing.assert_allclose(model.state.array, math.exp(-2), rtol=3e-3)


@pytest.mark.parametrize("compile", [True, False])
def test_a_reaction_may_change_its_arguments_in_place(compile):
    def reaction(u, x, T):
        x -= 0.5
        T += 273.15
        return torch.stack([x[..., 0], T], -1)

    grid = pt.Grid(7)
    celsius = torch.full(grid.shape, 20.0, dtype=torch.float64)
    model = decaying(reaction, parameters={"T": celsius}, compile=compile)
    model.solve(1.0)
    x = model.coordinates().numpy()
    np.testing.assert_allclose(model.state.array, x * [1, 0] + [0.5, 294.15], rtol=1e-6)
    assert (celsius == 20).all()


def test_a_parameter_called_x_is_used():
    model = decaying(lambda u, x: -x[..., None] * u, parameters={"x": 2.0})
    model.solve(1.0)
    np.testing.assert_allclose(model.state.array, math.exp(-2), rtol=1e-4)
