"""Small whole solves along the paths that `solves` leaves out, in the same form."""

import contextlib
from functools import partial
from unittest import mock

import numpy as np
import torch

import petsctorch as pt
from petsctorch.bench._claw_kernels import Case
from petsctorch.bridge.scalars import SCALAR
from petsctorch.models.pde import compiled, row_sizes
from petsctorch.models.stepping import newton
from petsctorch.runtime.device import missing_for_cuda
from petsctorch.solvers.pc import costs
from petsctorch.solvers.pc.multigrid import hierarchy
from support import elliptic
from support.gpu.solves import by_multigrid, on_host, pde_on, rough


@contextlib.contextmanager
def _as_if_large():
    """A kernel for the core, rough linear solves, and Multigrid as the default solver's choice."""
    with (
        mock.patch.object(compiled, "_SMALLEST_CORE_ON_A_GPU", 1),
        mock.patch.object(row_sizes, "SMALLEST_CORE", 1),
        mock.patch.object(newton, "FEWEST_FOR_THRIFT", 1),
        mock.patch.object(costs, "_one_level", lambda *_: ()),
        mock.patch.object(hierarchy, "_MOST_UNKNOWNS_INVERTED", 30),
    ):
        yield


def _differentiated(result, *sources):
    return list(map(on_host, (result, *torch.autograd.grad(result.square().sum(), sources))))


def _wanted(value, device):
    return torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True)


def _large(is_steady, device):
    model, k = pde_on(device, (8, 7))
    with _as_if_large():
        if is_steady:
            return _differentiated(pt.steady_state(model, 1.0), k)
        return _differentiated(pt.trajectory(model, 1.0, [2e-3], dt=1e-3, max_step=1e-3), k)


def _algebraic(device):
    def rate(u, d, k):
        c, mu = u.unbind(-1)
        return torch.stack([d.laplacian(mu), c**3 - k * d.laplacian(c) - mu], -1)

    k, same = _wanted(0.01, device), {"species": 2, "capacity": (1, 0), "device": device}
    model = pt.PDE(pt.Grid(6), rate, parameters={"k": k}, options="-ts_type beuler", **same)
    return _differentiated(pt.trajectory(model, lambda x: x[..., 0], [1e-4], dt=1e-4), k)


def _masked(device):
    """Stretched rings with a hole, between closed walls, from a guess on the host."""
    shape = {"edges": {"x": np.linspace(1, 2, 6) ** 2}, "symmetry": "cylindrical"}
    shape |= {"mask": lambda x: x.sum(-1) > 1.5, "device": device}
    model = pt.PDE(pt.Grid((5, 4)), lambda u, d: d.diffusion(1 + u, u), species=1, **shape)
    guess = model.coordinates()[..., :1].cpu().clone().requires_grad_()
    return _differentiated(pt.steady_state(model, guess), guess)


def _learnt(compile, device):
    """A network's weights, a boundary that moves, and a parameter on the host."""
    layer = torch.nn.Linear(1, 2, dtype=torch.float64, device=device)
    with torch.no_grad():
        layer.weight.fill_(0.5), layer.bias.fill_(0.1)
    inflow, k = _wanted(1.0, device), _wanted([0.1] * 5, "cpu")

    def rate(u, d, k, t):
        return d.diffusion(k[..., None], u) - layer(u).tanh().sum(-1, True) * t[..., None].cos()

    ends = {"x-": pt.Dirichlet(lambda x, t: inflow * (1 + t))}
    same = {"species": 1, "boundaries": ends, "compile": compile, "device": device}
    model = pt.PDE(pt.Grid(5), rate, parameters={"k": k}, **same)
    states = pt.trajectory(model, 0.5, [0.01], dt=0.01, rtol=1e-3)
    return _differentiated(states, k, inflow, layer.weight)


def _split(device):
    k, diffusion = _wanted(2.0, device), _wanted(0.1, "cpu")
    same = {"species": 1, "diffusion": diffusion, "scheme": "imex", "device": device}
    model = pt.ReactionDiffusion(pt.Grid(5), lambda u: -k * u * u, **same)
    states = pt.trajectory(model, lambda x: x[..., 0], [0.01], dt=0.01, rtol=1e-3)
    return _differentiated(states, k, diffusion)


def _running_out(device):
    same = {"species": 1, "diffusion": 0.01, "initial": lambda x: x[..., 0], "device": device}
    model = pt.ReactionDiffusion(pt.Grid(3), lambda u: -(u > 0).double(), **same)
    model.solve(0.2, rtol=1e-2, atol=1e-2)
    flux = model.evaluate(lambda u, d: d.flux(1.0, u))
    return [on_host(model.state.array), on_host(flux)]


def _fourth_order(sizes):
    weights = {-2: 1, -1: -4, 1: -4, 2: 1}
    ones = np.ones(sizes[::-1])
    terms = {elliptic.step(2, axis, by): w * ones for axis in (0, 1) for by, w in weights.items()}
    return terms | {(0, 0): 12.1 * ones}


def _converging(sizes):
    """Conservative advection along x, which slows down."""
    terms, speed = rough(sizes), np.linspace(3, 0.1, sizes[0] + 1)
    return terms | {(0, 0): terms[0, 0] + speed[1:], (-1, 0): terms[-1, 0] - speed[:-1]}


def _with_fixed_rows(sizes):
    terms = rough(sizes)
    for offset, values in terms.items():
        values[..., 0] = not any(offset)
    return terms


def _pyclaw_with(part, device):
    from petsctorch.claw import implicit_source
    from support.gpu.claw_checks import problem_on

    case = Case("ClawSolver", "burgers_2D", 5)
    solver, solution = problem_on(case, "Fortran" if device == "cpu" else "Torch", device)
    if part == "callback":
        solver.step_source = lambda _, state, dt: np.multiply(state.q, 1 - dt, out=state.q)
    else:
        solver.implicit_source = implicit_source.ImplicitSource(
            lambda q: -q * q, diffusion=0.01, rtol=1e-3
        )
    # Without a GPU, only this question says that Vecs can be on the device.
    with mock.patch.object(
        implicit_source, "petsc_has_cuda", lambda: not missing_for_cuda(in_petsc=True)
    ):
        solver.evolve_to_time(solution, solver.dt)
    return [solution.q]


_OF_REALS = {
    "pde_large": partial(_large, False),
    "pde_large_steady_state": partial(_large, True),
    "pde_algebraic": _algebraic,
    "pde_masked": _masked,
    "pde_learnt": partial(_learnt, True),
    "pde_eager": partial(_learnt, False),
    "reaction_split": _split,
    "reaction_running_out": _running_out,
    "multigrid_splines": partial(
        by_multigrid, (8, 8), _fourth_order, "interpolated", periodic=True
    ),
    "multigrid_transposed": partial(by_multigrid, (9, 6), _converging, "level 0"),
    "multigrid_fixed_rows": partial(by_multigrid, (6, 4, 4), _with_fixed_rows, "merged"),
    "multigrid_across": partial(by_multigrid, (3, 7), rough, "along y", axis="y", sweeps=2),
    "pyclaw_callback": partial(_pyclaw_with, "callback"),
    "pyclaw_implicit_source": partial(_pyclaw_with, "implicit"),
}
RARE_SOLVES = {} if SCALAR.is_complex else _OF_REALS
