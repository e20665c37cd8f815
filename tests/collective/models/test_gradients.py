"""Gradients of trajectories and steady states, against Taylor's theorem and known answers."""

import numpy as np
import pytest
import torch
from mpi4py import MPI
from support.build import TIME_STEP, needs_real_petsc
from support.turns import in_turns

import petsctorch as pt

pytestmark = [needs_real_petsc, pytest.mark.filterwarnings("error")]
WORLD, SHAPE = MPI.COMM_WORLD, (4, 7)
one_rank, two_ranks = pytest.mark.on_ranks(1), pytest.mark.on_ranks(2)
FIXED = f"-ts_adapt_type none {TIME_STEP} 0.05 "


def uneven_grid(comm):
    along_x = {1: [7], 2: [2, 5], 3: [2, 3, 2]}.get(comm.size)
    return pt.Grid(SHAPE[::-1], comm=comm, ownership_ranges=along_x and [along_x, [4]])


class Problem:
    """A model with every kind of input. `values` has them on the whole grid."""

    FIELDS = ("initial", "k", "diffusion", "capacity")

    def __init__(self, kind, options="", comm=WORLD, **arguments):
        self.grid, generator = uneven_grid(comm), torch.Generator().manual_seed(0)

        def drawn(*shape):
            return 0.5 + 0.2 * torch.rand(shape, generator=generator, dtype=torch.float64)

        self.values = {"initial": drawn(*SHAPE, 2), "k": drawn(*SHAPE), "number": drawn()}
        self.values |= {"value": drawn(2), "wave": drawn(), "transfer": drawn(), "shared": drawn()}
        self.values |= {"flux": 0 * drawn(), "weight": drawn(2, 2)}
        self.values["diffusion" if kind == "reaction" else "capacity"] = drawn(*SHAPE, 2)
        self.tensors = own = {
            n: self.own(n, v).clone().requires_grad_() for n, v in self.values.items()
        }
        net = torch.nn.Linear(2, 2, bias=False, dtype=torch.float64)
        net.weight = own["weight"] = torch.nn.Parameter(own["weight"].detach())

        def reaction(u, k, number):
            return own["shared"] * net(u).tanh() - k[..., None] * u * u + number[..., None]

        def rate(u, d, k, number):
            return d.diffusion(0.02 * k[..., None] * (1 + u), u) + reaction(u, k, number)

        def wave(x, t):
            return own["wave"] * (1 + (3 * t + x[..., 1]).sin() / 4)

        arguments |= {"species": 2, "options": options}
        arguments["parameters"] = {"k": own["k"], "number": own["number"]}
        arguments["boundaries"] = {
            "x-": pt.Dirichlet(own["value"]),
            "x+": pt.Dirichlet(wave),
            "y-": pt.Neumann(own["flux"]),
            "y+": pt.Robin(own["transfer"], 0.4),
        }
        if kind == "reaction":
            self.model = pt.ReactionDiffusion(
                self.grid, reaction, diffusion=own["diffusion"], lengths=6.0, **arguments
            )
        else:
            mask = (drawn(*SHAPE) > 0.53)[self.grid.slices]
            arguments.setdefault("capacity", own["capacity"])
            self.model = pt.PDE(self.grid, rate, mask=mask, **arguments)

    def own(self, name, values):
        return values[self.grid.slices] if name in self.FIELDS else values

    def loss(self, solve):
        weights = torch.linspace(1, 2, 28, dtype=torch.float64).view(*SHAPE, 1)[self.grid.slices]
        return (weights * solve(self.model, self.tensors["initial"]) ** 2).sum()

    def gradients(self, solve):
        """Return the loss and the gradients of the whole grid."""
        loss, found = self.loss(solve), {}
        own = torch.autograd.grad(loss, list(self.tensors.values()), materialize_grads=True)
        for name, gradient in zip(self.tensors, own, strict=True):
            found[name] = torch.zeros_like(self.values[name])
            self.own(name, found[name]).copy_(gradient)
            self.grid.comm.Allreduce(MPI.IN_PLACE, found[name].numpy())
        return self.grid.comm.allreduce(loss.item()), found

    def require_second_order(self, solve, groups=None):
        """Move each group of inputs in place, as an optimiser does."""
        loss, gradients = self.gradients(solve)
        for names in groups or [[name] for name in self.tensors]:
            ways = {n: 1 + (9 * self.values[n]).sin() / 2 for n in names}
            slope = sum(float((gradients[n] * ways[n]).sum()) for n in names)
            remainders = []
            with torch.no_grad():
                for step in (2e-4, 1e-4):
                    for n in names:
                        self.tensors[n].copy_(self.own(n, self.values[n] + step * ways[n]))
                    moved = self.grid.comm.allreduce(self.loss(solve).item())
                    remainders.append(moved - loss - step * slope)
                for n in names:
                    self.tensors[n].copy_(self.own(n, self.values[n]))
            is_linear = abs(remainders[0]) < 1e-12 * loss
            assert is_linear or np.log2(remainders[0] / remainders[1]) == pytest.approx(
                2, abs=0.05
            ), names
        return gradients


