"""A gradient is right, or its absence is named; and a graph may be used as torch's own are."""

import gc
import math
import os
import tracemalloc
import weakref

import pytest
import torch
from mpi4py import MPI
from petsc4py import PETSc
from support.build import TIME_STEP, needs_real_petsc

import petsctorch as pt
from petsctorch.codegen.cpu import machine
from petsctorch.models.gradients import tape

pytestmark = [needs_real_petsc, pytest.mark.filterwarnings("error")]
WORLD, CELLS = MPI.COMM_WORLD, 7
EULER = f"-ts_type beuler {TIME_STEP} 0.5 -pc_type jacobi "
one_rank, two_ranks = pytest.mark.on_ranks(1), pytest.mark.on_ranks(2)


def wanting(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def decay(u, k):
    return -k[..., None] * u


def vessel(reaction=decay, options=EULER, diffusion=0.0, cells=CELLS, **arguments):
    known = {"species": 1, "diffusion": diffusion, "options": options}
    return pt.ReactionDiffusion(pt.Grid(cells), reaction, **known, **arguments)


def total(model, initial=1.0, **arguments):
    """Two of Euler's steps, so that decay leaves 1 / (1 + k / 2)² in the mean."""
    return pt.trajectory(model, initial, [1.0], **arguments).sum() / CELLS


def summed(tensor):
    return WORLD.allreduce(tensor.grad.item())


def test_two_trajectories_in_one_graph_keep_their_own_values():
    k, level = wanting(1.0), torch.tensor(0.0, dtype=torch.float64)
    model = vessel(parameters={"k": k}, diffusion=1e-30, boundaries=pt.Neumann(level + 1e-300))
    first = total(model)
    model.parameters["k"] = 2 * k
    second = total(model)
    model.parameters["k"] = 100.0
    (first + second).backward(retain_graph=True)
    assert summed(k) == pytest.approx(-1 / 1.5**3 - 2 / 2**3)
    k.grad = None
    first.backward()
    assert summed(k) == pytest.approx(-1 / 1.5**3)
    with pytest.raises(RuntimeError, match="a second time"):
        first.backward()


@one_rank
def test_a_graph_that_is_used_or_dropped_leaves_nothing(monkeypatch, tmp_path):
    tapes, make = weakref.WeakSet(), tape.Tape.__init__
    monkeypatch.setattr(tape.Tape, "__init__", lambda self, *a: tapes.add(self) or make(self, *a))
    model = vessel(
        parameters={"k": wanting(1.0)}, options=EULER + f"-ts_trajectory_dirname {tmp_path}"
    )
    total(model).backward()
    gc.disable()
    try:
        files = len(os.listdir("/dev/fd"))
        used, dropped = total(model, memory=0), total(model, memory=0)
        assert len(tapes) == 2 and len(os.listdir("/dev/fd")) == files + 2
        assert not list(tmp_path.iterdir())
        used.backward()
        del dropped
        assert not tapes and len(os.listdir("/dev/fd")) == files
    finally:
        gc.enable()


@one_rank
def test_ten_thousand_steps_fit_in_a_hundred_states():
    """A real solve of that length is too slow here, so one step is recorded over and over."""
    from petsctorch.models.stepping.stepper import Taken

    state, units = PETSc.Vec().createSeq(4096), torch.ones(1).numpy()
    tracemalloc.start()
    kept = tape.Tape(1, 25, 125, None)
    for step in range(10_000):
        state.array[0] = step
        taken = Taken(step, 1.0, state, state, units, units, (0, 1), None)
        kept.add(taken, [state] * 6, is_blind=False, is_long=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * state.array.nbytes
    for step in (0, 4, 24, 25, 9_999):
        kept.read_stages(kept[step], [state])
        assert state.array[0] == step and kept[step].has_stages == (step < 25)


def test_a_folder_that_is_missing_on_one_rank_fails_all(tmp_path):
    PETSc.Options()["ts_trajectory_dirname"] = tmp_path / ("gone" if WORLD.rank == 0 else "")
    with pytest.raises(FileNotFoundError, match="gone"):
        total(vessel(parameters={"k": wanting(1.0)}), memory=0)


@one_rank
def test_new_values_compile_nothing(monkeypatch):
    net, k = torch.nn.Linear(1, 1), torch.zeros(CELLS, requires_grad=True)
    diffusion = torch.ones(CELLS, requires_grad=True)
    torch.nn.init.zeros_(net.weight), torch.nn.init.ones_(net.bias)
    model = vessel(lambda u, k: net(u) + decay(u, k), diffusion=diffusion, parameters={"k": k})
    optimiser = torch.optim.SGD([k, diffusion, *net.parameters()], 0.1)
    for turn in range(2):
        if turn:
            monkeypatch.setattr(machine, "_loaded", None)
        pt.trajectory(model, lambda x: x[..., 0], [1.0]).square().sum().backward()
        optimiser.step()
    assert diffusion.unique().numel() > 1 and net.weight.grad.dtype == torch.float32


@pytest.mark.parametrize(
    "compile", [pytest.param(True, marks=one_rank), pytest.param(False, marks=two_ranks)]
)
def test_a_change_before_the_backward_pass_is_refused(compile):
    k, closed = wanting(1.0), [1.0]
    model = vessel(lambda u: -k * closed[0] * u, compile=compile)
    first, second = total(model), total(model)
    closed[0] = 2.0
    if compile:  # Its graph has kept the number.
        first.backward()
        assert summed(k) == pytest.approx(-1 / 1.5**3)
    else:
        with pytest.raises(RuntimeError, match="closes over has changed"):
            first.backward()
    k.data += WORLD.rank == 0
    with pytest.raises(RuntimeError, match=r"tensor of shape \(\) .* has changed"):
        second.backward()


@one_rank
def test_weights_that_are_used_only_on_the_way_get_their_gradient():
    k, inflow = wanting(1.0), wanting(1.0)
    model = vessel(lambda u, t: -k * u if t[0] > 0.75 else 0 * u, compile=False)
    total(model).backward()
    assert k.grad.item() == pytest.approx(-0.5 / 1.5**2)
    pulse = pt.Neumann(lambda x, t: inflow if 0.29 < t < 0.31 else 0.0)
    total(vessel(None, diffusion=1.0, boundaries={"x-": pulse}), switch_times=0.3).backward()
    assert inflow.grad.item() == pytest.approx(0.3)


@one_rank
def test_weights_that_cannot_be_traced_are_followed_eagerly():
    matrix = wanting([[1.0]])
    for model in (
        vessel(lambda u: -u @ torch.linalg.inv(matrix)),
        pt.PDE(
            pt.Grid(CELLS), lambda u, d: -u @ torch.linalg.inv(matrix), species=1, options=EULER
        ),
    ):
        with pytest.warns(UserWarning, match="takes its gradient eagerly"):
            (gradient,) = torch.autograd.grad(total(model), matrix)
        assert gradient.item() == pytest.approx(1 / 1.5**3)


@pytest.mark.parametrize(
    "compile", [pytest.param(False, marks=one_rank), pytest.param(True, marks=two_ranks)]
)
def test_a_slope_that_is_not_finite_does_not_leak(compile):
    k, start = wanting(1.0), wanting(0.0)
    known = {"parameters": {"k": k}, "compile": compile}
    growing = vessel(lambda u, k: 1 + k[..., None] * u.sqrt(), EULER + "-ts_type cn", **known)
    with pytest.raises(FloatingPointError, match="at t = 0 the rate's slope"):
        total(growing, start).backward()
    total(growing, 0.0).backward()  # Nothing moves the start now.
    with torch.no_grad():
        ends = [WORLD.allreduce(total(growing, 0.0).item()) for _ in "ab" if k.add_(1e-6)]
    assert summed(k) == pytest.approx((ends[1] - ends[0]) / 1e-6, rel=1e-4)
    spared = vessel(lambda u, k: torch.where(u > 0, k[..., None] * u.sqrt(), -u), **known)
    total(spared, start - 1).backward()
    assert summed(start) == pytest.approx(1 / 1.5**2)
    with pytest.raises(FloatingPointError, match="slope"):
        pt.steady_state(
            vessel(lambda u, k: k[..., None] * u.sqrt() - u, "", **known), 0.0
        ).sum().backward()


@one_rank
def test_a_reactant_that_runs_out_is_named():
    k = wanting(1.0)
    model = vessel(lambda u, k: -k[..., None] * (u > 0), parameters={"k": k})
    states = pt.trajectory(model, 0.8, [0.5, 1.0])
    (early,) = torch.autograd.grad(states[0].mean(), k, retain_graph=True)
    with pytest.raises(FloatingPointError, match="u0 has run out"):
        states[1].mean().backward()
    assert early.item() == pytest.approx(-0.5)


@one_rank
def test_a_jump_is_named_and_a_kink_is_not():
    k, start = wanting(1.0), wanting(1.0)
    with pytest.warns(UserWarning, match="the rate jumps"):
        total(
            vessel(lambda u: 1 + k * (u > 1.2), f"-ts_type rk -ts_rk_type 1fe {TIME_STEP} 0.5"),
            start,
        ).backward()
    total(vessel(lambda u: 1 + k * torch.where(u > 1.7, u - 1.7, 0)), start).backward()
    for compile in (True, False):
        timed = vessel(
            lambda u, t, k: 1.0 * (t > k)[..., None] - u, parameters={"k": 0.7 * k}, compile=compile
        )
        with pytest.warns(UserWarning) as heard:
            total(timed).backward()
        assert "0 as the gradient by parameter 'k'" in str(heard[-1].message)


@one_rank
@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"parameters": {"k": wanting(1.0)}}, "parameter 'k'"),
        ({"diffusion": [wanting(1.0)]}, "diffusion"),
        ({"initial": wanting(1.0)}, "initial"),
        ({"boundaries": pt.Dirichlet(lambda x, t: wanting(1.0) * t)}, "the value at face x-"),
        ({"reaction": torch.nn.Linear(1, 1), "parameters": {}}, r"Parameter of shape \(1, 1\)"),
    ],
)
def test_solves_without_a_gradient_name_what_wants_one(arguments, name):
    model = vessel(**{"parameters": {"k": 1.0}} | arguments)
    with pytest.warns(UserWarning, match=f"solve gives no gradient by .*{name}.*trajectory"):
        model.solve(0.5)
    model._options.clear()
    with pytest.warns(UserWarning, match=f"solve_steady gives no gradient by .*{name}"):
        model.solve_steady()
    with torch.no_grad():
        model.solve_steady()


