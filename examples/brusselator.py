"""Turing stripes and spots in a Brusselator whose feed rises from left to right.

mpiexec -n 2 python examples/brusselator.py [-cells 96] [-end_time 40] [PETSc options]
"""

import sys

import petsc4py
import torch

petsc4py.init(sys.argv)
from petsc4py import PETSc  # noqa: E402

import petsctorch as pt  # noqa: E402

options = PETSc.Options()
cells = options.getInt("cells", 96)


def reaction(y, x):
    u, v = y.unbind(-1)
    feed = 7 + 5 * x[..., 0] / 50
    return torch.stack([4.5 - (feed + 1) * u + u * u * v, feed * u - u * u * v], dim=-1)


def ripples(x):
    bumps = torch.sin(x[..., 0] * x[..., 1] / 9) * torch.cos(x[..., 1] - x[..., 0] ** 2 / 40)
    return torch.stack([4.5 + bumps / 2, torch.full_like(bumps, 2.0)], dim=-1)


model = pt.ReactionDiffusion(
    pt.Grid((cells, cells), periodic=(False, True)),
    reaction,
    species=("u", "v"),
    diffusion=(2.0, 16.0),
    initial=ripples,
    lengths=50.0,
    options="-pc_python_type petsctorch.BlockILU -snes_rtol 1e-4 -ksp_rtol 1e-3",
)
statistics = model.solve(options.getReal("end_time", 40.0), rtol=1e-3, atol=1e-3)
model.plot("brusselator.png")
PETSc.Sys.Print(f"{statistics}\nwrote brusselator.png")
