"""Count what a GPU would launch, and how often the host would wait for it. Needs no GPU.

Run as a module from `tests`, this prints the table of docs/gpu-petsc.md; with -v, item by item.
"""

import functools
import sys
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from petsc4py import PETSc

import petsctorch as pt
from petsctorch.bench._claw_kernels import Case
from support import elliptic
from support.gpu import solves
from support.gpu.claw_checks import problem_on
from support.gpu.placed_vecs import following_vecs
from support.stencils import owned_stencil

# PETSc's own kernels, of which each call counts as one launch.
_REDUCTIONS = "VecNorm VecDot VecTDot VecMDot VecMTDot VecDotNorm2 VecMax VecMin VecReduceArith"
_UPDATES = "VecAXPY VecAYPX VecAXPBYCZ VecWAXPY VecMAXPY VecScale VecCopy VecSet VecPointwiseMult"


class Cost(NamedTuple):
    launches: Counter
    waits: Counter
    # How many steps or cycles that was, and the Krylov iterations among them.
    times: int
    iterations: int = 0

    def each(self):
        return tuple(round(part.total() / self.times, 1) for part in (self.launches, self.waits))


def _calls(names):
    counts = {name: PETSc.Log.Event(name).getPerfInfo()["count"] for name in names.split()}
    return Counter({(name, "PETSc"): count for name, count in counts.items()})


def _counted(device, work):
    """`work` returns the last members of a Cost."""

    def so_far():
        reductions = _calls(_REDUCTIONS)
        return device.launches + reductions + _calls(_UPDATES), device.waits + reductions

    PETSc.Log.begin()
    before, done = so_far(), work()
    return Cost(*(now - then for now, then in zip(so_far(), before, strict=True)), *done)


@torch.no_grad()
def _newton_step(build, sizes, step):
    """Over the second and third steps of a solve, with their share of the stepping round them."""
    with following_vecs(with_twins=True) as device:
        costs = []
        for steps in (1, 3):
            model, _ = build("cuda", sizes)

            def solve(model=model, steps=steps):
                work = model.solve(steps * step, dt=step, max_step=step)
                return work.nonlinear_iterations, work.linear_iterations

            costs.append(_counted(device, solve))
    return Cost(*(long - short for short, long in zip(*costs, strict=True)))


@functools.cache
def _multigrid(sizes, **settings):
    """Return the costs of a third set-up, and of the three cycles after it."""
    grid, terms = pt.Grid(sizes), elliptic.diffusion(np.ones(sizes[::-1]))
    with following_vecs(with_twins=True) as device:
        matrix = pt.StencilMatrix(grid, owned_stencil(terms, grid), device="cuda")
        pc, (x, b) = elliptic.multigrid(matrix, **settings).pc, matrix.createVecs()
        b.set(1.0)

        def set_up():
            matrix.assemble()
            pc.setUp()
            return (1,)

        def cycle():
            pc.apply(b, x)
            return (1,)

        return [_counted(device, work) for work in (cycle, set_up, set_up, *[cycle] * 3)][2:]


def _pyclaw_step(kind, is_split):
    with following_vecs(with_twins=True) as device:
        solver, solution = problem_on(Case(kind, "burgers_2D", 16, is_split), "Torch", "cuda")
        solver.dt_variable, solver.dt = False, 2.0**-8

        def run(steps):
            solver.evolve_to_time(solution, solution.t + steps * solver.dt)
            return (steps,)

        _, *costs = [_counted(device, lambda steps=steps: run(steps)) for steps in (1, 1, 3)]
    return Cost(*(long - short for short, long in zip(*costs, strict=True)))


COSTS = {
    "Newton, ReactionDiffusion": lambda: _newton_step(solves.reaction_on, (48, 48), 1e-3),
    "Newton, PDE": lambda: _newton_step(solves.pde_on, (36, 36, 36), 1e-4),
    "Multigrid, a set-up": lambda: _multigrid((32, 32, 32))[0],
    "Multigrid, first by points": lambda: _multigrid((32, 32, 32))[1],
    "Multigrid, first by lines": lambda: _multigrid((64, 64), smoother="lines")[1],
    "Multigrid, by points": lambda: _multigrid((32, 32, 32))[-1],
    "Multigrid, by lines": lambda: _multigrid((64, 64), smoother="lines")[-1],
    "PyClaw, split": lambda: _pyclaw_step("ClawSolver", True),
    "PyClaw, unsplit": lambda: _pyclaw_step("ClawSolver", False),
    "PyClaw, SharpClaw": lambda: _pyclaw_step("SharpClawSolver", True),
}

if __name__ == "__main__":
    for name, count in COSTS.items():
        cost = count()
        iterations = f", {cost.iterations / cost.times:.1f} iterations" * bool(cost.iterations)
        print("{}: {} launches, {} waits{}".format(name, *cost.each(), iterations), flush=True)
        for kind in ("launches", "waits") * ("-v" in sys.argv):
            for (what, caller), times in getattr(cost, kind).most_common():
                print(f"  {kind:10}{times / cost.times:7.2f}  {what} in {caller}")