@one_rank
def test_what_never_gets_a_gradient_is_named():
    known, flux = {"parameters": {"k": 1.0}}, torch.zeros(())
    with pytest.warns(UserWarning, match="no gradient by times, lengths, the model's own initial"):
        pt.trajectory(
            vessel(lengths=wanting(1.0), initial=wanting(1.0), **known), 1, wanting([1.0])
        )
    model = vessel(boundaries=pt.Neumann(flux), **known)
    flux.requires_grad_()
    with pytest.warns(UserWarning, match="the flux at face x-"):
        total(model)
    with pytest.warns(UserWarning, match="evaluate gives no gradient by parameter 'k'"):
        vessel(parameters={"k": wanting(1.0)}).evaluate(lambda u, d: u)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(total(vessel(**known), start := wanting(1.0)), start, create_graph=True)


@one_rank
@pytest.mark.parametrize("name", ["diffusion", "initial", "capacity", "mask"])
def test_a_tensor_that_a_function_of_position_only_compares_is_named(name):
    edge, k = wanting(0.5), wanting(1.0)

    def solve(function):
        given = {"initial": 1.0, name: function}
        initial, known = given.pop("initial"), {"species": 1, "compile": False, "options": EULER}
        if name == "diffusion":
            return total(vessel(None, **given), initial)
        return total(pt.PDE(pt.Grid(CELLS), lambda u, d: -u, **known, **given), initial)

    with pytest.warns(UserWarning, match=f"no gradient by .*{name}"):
        solve(lambda x: torch.where(x < edge, 1.0 if name == "mask" else k, 1.0))
    solve(lambda x: torch.where(x < edge.detach(), 1.0 if name == "mask" else k, 1.0))


