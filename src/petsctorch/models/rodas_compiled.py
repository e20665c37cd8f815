"""Rodas4 as one Numba kernel: each SIMD lane takes a cell to its end, and then the next cell."""

import math
from typing import Any

import numpy as np
import torch

from petsctorch.kernels._cpu.compiler import Kernel, inlined, specialised
from petsctorch.kernels._cpu.lanes import on_stack, pointer, shifted, square_root, store
from petsctorch.kernels._cpu.threads import run_split
from petsctorch.models.rodas import (
    FIRST_CHANGE,
    MOST_GROWTH,
    MOST_SHRINK,
    NODES,
    SAFETY,
    STAGES,
    Outcome,
    Task,
)
from petsctorch.models.rodas_lanes import (
    LANES,
    factor,
    finish,
    solve,
    stage_argument,
    stage_right_side,
)
from petsctorch.models.tracing.program import Program, compiled_functions

# Stiff cells cluster, so threads take turns at short runs of cells, not one long run each.
_RUN = 64
_FINISHED, _NOT_FINITE, _STEP_TOO_SMALL, _TOO_MANY_STEPS = map(int, Outcome)
_GOING, _IDLE = -1, -1


@inlined
def _first_step(y: Any, f: Any, rtol: float, atol: Any, n: int) -> float:
    size = speed = 0.0
    for i in range(n):
        scale = atol[i] + rtol * abs(y[i * LANES])
        size += (y[i * LANES] / scale) ** 2
        speed += (f[i * LANES] / scale) ** 2
    return FIRST_CHANGE * math.sqrt(max(size, n) / speed)


@inlined
def _cause_of_stop(y: Any, f: Any, n: int) -> int:
    for i in range(n):
        if not (abs(y[i * LANES]) < math.inf and abs(f[i * LANES]) < math.inf):
            return _NOT_FINITE
    return _STEP_TOO_SMALL


@specialised
def rodas_cells(source: str, n: int, columns: int) -> Kernel:
    rates, linearise = compiled_functions(source, LANES)

    def kernel(
        first_share: int,
        last_share: int,
        shares: int,
        state: Any,
        inputs: Any,
        constants: Any,
        start_time: float,
        duration: float,
        rtol: float,
        atol: Any,
        max_steps: int,
        outcomes: Any,
        elapsed: Any,
    ) -> None:
        fixed = pointer(constants.ctypes.data, np.float64)
        y, f = on_stack(n * LANES, np.float64), on_stack(n * LANES, np.float64)
        argument, by_time = on_stack(n * LANES, np.float64), on_stack(n * LANES, np.float64)
        increments = on_stack(STAGES * n * LANES, np.float64)
        matrix, swaps = on_stack(n * n * LANES, np.float64), on_stack(n * n * LANES, np.float64)
        swapped_rows, own = on_stack(n * n, np.int64), on_stack(columns * LANES + 1, np.float64)
        done, h = on_stack(LANES, np.float64), on_stack(LANES, np.float64)
        most_growth, root_of_error = on_stack(LANES, np.float64), on_stack(LANES, np.float64)
        cells, steps = on_stack(LANES, np.int64), on_stack(LANES, np.int64)
        for lane in range(LANES):
            cells[lane], done[lane], h[lane] = _IDLE, 0.0, 1.0
        for entry in range(n * LANES):
            y[entry] = 1.0
        for entry in range(columns * LANES):
            own[entry] = 1.0

        waiting, busy = first_share * _RUN, 0
        while True:
            for lane in range(LANES):
                if cells[lane] == _IDLE and waiting < len(state):
                    for i in range(n):
                        y[i * LANES + lane] = state[waiting, i]
                    for i in range(columns):
                        own[i * LANES + lane] = inputs[waiting, i]
                    cells[lane], steps[lane] = waiting, 0
                    done[lane], most_growth[lane] = 0.0, MOST_GROWTH
                    busy += 1
                    waiting += 1
                    if waiting % _RUN == 0 and waiting // _RUN % shares == last_share % shares:
                        waiting += (shares - last_share + first_share) * _RUN
            if busy == 0:
                return

            for lane in range(LANES):
                results = shifted(f, lane), shifted(matrix, lane), shifted(by_time, lane)
                t = start_time + done[lane]
                linearise(shifted(y, lane), t, shifted(own, lane), fixed, *results)
            for lane in range(LANES):
                if cells[lane] != _IDLE and steps[lane] == 0:
                    h[lane] = _first_step(shifted(y, lane), shifted(f, lane), rtol, atol, n)
                if cells[lane] != _IDLE and not h[lane] < duration - done[lane]:
                    h[lane] = duration - done[lane]

            count = factor(matrix, h, swaps, swapped_rows, n)
            for stage in range(STAGES):
                if stage:
                    stage_argument(stage, y, increments, argument, n)
                    for lane in range(LANES):
                        t = start_time + done[lane] + NODES[stage] * h[lane]
                        rates(
                            shifted(argument, lane), t, shifted(own, lane), fixed, shifted(f, lane)
                        )
                stage_right_side(stage, f, by_time, h, increments, n)
                solve(matrix, swaps, swapped_rows, count, shifted(increments, stage * n * LANES), n)
            squares = finish(y, increments, argument, rtol, atol, n)
            store(root_of_error, 0, square_root(square_root(square_root(squares))))

            for lane in range(LANES):
                cell, outcome = cells[lane], _GOING
                if cell == _IDLE:
                    continue
                change = SAFETY / root_of_error[lane]
                if not change > MOST_SHRINK:
                    change = MOST_SHRINK
                if done[lane] + h[lane] == done[lane]:
                    t = start_time + done[lane]
                    rates(shifted(y, lane), t, shifted(own, lane), fixed, shifted(f, lane))
                    outcome = _cause_of_stop(shifted(y, lane), shifted(f, lane), n)
                elif root_of_error[lane] <= 1.0:
                    for i in range(n):
                        y[i * LANES + lane] = argument[i * LANES + lane]
                    if h[lane] == duration - done[lane]:
                        outcome = _FINISHED
                    done[lane] += h[lane]
                    h[lane] *= min(change, most_growth[lane])
                    most_growth[lane] = MOST_GROWTH
                else:
                    h[lane] *= change
                    most_growth[lane] = 1.0
                steps[lane] += 1
                if outcome == _GOING and steps[lane] == max_steps:
                    outcome = _TOO_MANY_STEPS
                if outcome != _GOING:
                    for i in range(n):
                        state[cell, i] = y[i * LANES + lane]
                    outcomes[cell], elapsed[cell] = outcome, done[lane]
                    cells[lane] = _IDLE
                    busy -= 1

    return kernel


def advance(
    program: Program, state: torch.Tensor, inputs: torch.Tensor, task: Task
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advance the contiguous (cells, n) `state` in place; return outcomes and elapsed times."""
    cells, species = state.shape
    outcomes, elapsed = np.empty(cells, np.int8), np.empty(cells)
    shares = torch.get_num_threads()
    run_split(
        rodas_cells(program.source, species, inputs.shape[1]),
        shares,
        cells * species**2 * 256,
        shares,
        state.numpy(),
        inputs.numpy(),
        program.constants,
        task.start_time,
        task.duration,
        task.rtol,
        task.atol,
        task.max_steps,
        outcomes,
        elapsed,
    )
    return torch.from_numpy(outcomes), torch.from_numpy(elapsed)
