"""Learn an unknown reaction term from noisy snapshots, with a small network inside the equation.

mpiexec -n 2 python examples/learn_reaction.py [CELLS] [ITERATIONS]
"""

import sys

import torch
from matplotlib.figure import Figure
from torch import nn

import petsctorch as pt

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)  # So all ranks start with the same network.
cells = int(sys.argv[1]) if len(sys.argv) > 1 else 32
iterations = int(sys.argv[2]) if len(sys.argv) > 2 else 80
grid, times = pt.Grid((cells, cells), periodic=True), [0.25, 0.5, 1.0]


def truth(u):
    """Two stable states, and a threshold between them."""
    return 8 * u * (1 - u) * (u - 0.35)


def initial(x):
    waves = torch.sin(2 * torch.pi * x)
    return 0.5 + 0.3 * waves[..., 0] + 0.2 * torch.sin(4 * torch.pi * x[..., 1] + waves[..., 0])


def snapshots(model):
    return pt.trajectory(model, initial, times, rtol=1e-4)


def equation(reaction):
    explicit = "-ts_type rk -ts_rk_type 5dp"  # Nothing here is stiff.
    return pt.ReactionDiffusion(grid, reaction, species=1, diffusion=2e-3, options=explicit)


noise = 0.02 * torch.randn(len(times), cells, cells, 1)
observed = snapshots(equation(truth)) + noise[:, *grid.slices]

network = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
model = equation(lambda u: network(4 * u - 2))
optimiser = torch.optim.LBFGS(
    network.parameters(), max_iter=iterations, line_search_fn="strong_wolfe"
)
losses = []


def closure():
    optimiser.zero_grad()
    loss = (snapshots(model) - observed).square().sum() / noise.numel()
    loss.backward()
    # Every rank has all the weights, but only its own share of the loss.
    for weights in network.parameters():
        weights.grad = grid.comm.allreduce(weights.grad)
    losses.append(grid.comm.allreduce(loss.item()))
    return losses[-1]


optimiser.step(closure)
if grid.comm.rank == 0:
    u = torch.linspace(0, 1, 101)[:, None]
    learnt = network(4 * u - 2).detach()
    error = (learnt - truth(u)).norm() / truth(u).norm()
    print(
        f"misfit {losses[0]:.2g} -> {min(losses):.2g}; relative error of the reaction {error:.3f}"
    )
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(u, truth(u), label="true")
    left.plot(u, learnt, "--", label="learnt")
    left.set(xlabel="u", ylabel="reaction")
    right.semilogy(losses, label="network")
    right.axhline(noise.square().mean().item(), color="grey", linestyle=":", label="noise")
    right.set(xlabel="solves", ylabel="mean square misfit")
    left.legend()
    right.legend()
    figure.savefig("learn_reaction.png")
