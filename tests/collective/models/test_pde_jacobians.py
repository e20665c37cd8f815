"""Compiled rates and Jacobians against eager torch, autograd, differences and a single rank."""

import math

import numpy as np
import pytest
import torch
from mpi4py import MPI
from support.build import needs_real_petsc
from support.turns import in_turns

import petsctorch as pt
from petsctorch.codegen.backends import forced
from petsctorch.models.pde import compiled
from petsctorch.models.stepping.system import by_cell

pytestmark = needs_real_petsc


def waves(x, phase=0.0):
    return 1.5 + torch.sin(phase + 40 * (x * x.new_tensor([1.0, 2.3, 3.1][: x.shape[-1]])).sum(-1))


def cahn_hilliard(c, d):
    return d.laplacian(c**3 - c - 1e-3 * d.laplacian(c))


def chemotaxis(y, d, k, t):
    u, v = y.unbind(-1)
    cells = d.diffusion(k * (1 + u * u), u) - d.diffusion(0.3 * u, v) + u * torch.sin(t)
    return torch.stack([cells, d.diffusion(k, v) + u - v * d.gradient(v, 0)], dim=-1)


def transport(u, d, x, k):
    velocity = torch.stack([torch.cos(4 * x[..., 1]), k - 1.5], dim=-1)
    return d.diffusion((0.1, 0.2), u) - d.advection(velocity, u * u)


def by_hand(u, d):
    i, j = d.index.unbind(-1)
    inside = d.shift(u * u, (2, -1)) + d.shift(u, (-1, 0)).exp() / d.spacing[..., :1]
    return torch.where(((i == 0) | (j == 3))[..., None], -u, inside)


def mixed(u, d, k):
    return d.gradient(k[..., None] * d.gradient(u, "z"), "x") + d.laplacian(k[..., None] * u.sqrt())


def darcy(y, d, k):
    p, c = y.unbind(-1)
    flux = d.flux(k, p)
    return torch.stack([-d.divergence(flux), -d.advection(flux, c, scheme="upwind")], dim=-1)


LEAKY = {
    "x-": pt.Dirichlet(lambda x, t: waves(x) + t),
    "x+": pt.Robin(lambda x: 3 * waves(x), 0.7),
    "y-": pt.Neumann(lambda x, t: waves(x)),
}
RINGS = {"symmetry": "cylindrical", "edges": {"x": np.linspace(0.3, 1, 10) ** 2}}
CASES = {
    "periodic": (cahn_hilliard, (9, 8), True, {}),
    "nested": (cahn_hilliard, (9, 8), False, {"boundaries": LEAKY}),
    "cross": (
        chemotaxis,
        (9,),
        False,
        {
            "species": 2,
            "boundaries": {"x-": [pt.Dirichlet(1.0), pt.Neumann(2.0)], "x+": LEAKY["x+"]},
        },
    ),
    "rings": (transport, (9, 8), False, {"species": 2, "boundaries": LEAKY, **RINGS}),
    "by hand": (by_hand, (9, 8), (False, True), {"boundaries": {"x+": pt.Neumann(0.5)}}),
    "3D": (mixed, (7, 4, 6), (False, True, False), {"boundaries": {"z-": pt.Dirichlet(2.0)}}),
    "masked": (
        darcy,
        (9, 8),
        False,
        {
            "species": 2,
            "boundaries": {
                "x-": [pt.Neumann(1.0), pt.Dirichlet(1.0)],
                "x+": [pt.Dirichlet(0), None],
            },
            "mask": lambda x: waves(x) > 0.7,
            "capacity": lambda x: torch.stack([0 * waves(x), waves(x)], dim=-1),
        },
    ),
}


def model_for(name, comm=None, **more):
    rate, sizes, periodic, arguments = CASES[name]
    arguments = {"species": 1} | arguments | more
    phases = range(arguments["species"])
    model = pt.PDE(
        pt.Grid(sizes, periodic=periodic, comm=comm),
        rate,
        initial=lambda x: torch.stack([waves(x, phase) for phase in phases], dim=-1),
        **arguments,
    )
    if "k" in rate.__code__.co_varnames:
        model.parameters["k"] = waves(model.coordinates(), 5.0)
    return model


def linearised(model, shift=3.0):
    """Return the rates, and the Jacobian times a vector and by differences, in odd units."""
    equations, state = model._equations(), torch.from_numpy(model.state.array)
    equations.units = 4.0 ** torch.arange(len(model.species), dtype=torch.float64) / 2
    v, step, rates, product, above, below = (equations.new_vec() for _ in range(6))
    by_cell(v, "w").copy_(state.flatten(0, -2) / equations.units)
    by_cell(step, "w").copy_(waves(model.coordinates(), 1.0).view(-1, 1) / equations.units)
    matrix = equations.new_jacobian(assembled=False)
    equations.balance(0.3, v, rates)
    equations.fill_jacobian(0.3, v, shift)
    matrix.mult(step, product)
    equations.balance(0.3, v + 1e-6 * step, above)
    equations.balance(0.3, v - 1e-6 * step, below)
    own = shift * by_cell(step, "r") * (1 if equations.inertia is None else equations.inertia)
    differences = own.flatten().numpy() - (above - below).array / 2e-6
    equations.destroy()
    return [each.reshape(state.shape) for each in (rates.array, product.array, differences)]


