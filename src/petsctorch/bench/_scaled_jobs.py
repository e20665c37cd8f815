"""The other benchmarks' problems, at any multiple of their size.

Each function builds its problem, and returns the number of unknowns and the call to time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import petsctorch as pt
from petsctorch.bench import _block_systems, _claw_problem, _hires, _reacting_step
from petsctorch.bench._dense import contest
from petsctorch.models.cases import gray_scott

Job = tuple[int, Callable[[], object]]


def _side(benchmark_side: int, axes: int, factor: float) -> int:
    return round(benchmark_side * factor ** (1 / axes))


def solve_triangular(factor: float) -> Job:
    count = round(factor * 2**26 / (8 * 25))
    return 5 * count, contest("solve_triangular", count, 5).rivals()["ours"]


def block_jacobi(factor: float) -> Job:
    blocks = _block_systems.stiff_blocks(round(factor * 2**27 / (8 * 25)), 5)
    mat = _block_systems.as_petsc(_block_systems.block_diagonal(blocks), "baij")
    pc = _block_systems.new_pc(mat, pt.BlockJacobi())
    x, y = mat.createVecRight(), mat.createVecLeft()
    x.set(1)
    return x.size, partial(pc.apply, x, y)


def _implicit_step(preconditioner: str, c: float, factor: float) -> Job:
    """The grid grows along x and y, since more layers would take more iterations."""
    side = _side(64, 2, factor)
    matrices = {"stencil": _reacting_step.reacting_step(side, c, layers=64)}
    entrant = replace(_reacting_step.ours(preconditioner, "stencil"), method="bcgs")
    return matrices["stencil"].size[0], partial(_reacting_step.timed, entrant, matrices)


def ghost_exchange(factor: float) -> Job:
    field = pt.Grid((_side(128, 3, factor),) * 3, periodic=True).field(4, 2)
    field.ghosted = 1
    return field.array.size, field.exchange


def gray_scott_steps(factor: float) -> Job:
    """The box grows with the grid, so that the equations stay as hard."""
    cells = _side(512, 2, factor)
    model = pt.ReactionDiffusion(
        pt.Grid((cells, cells), periodic=True),
        gray_scott.reaction,
        species=2,
        diffusion=gray_scott.DIFFUSION,
        initial=lambda x: gray_scott.initial(x % gray_scott.LENGTH),
        lengths=gray_scott.LENGTH * cells / 512,
        options="-ts_type cn -ts_adapt_type none -snes_rtol 1e-8 -ksp_rtol 1e-5 "
        "-pc_python_type petsctorch.BlockILU -pc_torch_modified 1",
    )
    start = model.state.array.copy()

    def ten_steps() -> None:
        model.state.array, model.time = start, 0.0
        model.solve(20.0, dt=2.0)

    return start.size, ten_steps


def stiff_cells(factor: float) -> Job:
    spread = np.random.default_rng(0).uniform(0.8, 1.2, (round(factor * 1e5), 8))
    starts = torch.from_numpy(spread * _hires.START)
    advance = partial(pt.integrate_cells, _hires.rhs, starts, _hires.DURATION, rtol=1e-4, atol=1e-7)
    return starts.numel(), advance


def claw_step(factor: float) -> Job:
    pyclaw = _claw_problem.back_end(_claw_problem.OURS)
    claw = _claw_problem.acoustics(pyclaw, "classic", _side(96, 3, factor))
    claw.solver.setup(claw.solution)
    return claw.solution.q.size, partial(claw.solver.evolve_to_time, claw.solution)


JOBS: dict[str, Callable[[float], Job]] = {
    "solve_triangular, n = 5": solve_triangular,
    "BlockJacobi's apply, n = 5": block_jacobi,
    "Line, set-up and solve": partial(_implicit_step, "Line", 1000),
    "BlockILU, set-up and solve": partial(_implicit_step, "BlockILU", 1),
    "ghost exchange": ghost_exchange,
    "Gray-Scott, ten steps": gray_scott_steps,
    "integrate_cells": stiff_cells,
    "PyClaw, a classic step": claw_step,
}
