"""Recover a diffusion field from observed steady states, by gradients through the solves.

mpiexec -n 2 python examples/recover_diffusion.py [CELLS]
"""

import sys

import torch
from matplotlib.figure import Figure

import petsctorch as pt

torch.set_default_dtype(torch.float64)
cells = int(sys.argv[1]) if len(sys.argv) > 1 else 48
grid = pt.Grid((cells, cells))
line = (torch.arange(cells) + 0.5) / cells
points = torch.stack(torch.meshgrid(line, line, indexing="xy"), dim=-1)
x = points[grid.slices]
centres = torch.cartesian_prod(*[torch.linspace(0, 1, 7)] * 2)


def unknown(points, weights):
    return (torch.exp(-40 * (points[..., None, :] - centres).square().sum(-1)) @ weights).exp()


def truth(points):
    return 1 + 2 * torch.exp(-30 * (points - torch.tensor([0.35, 0.6])).square().sum(-1))


def steady_states(diffusion):
    """Solve -∇·(D ∇u) = f for two sources f, with u = 0 outside."""
    sides = [(1, 0), (-1, 0), (0, 1), (0, -1)]
    faces = {side: cells**2 * diffusion(x + torch.tensor(side) / (2 * cells)) for side in sides}
    stencil = {side: -face for side, face in faces.items()} | {(0, 0): sum(faces.values())}
    sources = (100 * torch.cos(3 * x)).unbind(-1)
    return torch.stack([pt.solve_stencil(grid, stencil, source) for source in sources])


observed = steady_states(truth)
weights = torch.zeros(len(centres), requires_grad=True)
optimiser = torch.optim.LBFGS([weights], max_iter=30, line_search_fn="strong_wolfe")
losses = []


def closure():
    optimiser.zero_grad()
    loss = (steady_states(lambda at: unknown(at, weights)) - observed).square().sum() / cells**2
    loss.backward()
    # Every rank has all the weights, but only its own share of the loss.
    weights.grad = grid.comm.allreduce(weights.grad)
    losses.append(grid.comm.allreduce(loss.item()))
    return losses[-1]


optimiser.step(closure)
if grid.comm.rank == 0:
    fields = {"true": truth(points), "recovered": unknown(points, weights.detach())}
    error = (fields["recovered"] - fields["true"]).norm() / fields["true"].norm()
    print(f"misfit {losses[0]:.2g} -> {losses[-1]:.2g}; relative error of the field {error:.3f}")
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, (title, field) in zip(figure.subplots(1, 2), fields.items(), strict=True):
        figure.colorbar(axes.imshow(field, origin="lower", extent=(0, 1, 0, 1), vmin=1, vmax=3))
        axes.set_title(title)
    figure.savefig("recover_diffusion.png")
