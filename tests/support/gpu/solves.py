"""A small whole solve of each kind. Each takes a device, and returns what must equal the host's."""

from functools import partial
from unittest import mock

import numpy as np
import torch

import petsctorch as pt
from petsctorch.bench._claw_kernels import Case
from petsctorch.bridge.scalars import SCALAR
from petsctorch.codegen.backends import forced
from petsctorch.solvers.pc.multigrid import hierarchy
from support import elliptic
from support.stencils import owned_stencil


def on_host(values):
    return np.array(values.detach().cpu() if isinstance(values, torch.Tensor) else values)


def rough(sizes, **more):
    permeability = np.exp(np.random.default_rng(0).normal(0, 0.3, sizes[::-1]))
    terms = elliptic.diffusion(permeability, **more)
    return terms | {(0,) * len(sizes): terms[(0,) * len(sizes)] + 1e-2}


def _flowing(sizes):
    return elliptic.with_advection(rough(sizes, periodic=True), (0.7, -0.4))


def _reacting(sizes):
    terms, centre = {at: v[..., None] * [1.0, 5.0] for at, v in rough(sizes).items()}, (0, 0)
    return terms | {centre: terms[centre][..., None] * np.eye(2) + [[30, -10], [-30, 10]]}


def by_multigrid(sizes, make, words, device, *, dof=1, assembled=False, periodic=False, **settings):
    """Three cycles, of which a GPU replays the last, and then one more after another set-up."""
    grid = pt.Grid(sizes, periodic=periodic)
    stencil = pt.StencilMatrix(grid, owned_stencil(make(sizes), grid), dof=dof, device=device)
    matrix = stencil.to_aij() if assembled else stencil
    pc, found = elliptic.multigrid(matrix, **settings).pc, []
    x, b = matrix.createVecs()
    with mock.patch.object(hierarchy, "_MOST_UNKNOWNS_INVERTED", 30):
        for turn in range(4):
            if turn == 3:
                matrix.scale(3.0)
            b.array = np.cos(np.arange(*b.getOwnershipRange()) * (turn + 1.0))
            pc.apply(b, x)
            found.append(x.array_r.copy())
    first = pc.getPythonContext()._describe(grid.comm)[2]
    assert words in first, first
    return found


def _rate(u, d, k):
    flow = d.advection((1.0, 0.5, 0.2)[: d.index.shape[-1]], u, scheme="upwind")
    return d.diffusion(k[..., None] * (1 + u * u), u) - flow - u**3


def pde_on(device, sizes=(5, 4), options=""):
    grid = pt.Grid(sizes)
    k = torch.full(grid.shape, 0.5, dtype=torch.float64, device=device, requires_grad=True)
    ends = {"x-": pt.Dirichlet(2.0), "y+": pt.Robin(1.0, 0.5)}
    same = {"species": 1, "initial": lambda x: 1 + x[..., 0], "boundaries": ends}
    return pt.PDE(grid, _rate, parameters={"k": k}, options=options, device=device, **same), k


def reaction_on(device, sizes=(5, 4), options=""):
    def reaction(u, k):
        made = k * u[..., 0] * u[..., 1] ** 2
        return torch.stack([1 - u[..., 0] - made, made - u[..., 1]], -1)

    grid = pt.Grid(sizes, periodic=True)
    k = torch.tensor(1.5, dtype=torch.float64, device=device, requires_grad=True)
    same = {"species": 2, "diffusion": (0.1, 0.05), "initial": lambda x: 1 + x[..., :2] / 2}
    return pt.ReactionDiffusion(
        grid, reaction, parameters={"k": k}, options=options, device=device, **same
    ), k


def _state(model):
    return [on_host(model.state.array)]


@torch.no_grad()
def _in_time(build, options, device):
    model, _ = build(device, options=options)
    model.solve(2e-3, dt=1e-3, rtol=1e-3)
    return _state(model)


def _gradient(build, solve, device):
    model, k = build(device)
    initial = torch.as_tensor(model.state.array).clone().requires_grad_()
    result = solve(model, initial)
    by = torch.autograd.grad(result.square().sum(), (k, initial), materialize_grads=True)
    return list(map(on_host, (result, *by)))


def _trajectory(model, initial):
    return pt.trajectory(model, initial, [1e-3], dt=1e-3, rtol=1e-3)


