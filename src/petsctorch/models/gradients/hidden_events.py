"""Find events in time that show in a rate's slope by its inputs, though not in the rate.

A control whose values at its knots are all alike allows long steps, which pass over most knots.
"""

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.models.gradients.by_inputs import ByInputs
from petsctorch.models.gradients.problem import Problem
from petsctorch.models.gradients.stepping_back import SteppingBack
from petsctorch.models.gradients.tape import Step
from petsctorch.models.pde.rows import Terms
from petsctorch.models.stepping.forcing import is_rough, times_across
from petsctorch.models.stepping.system import by_cell


def depends_on_time(terms: Terms) -> bool:
    discretised, reaction = terms
    return bool(
        discretised.inputs.conditions.moving
        or discretised.function.takes_time
        or (reaction is not None and reaction.function.takes("t"))
    )


def has_hidden_events(
    problem: Problem, back: SteppingBack, step: Step, v: PETSc.Vec, safe: float
) -> bool:
    """Say whether the adjoint's product with those slopes, at the state `v`, is rough in a step.

    Collective. Samples are `safe` apart at most. The verdict does not depend on the ranks' parts.
    """
    both, inertia = problem.discretised + problem.reaction, back.equations.inertia
    if not problem.comm.allreduce(len(problem.tensors) > 1, MPI.LOR):
        return False
    products, w = ByInputs(back.equations, both, among=both), by_cell(back.adjoint, "r").clone()
    products.forgives = True  # The adjoint itself meets any slope that matters.
    if inertia is not None:  # The adjoint has no part in algebraic equations.
        w += (1 - inertia) * back.adjoint.norm(PETSc.NormType.INFINITY)
    times, out = times_across(0.0, step.length, safe), back.by_inputs.duplicate()
    names, dim = sorted(problem.names), problem.grid.dim
    # A column for each input in cells, and one for all the weights.
    samples = np.zeros((len(times), 1, len(names) + 1))
    for sample, clock in zip(samples[:, 0], times.tolist(), strict=True):
        products.move_to(step.time_at(clock), v)
        products.write(w, 1.0, out)
        for source, gradient in products.gradients(out):
            if isinstance(source, str):
                sample[names.index(source)] += _mixed(gradient.sum(dim=tuple(range(dim))))
            else:
                sample[-1] += _mixed(gradient)
    out.destroy()
    problem.comm.Allreduce(MPI.IN_PLACE, samples)
    return bool(is_rough(torch.from_numpy(samples), times + step.start[0]))


def _mixed(values: torch.Tensor) -> float:
    """Return a sum with uneven factors, since the knots' shares add up to a constant."""
    entries = values.flatten().double().cpu().numpy()
    return float(entries @ np.cos(np.arange(len(entries)) ** 2))