def in_time(**arguments):
    return lambda model, initial: pt.trajectory(model, initial, [0, 0.05, 0.1], **arguments)


TOGETHER = [["initial", "k", "wave", "weight"]]
SOLVES = {
    "fixed": (FIXED + "-ts_arkimex_type 2e", in_time()),
    "adaptive": ("", in_time(rtol=1e-7, dt=0.05)),
    "steady": ("", pt.steady_state),
}
CASES = [(kind, how) for kind in ("reaction", "rate") for how in SOLVES]


# Two ranks and three each take every way of solving, for one kind of model or the other.
@pytest.mark.parametrize(("kind", "how"), CASES[WORLD.size % 2 :: 2] if WORLD.size > 1 else CASES)
def test_each_input_has_second_order_and_ranks_agree(kind, how):
    options, solve = SOLVES[how]
    problem = Problem(kind, options)
    before = problem.model.state.array.copy()
    # Where ranks are slow, their agreement with one carries each input's order over.
    found = problem.require_second_order(solve, [list(problem.tensors)] if WORLD.size > 1 else None)
    assert (problem.model.time, problem.model.step_size) == (0, None)
    assert (problem.model.state.array == before).all()
    if WORLD.size > 1:
        serial = None if WORLD.rank else Problem(kind, options, MPI.COMM_SELF).gradients(solve)[1]
        for name, alone in WORLD.bcast(serial).items():
            size = 1 if (how, name) == ("steady", "capacity") else alone.abs().max()  # That is 0.
            assert (found[name] - alone).abs().max() <= 1e-8 * size, name


@pytest.mark.parametrize(
    "options",
    in_turns(
        [
            "-ts_type beuler -ksp_type preonly -pc_type jacobi -snes_lag_jacobian 3",
            "-ts_type cn -pc_type mg -pc_mg_levels 1",
            "-ts_type theta -ts_theta_theta 0.7",
            "-ts_type dirk",
            "-ts_type rk -ts_rk_type 5dp",
            "-ts_arkimex_type l2 -snes_mf_operator -adjoint_ksp_type gmres",
        ]
    ),
)
def test_every_method_with_an_adjoint(options):
    tight = "" if "rk_type" in options else " -snes_rtol 1e-11 -snes_stol 0"
    Problem("reaction", FIXED + options + tight).require_second_order(in_time(), TOGETHER)


@pytest.mark.parametrize(
    "arguments",
    in_turns(
        [
            {"kind": "rate", "options": FIXED, "capacity": (1, 0)},
            {"kind": "rate", "options": FIXED + "-ts_type beuler", "capacity": (1, 0)},
            {"kind": "reaction", "options": FIXED + "-ts_arkimex_type 2e", "scheme": "imex"},
            {"kind": "rate", "options": FIXED + "-ts_arkimex_type 2e", "scheme": "imex"},
        ]
    ),
)
def test_split_and_algebraic_equations(arguments):
    Problem(**arguments).require_second_order(in_time(), TOGETHER)


@one_rank
@pytest.mark.parametrize("kind", ["rate", "reaction"])
def test_compiled_derivatives_are_autograds(kind):
    def solve(model, initial):
        return pt.trajectory(model, initial, [0.05])

    options = FIXED + "-ts_type beuler"
    ours, eager = (Problem(kind, options, compile=c).gradients(solve)[1] for c in (True, False))
    torch.testing.assert_close(ours, eager, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "budget"),
    [
        pytest.param("-snes_rtol 1e-11 -snes_stol 0", {"memory": 0, "disk": 0}, marks=one_rank),
        pytest.param("-ts_type rk -ts_rk_type 5dp", {"memory": 0, "disk": 0}, marks=one_rank),
        pytest.param("-ts_type rk -ts_rk_type 4", {"memory": 1000, "disk": 1000}, marks=two_ranks),
    ],
)
def test_states_on_disk_or_computed_again_change_nothing(options, budget):
    problem = Problem("reaction", FIXED + options)
    kept, other = (problem.gradients(in_time(**given))[1] for given in ({}, budget))
    torch.testing.assert_close(kept, other, rtol=1e-8, atol=1e-10)


def heated(u, d, source):
    return d.laplacian(u) + source[..., None]


@pytest.mark.parametrize(
    ("options", "level"),
    [
        pytest.param("", 300.0, marks=one_rank),
        pytest.param("-ts_type rk -ts_rk_type 5dp", 0.0, marks=two_ranks),
    ],
)
def test_a_state_at_or_near_rest_does_not_hide_how_changes_would_spread(options, level):
    """The error control sees nothing, and takes steps as long as it likes."""
    grid = pt.Grid(9, periodic=True)
    start, source = (torch.zeros(grid.shape, dtype=torch.float64, requires_grad=True) for _ in "ab")
    model = pt.PDE(grid, heated, species=1, parameters={"source": source}, options=options)
    wave = (2 * torch.pi * model.coordinates()).cos()
    (
        pt.trajectory(model, start + level * (1 + 1e-6 * wave[:, 0]), [0.1], rtol=1e-5, dt=0.1)[0]
        * wave
    ).sum().backward()
    decay = (18 * np.sin(np.pi / 9)) ** 2
    left = np.exp(-0.1 * decay)
    torch.testing.assert_close(start.grad, left * wave[:, 0], rtol=2e-3, atol=0)
    torch.testing.assert_close(source.grad, (1 - left) / decay * wave[:, 0], rtol=2e-4, atol=0)


