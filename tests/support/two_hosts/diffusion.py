"""Nonlinear diffusion with Multigrid: END_TIME OUTPUT [CHECKPOINT_TO_START_FROM]."""

import sys

import torch

import petsctorch as pt

end_time, output, *restart = sys.argv[1:]
model = pt.PDE(
    pt.Grid((67, 45)),
    lambda u, d: d.diffusion(1 + u**2, u) + u * (1 - u),
    species=("u",),
    initial=lambda x: torch.exp(-30 * ((x - 0.4) ** 2).sum(-1)),
    options="-pc_type python -pc_python_type petsctorch.Multigrid -ksp_view",
)
if restart:
    model.restore(*restart)
model.solve(float(end_time), rtol=1e-6)
model.save(output)
