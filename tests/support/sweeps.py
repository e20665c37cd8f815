"""Rough ghosted states for the sweeps, and one call for each way of stepping."""

import torch

import support.bare_claw  # noqa: F401

DATA = {"grav": 1.3, "gamma": 1.4, "dry_tolerance": 1e-3, "sea_level": 0.0}
DT, DELTA = 0.01, (0.1, 0.13, 0.08)


def in_fortran_order(tensor):
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).clone(memory_format=torch.contiguous_format).permute(axes)


def rough(num_eqn, num_aux, cells, ghost=2):
    """Return q, whose first entry is positive, and aux. Shallow water is transonic in places."""
    shape = (num_eqn + num_aux, *(size + 2 * ghost for size in cells))
    values = 1 + torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    waves = (0.6 * torch.arange(shape[1], dtype=torch.float64)).sin()
    values[1:num_eqn] += 2 * waves.view(-1, *[1] * (len(cells) - 1)) - 1.5
    return in_fortran_order(values[:num_eqn]), in_fortran_order(values[num_eqn:])


def advanced(sweeps, method, q, aux, *, is_split=False, data=DATA):
    """Return a new q, or SharpClaw's change, without ghosts, and the Courant number."""
    q, dim = in_fortran_order(q), q.ndim - 1
    arguments = q, aux, DT, DELTA[:dim], data
    if hasattr(method, "lim_type"):
        return sweeps.change(method, *arguments)
    if is_split:
        number = torch.stack([sweeps.sweep(method, axis, *arguments) for axis in range(dim)]).amax()
    else:
        number = sweeps.step(method, *arguments)
    return q[(slice(None), *[slice(method.num_ghost, -method.num_ghost)] * dim)], number