@one_rank
@pytest.mark.parametrize("term", ["transfer", "transfer beyond the face", "velocity"])
def test_a_fit_can_start_from_zero(term):
    """There the gradient is that for a value that grows."""
    start, transfer = wanting(0.0), term != "velocity"

    def rate(u, d):
        if not transfer:
            return -d.advection((start,), u, scheme="upwind")
        return d.diffusion(0.1, u) + (d.shift(u, -1) - u if "beyond" in term else 0)

    boundaries = pt.Robin(start, 2.0) if transfer else pt.Dirichlet(2.0)
    options = f"-ts_type rk -ts_rk_type 1fe {TIME_STEP} 1"
    model = pt.PDE(pt.Grid(CELLS), rate, species=1, boundaries=boundaries, options=options)

    def loss():
        return (pt.trajectory(model, lambda x: x**2, [1.0]) * model.coordinates().exp()).sum()

    (at_zero := loss()).backward()
    with torch.no_grad():
        start += 1e-8
        assert start.grad.item() == pytest.approx((loss() - at_zero).item() / 1e-8, rel=1e-5)


@one_rank
def test_a_jump_at_an_output_time_is_named():
    onset = wanting(0.5)
    model = vessel(lambda u, t: ((t > onset) * (onset - t).exp())[..., None] - u)
    with pytest.warns(UserWarning, match="the rate jumps"):
        pt.trajectory(model, 1.0, [0.5, 1.0]).sum().backward()