def _stencil_gradient(device):
    """Through a ghost exchange, and then a solve."""
    grid = pt.Grid((5, 4), periodic=True)
    k = torch.ones(grid.shape, dtype=SCALAR, device=device).cumsum(0).requires_grad_()
    centre = 3 + pt.with_ghosts(grid, k)[2:, :-2]
    x = pt.solve_stencil(grid, {(0, 0): centre, (0, 1): -1.0}, torch.ones_like(k).cumsum(1))
    return list(map(on_host, (x, *torch.autograd.grad(x.abs().square().sum(), k))))


def _stiff_cells(device):
    k = torch.tensor([1.0, 30.0], dtype=torch.float64, device=device, requires_grad=True)
    start = torch.ones((2, 1), dtype=torch.float64, device=device)
    y = pt.integrate_cells(lambda y, k: -k[..., None] * y * y, start, 0.01, parameters={"k": k})
    return list(map(on_host, (y, *torch.autograd.grad(y.sum(), k))))


def _pyclaw(kind, is_split, device):
    """On the host it is the Fortran that runs."""
    from support.gpu.claw_checks import problem_on

    is_host = device == "cpu"
    case = Case(kind, "shallow_roe_with_efix_2D", 5, is_split)
    solver, solution = problem_on(case, "Fortran" if is_host else "Torch", device)
    solver.bc_lower, solver.bc_upper = [3, 1], [1, 3]  # A wall and an open end on each axis.
    solver.dt_variable = False
    solver.evolve_to_time(solution, solver.dt * (1 + (kind == "ClawSolver")))
    assert is_host or solver.kernel_language == "Torch"
    return [solution.q]


_BY_MULTIGRID = "-ts_type beuler -pc_type python -pc_python_type petsctorch.Multigrid"
_OF_REALS = {
    "pde_implicit": partial(_in_time, pde_on, ""),
    "multigrid_merged": partial(by_multigrid, (5, 4, 6), rough, "merged", assembled=True),
    "reaction_diffusion": partial(_in_time, reaction_on, ""),
    "pde_trajectory": partial(_gradient, pde_on, _trajectory),
    "multigrid_points": partial(by_multigrid, (9, 6), rough, "interpolated"),
    "multigrid_lines": partial(by_multigrid, (7, 2), rough, "by lines", smoother="lines"),
    "multigrid_system": partial(by_multigrid, (5, 4), _reacting, "block Jacobi", dof=2),
    "pde_steady_state": partial(_gradient, pde_on, pt.steady_state),
    "reaction_trajectory": partial(_gradient, reaction_on, _trajectory),
    "pde_explicit": partial(_in_time, pde_on, "-ts_type rk"),
    "pde_multigrid": partial(_in_time, pde_on, _BY_MULTIGRID),
    "multigrid_rings": partial(
        by_multigrid, (7, 4), _flowing, "by lines", periodic=True, smoother="lines"
    ),
    "multigrid_ilu": partial(by_multigrid, (7, 6), rough, "ILU", smoother="ilu"),
}
SOLVES = ({} if SCALAR.is_complex else _OF_REALS) | {
    "stencil_gradient": _stencil_gradient,
    "pyclaw_unsplit": partial(_pyclaw, "ClawSolver", False),
    "pyclaw_split": partial(_pyclaw, "ClawSolver", True),
    "pyclaw_sharp": partial(_pyclaw, "SharpClawSolver", True),
    "stiff_cells": _stiff_cells,
}
# A device gets other preconditioners, so a solve agrees only to its tolerances. Multigrid stores
# float32, in which a last bit may differ, and SharpClaw's weights amplify one.
_TOLERANCES = {"pde": 1e-5, "reaction": 1e-5, "multigrid": 1e-5, "pyclaw_sharp": 1e-8}
_TOLERANCES |= {"stencil": 1e-8, "stiff": 1e-8, "pyclaw": 1e-12, "pyclaw_implicit_source": 1e-8}


def require_the_hosts_results(name, solve, device, context):
    """Solve on `device` within `context`."""
    with context:
        found = solve(device)
    with forced("torch"):  # The oracle of the CPU's kernels too, which would have to be compiled.
        expected = solve("cpu")
    tolerance = _TOLERANCES.get(name, _TOLERANCES[name.partition("_")[0]])
    for ours, theirs in zip(found, expected, strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * abs(theirs).max())