def assert_close(found, expected, share):
    assert np.abs(found - expected).max() <= share * np.abs(expected).max()


@pytest.mark.parametrize("name", in_turns(CASES))
def test_kernels_equal_eager_torch_and_autograd_on_one_rank(name, monkeypatch):
    monkeypatch.setattr(compiled, "SMALLEST_CORE", 1)
    model = model_for(name)
    found, eager = linearised(model), linearised(model_for(name, compile=False))
    assert model._discretised.is_compiled
    alone = linearised(model_for(name, MPI.COMM_SELF, compile=False))
    for at in (0, 1):
        assert_close(found[at], eager[at], 1e-12)
        assert_close(found[at], alone[at][model.grid.slices], 1e-12)
    assert_close(found[1], found[2], 1e-6)


def random_model(seed, **more):
    """Nest operators at random, on any kind of grid and with any conditions."""
    random = np.random.default_rng(seed)
    dim, species = int(random.integers(1, 3)), int(random.integers(1, 3))
    offset, axis = tuple(random.integers(-1, 2, dim).tolist()), int(random.integers(dim))
    terms = [
        lambda a, d, k: d.shift(a * k, offset),
        lambda a, d, k: d.gradient(a * a, axis) / 20,
        lambda a, d, k: d.diffusion(k, a) / 200,
        lambda a, d, k: d.diffusion(1 + a.flip(-1) ** 2, a + k) / 200,
        lambda a, d, k: d.advection([k - 1.5] * dim, a, scheme="upwind") / 10,
    ]
    outer, inner = random.choice(terms, 2)
    kinds = [None, pt.Neumann(), *LEAKY.values()]
    sizes, periodic = [9, 4][:dim], (random.random(dim) < 0.3).tolist()
    faces = [
        axis + side
        for axis, wraps in zip("xy", periodic, strict=False)
        if not wraps
        for side in "-+"
    ]
    edges = {"x": np.cumsum(0.05 + 0.1 * random.random(10))} if random.random() < 0.5 else {}
    model = pt.PDE(
        pt.Grid(sizes, periodic=periodic, comm=more.pop("comm", None)),
        lambda u, d, k: outer(inner(u, d, k[..., None]).tanh(), d, k[..., None]),
        species=species,
        initial=lambda x: torch.stack([waves(x, phase) for phase in range(species)], dim=-1),
        edges=edges,
        boundaries={face: list(random.choice(kinds, species)) for face in faces},
        **more,
    )
    model.parameters["k"] = waves(model.coordinates(), 5.0)
    return model


@pytest.mark.on_ranks(1)
@pytest.mark.parametrize("seed", range(18))
def test_the_graph_of_any_nesting_equals_eager_torch_on_one_rank(seed):
    with forced("torch"):  # It runs the graph step by step, and compiles nothing.
        found = linearised(model := random_model(seed))
        alone = linearised(random_model(seed, compile=False, comm=MPI.COMM_SELF))
    for at in (0, 1):
        assert_close(found[at], alone[at][model.grid.slices], 1e-10)
    assert_close(found[1], found[2], 1e-5)


@pytest.mark.two_or_three
@pytest.mark.parametrize("periodic", [True, False])
def test_the_core_of_a_large_grid_reads_the_vec_itself(periodic, monkeypatch):
    def model():
        grid = pt.Grid((37, 14), periodic=periodic)
        boundaries = None if periodic else pt.Dirichlet(0.5)
        return pt.PDE(grid, cahn_hilliard, species=1, initial=waves, boundaries=boundaries)

    whole = linearised(model())
    monkeypatch.setattr(compiled, "SMALLEST_CORE", 1)
    split = model()
    for found, expected in zip(linearised(split)[:2], whole, strict=False):
        assert_close(found, expected, 1e-13)
    assert (split._discretised.evaluator._ghosted.owned[7, 5:-5] == 0).all()
    assert len(split._discretised.evaluator._boxes) == 5


def test_the_matrix_stores_no_zeros_and_no_constant_twice():
    def rate(y, d):
        u, v, w = y.unbind(-1)
        return torch.stack([d.laplacian(u) + v * w, d.gradient(u * u, 0), -w], dim=-1)

    model = pt.PDE(pt.Grid((9, 8)), rate, species=3)
    pattern = model._equations()._evaluator.pattern
    centre, cells = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 2)], math.prod(model.grid.shape)
    expected = {((0, 0), *pair): cells for pair in centre}
    expected |= {((side, 0), row, 0): cells for side in (-1, 1) for row in (0, 1)}
    expected |= {((0, side), 0, 0): 1 for side in (-1, 1)}
    assert {entry: math.prod(shape) for entry, shape in pattern.items()} == expected