@one_rank
@pytest.mark.parametrize("name", ["parameter 'k'", "the diffusion", "the value at face"])
def test_a_value_that_was_computed_before_an_optimisers_step_is_named(name):
    trained = wanting([1.0, 2.0])
    values = dict.fromkeys(["parameter 'k'", "the diffusion", "the value at face"], trained[0])
    k, diffusion, value = (values | {name: trained[1] + 1}).values()
    model = vessel(diffusion=diffusion, parameters={"k": k}, boundaries=pt.Dirichlet(value))
    total(model), total(model)
    with torch.no_grad():
        trained += 1
    with pytest.warns(UserWarning, match=f"old value of {name}[^,]*(, {name}[^,]*)?:"):
        total(model)


@one_rank
def test_a_weight_that_follows_from_another_counts_once():
    class Times(torch.autograd.Function):
        @staticmethod
        def forward(context, u, k):
            context.save_for_backward(u, k)
            return u * k

        @staticmethod
        def backward(context, given):
            u, k = context.saved_tensors
            return given * k, (given * u).sum()

    k = wanting(0.5)
    tripled = 3 * k
    total(vessel(lambda u: -Times.apply(u, tripled) - k * u, compile=False)).backward()
    assert k.grad.item() == pytest.approx(-4 / (1 + 2 * 0.5) ** 3)


@one_rank
def test_a_steady_state_that_depends_on_the_way_there_has_no_gradient():
    def race(u, k):
        return torch.stack([-(1 + k) * u[..., 0], k * u[..., 0]], dim=-1)

    known = {"species": 2, "diffusion": 0.1, "parameters": {"k": wanting(1.0)}}
    state = pt.steady_state(pt.ReactionDiffusion(pt.Grid(CELLS), race, **known), (1.0, 0.0))
    with pytest.raises(FloatingPointError, match=r"no gradient by parameter 'k'.*singular"):
        state.sum().backward()


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ("-ts_type bdf", {}, "bdf has no adjoint; arkimex, beuler, cn, dirk, rk and theta have"),
        ("-ts_exact_final_time interpolate", {}, "interpolate does not apply"),
        (EULER + "-ts_max_steps 1", {}, "no step ended at t = 1"),
        ("", {"times": [1.0, 0.5]}, "must ascend"),
        ("", {"times": [math.nan]}, "finite numbers"),
        ("", {"memory": -1}, "memory must be positive or zero"),
    ],
)
def test_refusals(options, arguments, message):
    model = vessel(options=options, parameters={"k": wanting(1.0)})
    with pytest.raises(ValueError, match=message):
        pt.trajectory(model, 1.0, **{"times": [1.0]} | arguments)


def test_failures_of_the_backward_pass_reach_all_ranks():
    known = {"diffusion": 1.0, "parameters": {"k": wanting(1.0)}}
    ramp = torch.arange(1.0, 8.0)[pt.Grid(CELLS).slices][:, None]
    states = pt.trajectory(vessel(options=EULER + "-adjoint_ksp_max_it 1", **known), 1.0, [0.5])
    with pytest.raises(pt.NotConvergedError, match="transposed solve failed at t = 0"):
        (states * ramp).sum().backward(retain_graph=True)
    with pytest.raises(FloatingPointError, match=r"by the state at t = 0\.5 is not finite"):
        (states.sum() * (math.nan if WORLD.rank == 0 else 1.0)).backward()
