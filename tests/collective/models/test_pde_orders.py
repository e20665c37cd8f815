"""Manufactured solutions: the same rate, on operators from autograd, gives the source.

They run eagerly, to compile nothing; test_pde_jacobians.py holds the kernels to eager torch.
"""

import math

import numpy as np
import pytest
import torch
from support.build import needs_real_petsc
from support.turns import in_turns

import petsctorch as pt

pytestmark = needs_real_petsc


class Exact:
    def __init__(self, x, power=0):
        self.x, self.power, self.axes = x, power, range(x.shape[-1])

    def gradient(self, a, axis):
        (slopes,) = torch.autograd.grad((a + 0 * self.x).sum(), self.x, create_graph=True)
        return slopes[..., axis, None] / len(self.axes)

    def divergence(self, parts):
        radial = self.power * parts[0] / self.x[..., :1] if self.power else 0
        return radial + sum(self.gradient(part, axis) for axis, part in enumerate(parts))

    def diffusion(self, k, a, mean=None):
        return self.divergence([k * self.gradient(a, axis) for axis in self.axes])

    def laplacian(self, a):
        return self.diffusion(1, a)

    def advection(self, velocity, a, scheme=None):
        return self.divergence([velocity[..., axis, None] * a for axis in self.axes])


def bumpy(x):
    return 2 + torch.sin(1.3 * x[..., :1] + 0.2) * torch.cos(0.9 * x[..., 1:].sum(-1, keepdim=True))


def periodic(x):
    return 2 + torch.sin(2 * math.pi * x + 0.4)


def conductivity(x):
    return 1 + x[..., :1] * (1 + x[..., -1:]) / 2


def uneven_grid(comm, sizes, wraps):
    shares = np.diff(np.linspace(0, 1, comm.size + 1) ** 1.5 * sizes[0] // 1).astype(int)
    return pt.Grid(sizes, periodic=wraps, ownership_ranges=[shares, *([n] for n in sizes[1:])])


def conditions(kinds, solution, inflow):
    """`inflow(u, d, x, axis)` is the flux that Neumann and Robin conditions speak of."""

    def entering(x, axis, side):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return side * inflow(solution(x), Exact(x), x, axis).detach()

    found = {}
    for (axis, side), kind in zip([(0, -1), (0, 1), (1, -1), (1, 1)], kinds, strict=False):
        found["xy"[axis] + "-+"[side > 0]] = {
            "D": pt.Dirichlet(lambda x, t: solution(x)),
            "N": pt.Neumann(lambda x, t, at=(axis, side): entering(x, *at)),
            "R": pt.Robin(3.0, lambda x, t, at=(axis, side): solution(x) + entering(x, *at) / 3),
            "O": pt.Neumann(),
            "W": None,
        }[kind]
    return found


def error(comm, cells, terms, kinds="", *, dim=1, solution=bumpy, inflow=None, **geometry):
    """Solve terms(u) - u + source = 0. `kinds` has a letter for each face, or none if periodic."""
    if geometry.pop("stretched", False):
        lines = [np.linspace(0, 1, cells + axis + 1) for axis in range(dim)]
        geometry["edges"] = {
            "xy"[a]: s + 0.1 * np.sin(2 * math.pi * s) for a, s in enumerate(lines)
        }
    inflow = inflow or (lambda u, d, x, axis: d.gradient(u, axis))
    model = pt.PDE(
        uneven_grid(comm, [cells + axis for axis in range(dim)], not kinds),
        lambda u, d, x, source, k: terms(u, d, x, k) - u + source,
        species=1,
        initial=solution,
        boundaries=conditions(kinds, solution, inflow),
        options="-ts_type beuler -pc_type redundant -snes_rtol 1e-6",
        compile=False,
        **geometry,
    )
    x = model.coordinates().requires_grad_()
    u, power = solution(x), (None, "cylindrical", "spherical").index(geometry.get("symmetry"))
    source = u - terms(u, Exact(x, power), x, conductivity(x))
    model.parameters = {"source": source.detach(), "k": conductivity(x).detach()}
    model.solve(1e9, dt=1e9)
    return comm.allreduce(
        float((u.detach() - torch.from_numpy(model.state.array)).abs().max()), max
    )


def laplacian(u, d, x, k):
    return d.laplacian(u)


def fourth(u, d, x, k):
    return -1e-2 * d.laplacian(d.laplacian(u))


def drift(u, d, x, k):
    return d.diffusion(k, u) - d.advection(k.expand_as(x) * x.new_tensor([2, -1][: x.shape[-1]]), u)


def carried(scheme):
    return lambda u, d, x, k: -d.advection(k, u, scheme=scheme)


def with_k(u, d, x, axis):
    return conductivity(x) * d.gradient(u, axis)


def nonlinear(u, d, x, axis):
    return u * u * d.gradient(u, axis)


def even(x):
    return 2 + math.prod(torch.cos(math.pi * x).split(1, dim=-1))


CASES = {
    "Dirichlet and Neumann": (laplacian, "DN", {}),
    "Robin": (laplacian, "RR", {}),
    "periodic": (laplacian, "", {"solution": periodic, "stretched": True}),
    "k in cells": (lambda u, d, x, k: d.diffusion(k, u), "DRND", {"inflow": with_k, "dim": 2}),
    "k of u": (lambda u, d, x, k: d.diffusion(u * u, u), "RD", {"inflow": nonlinear}),
    "a power of u": (lambda u, d, x, k: d.laplacian(u**3 / 3), "RN", {"inflow": nonlinear}),
    "a held power": (lambda u, d, x, k: d.laplacian(u**3 + x), "DD", {}),
    "a gradient": (
        lambda u, d, x, k: d.diffusion(k, u) + d.gradient(u, 0) * d.gradient(k * u, 0),
        "NR",
        {"inflow": with_k, "stretched": True},
    ),
    "mixed derivatives": (
        lambda u, d, x, k: d.laplacian(u) + 0.5 * d.gradient(d.gradient(u, 0), 1),
        "DDDD",
        {"dim": 2},
    ),
    "two gradients": (lambda u, d, x, k: d.gradient(k * u * d.gradient(u, 0), 0), "DD", {}),
    "fourth order": (fourth, "", {"solution": periodic}),
    "fourth order at walls": (fourth, "WWWW", {"solution": even, "dim": 2}),
    "fourth order, hinged": (fourth, "DD", {"solution": lambda x: x + torch.sin(math.pi * x)}),
    "inflow and outflow": (drift, "RNDD", {"inflow": with_k, "dim": 2, "stretched": True}),
    "limited": (carried("limited"), "DO", {}),
    "central": (
        lambda u, d, x, k: -d.advection(periodic(x) / 9, u, scheme="central"),
        "",
        {"solution": periodic},
    ),
    "upwind": (carried("upwind"), "DO", {}),
    "a cylinder": (laplacian, "WRWW", {"solution": even, "dim": 2, "symmetry": "cylindrical"}),
    "a sphere": (laplacian, "WD", {"solution": even, "symmetry": "spherical", "stretched": True}),
    "a shell": (drift, "NR", {"inflow": with_k, "symmetry": "spherical", "origin": 0.5}),
}


@pytest.mark.parametrize("name", in_turns(CASES))
def test_the_order_in_the_largest_error(comm, name):
    terms, kinds, more = CASES[name]
    cells = 16 if more.get("dim") == 2 else 80
    coarse, fine = (error(comm, n, terms, kinds, **more) for n in (cells, 2 * cells))
    assert math.log2(coarse / fine) == pytest.approx(2 - (name == "upwind"), abs=0.2)