def exchange(u, k):
    a, b = u.unbind(-1)
    return torch.stack([b - k * a, k * a - b], dim=-1)


@two_ranks
def test_ranks_agree_on_a_grid_so_large_that_a_plain_solve_is_rough_in_its_stages():
    def gradient(comm):
        grid = pt.Grid((48, 48), comm=comm)
        k = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
        model = pt.ReactionDiffusion(grid, exchange, species=2, diffusion=0.01, parameters={"k": k})
        pt.trajectory(model, lambda x: (3 * x).cos() + 2, [0.1], dt=0.03).square().sum().backward()
        return comm.allreduce(k.grad.item())

    assert gradient(WORLD) == pytest.approx(gradient(MPI.COMM_SELF), rel=1e-8)


@pytest.mark.parametrize(
    "how", [pytest.param("closed over", marks=one_rank), pytest.param("parameter", marks=two_ranks)]
)
def test_a_control_that_is_still_constant_gets_a_gradient_at_each_knot(how):
    knots, grid = torch.linspace(0, 1, 11, dtype=torch.float64), pt.Grid(5)
    control = torch.zeros((1, 11), dtype=torch.float64, requires_grad=True)

    def steered(u, t, k=control):
        hats = (1 - 10 * (t[..., None] - knots).abs()).clamp(min=0)
        return (hats * k).sum(dim=-1, keepdim=True) - u

    known = {"species": 1, "diffusion": 0.0, "options": "-ts_type rk -ts_rk_type 3bs"}
    model = pt.ReactionDiffusion(grid, steered, **known)
    model.parameters = {"k": control} if how == "parameter" else {}
    pt.trajectory(model, lambda x: x, [1.0], rtol=1e-3).sum().backward()
    exact = 5 * (knots - 1).exp() * 20 * (np.cosh(0.1) - 1)  # ∫ hat(t) exp(t - 1) dt in 5 cells
    assert WORLD.allreduce(control.grad)[0, 1:-1] == pytest.approx(exact[1:-1], rel=5e-3)


def test_a_closed_box_keeps_the_guesss_total():
    grid, k = pt.Grid(9), torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    model = pt.ReactionDiffusion(grid, exchange, species=2, diffusion=0.1, parameters={"k": k})
    guess = torch.arange(18.0, dtype=torch.float64).view(9, 2)[grid.slices].requires_grad_()
    pt.steady_state(model, guess)[:, 0].sum().backward()  # It is the total over 1 + k.
    torch.testing.assert_close(guess.grad, torch.full_like(guess, 1 / 4), rtol=1e-6, atol=0)
    assert WORLD.allreduce(k.grad.item()) == pytest.approx(-153 / 16, rel=1e-5)


@one_rank
def test_units_of_species_and_switches_in_time():
    """The product begins at zero, and is 1e-12 the size of its parent, which decays after t = 1."""

    def chain(u, t, k):
        decayed = (t > 1) * k * u[..., 0]
        return torch.stack([-decayed, 1e-12 * decayed], dim=-1)

    k = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    parent = torch.tensor(5e6, dtype=torch.float64, requires_grad=True)
    model = pt.ReactionDiffusion(pt.Grid(4), chain, species=2, diffusion=1, parameters={"k": k})
    states = pt.trajectory(model, [parent, 0.0], [0.5, 2.0], switch_times=1.0)
    states[-1, :, 1].sum().backward()
    by_k, by_parent = WORLD.allreduce(np.array([k.grad, parent.grad])) / 4e-12
    assert by_k == pytest.approx(5e6 * np.exp(-0.7), rel=1e-4)
    assert by_parent == pytest.approx(1 - np.exp(-0.7), rel=1e-4)


@two_ranks
def test_an_optimiser_recovers_shared_values_on_all_ranks():
    """Only one rank has the face, and only one a loss."""
    grid, truth = pt.Grid(7), {"diffusion": 0.5, "value": 2.0}

    def end(diffusion, value):
        faces = {"x-": pt.Dirichlet(value), "x+": pt.Robin(1.0)}
        model = pt.ReactionDiffusion(grid, None, species=1, diffusion=diffusion, boundaries=faces)
        return lambda: pt.steady_state(model, 0.0) * (WORLD.rank == 1)

    observed = end(**truth)()
    value = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    solve, optimiser = end(truth["diffusion"], value), torch.optim.LBFGS([value], max_iter=3)

    def loss():
        optimiser.zero_grad()
        own = (solve() - observed).square().sum()
        own.backward()
        WORLD.Allreduce(MPI.IN_PLACE, value.grad.numpy())
        return WORLD.allreduce(own.item())

    optimiser.step(loss)
    assert value.item() == pytest.approx(truth["value"], rel=1e-6)
