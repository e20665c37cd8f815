"""Rodas4 as one Numba kernel: each SIMD lane takes a cell to its end, and then the next cell."""

import math
from typing import Any

import numpy as np
import torch

from petsctorch.kernels._cpu.compiler import Kernel, specialised
from petsctorch.kernels._cpu.lanes import on_stack, pointer, shifted, square_root, store
from petsctorch.kernels._cpu.threads import run_split
from petsctorch.models import rodas_control as control
from petsctorch.models.rodas import MOST_GROWTH, MOST_SHRINK, NODES, SAFETY, STAGES, Outcome, Task
from petsctorch.models.rodas_lanes import (
    LANES,
    factor,
    finish,
    follow_state,
    solve,
    stage_argument,
    stage_right_side,
)
from petsctorch.models.stepping.schedule import FINEST_STEP, MOST_FINE_STEPS
from petsctorch.models.tracing.program import Program, compiled_functions

# Stiff cells cluster, so threads take turns at short runs of cells, not one long run each.
_RUN = 64
_FINISHED, _NOT_FINITE, _STEP_TOO_SMALL, _TOO_MANY_STEPS = map(int, Outcome)
_GOING, _IDLE = -1, -1


@specialised
def rodas_cells(source: str, n: int, columns: int) -> Kernel:
    rates, linearise, _ = compiled_functions(source, LANES)
    entries = n * LANES

    def kernel(
        first_share: int,
        last_share: int,
        shares: int,
        state: Any,
        inputs: Any,
        constants: Any,
        times: tuple[float, float, float, float],
        longest: Any,
        rtol: float,
        least_atol: Any,
        follows_state: bool,
        max_steps: int,
        outcomes: Any,
        elapsed: Any,
    ) -> None:
        start_time, duration, earliest, latest = times
        fixed = pointer(constants.ctypes.data, np.float64)
        y, first_f = on_stack(entries, np.float64), on_stack(entries, np.float64)
        argument, f = on_stack(entries, np.float64), on_stack(entries, np.float64)
        by_time, atol = on_stack(entries, np.float64), on_stack(entries, np.float64)
        increments = on_stack(STAGES * entries, np.float64)
        matrix, swaps = on_stack(n * entries, np.float64), on_stack(n * entries, np.float64)
        swapped_rows, own = on_stack(n * n, np.int64), on_stack(columns * LANES + 1, np.float64)
        done, done_low = on_stack(LANES, np.float64), on_stack(LANES, np.float64)
        h, most_growth = on_stack(LANES, np.float64), on_stack(LANES, np.float64)
        root_of_error, below_zero = on_stack(LANES, np.float64), on_stack(LANES, np.float64)
        cells, steps = on_stack(LANES, np.int64), on_stack(LANES, np.int64)
        fine_steps = on_stack(LANES, np.int64)
        # A trial step that gave species their sizes: where it began, its length and what is left.
        peak, assumed = on_stack(entries, np.float64), on_stack(entries, np.float64)
        trial_y, trial_done = on_stack(entries, np.float64), on_stack(2 * LANES, np.float64)
        trial_h, trial_left = on_stack(LANES, np.float64), on_stack(LANES, np.float64)
        for lane in range(LANES):
            cells[lane], done[lane], h[lane] = _IDLE, 0.0, 1.0
        for entry in range(entries):
            y[entry], atol[entry] = 1.0, least_atol[entry // LANES]
            peak[entry] = assumed[entry] = 0.0
        for entry in range(columns * LANES):
            own[entry] = 1.0

        waiting, busy = first_share * _RUN, 0
        while True:
            for lane in range(LANES):
                if cells[lane] == _IDLE and waiting < len(state):
                    for i in range(n):
                        y[i * LANES + lane] = state[waiting, i]
                        peak[i * LANES + lane] = assumed[i * LANES + lane] = 0.0
                    for i in range(columns):
                        own[i * LANES + lane] = inputs[waiting, i]
                    cells[lane], steps[lane], fine_steps[lane] = waiting, 0, 0
                    done[lane] = done_low[lane] = trial_h[lane] = 0.0
                    most_growth[lane] = MOST_GROWTH
                    busy += 1
                    waiting += 1
                    if waiting % _RUN == 0 and waiting // _RUN % shares == last_share % shares:
                        waiting += (shares - last_share + first_share) * _RUN
            if busy == 0:
                return

            for lane in range(LANES):
                results = shifted(first_f, lane), shifted(matrix, lane), shifted(by_time, lane)
                t = min(max(start_time + done[lane], earliest), latest)
                linearise(shifted(y, lane), t, shifted(own, lane), fixed, *results)
            for lane in range(LANES):
                if cells[lane] == _IDLE:
                    continue
                if steps[lane] == 0:
                    now = shifted(y, lane), shifted(first_f, lane)
                    if follows_state:
                        slopes = shifted(matrix, lane), shifted(by_time, lane)
                        h[lane] = control.first_step_by_rates(*now, *slopes, n)
                    else:
                        h[lane] = control.first_step(*now, rtol, least_atol, n)
                limit = min(duration - done[lane], longest[cells[lane]])
                if not h[lane] < limit:
                    h[lane] = limit
            if follows_state:
                for entry in range(entries):
                    atol[entry] = least_atol[entry // LANES]
                follow_state(y, matrix, h, peak, assumed, rtol, atol, n)

            count = factor(matrix, h, swaps, swapped_rows, n)
            for stage in range(STAGES):
                if stage:
                    stage_argument(stage, y, increments, argument, n)
                    for lane in range(LANES):
                        t = start_time + (done[lane] + NODES[stage] * h[lane])
                        t = min(max(t, earliest), latest)
                        rates(
                            shifted(argument, lane), t, shifted(own, lane), fixed, shifted(f, lane)
                        )
                stage_right_side(stage, f if stage else first_f, by_time, h, increments, n)
                solve(matrix, swaps, swapped_rows, count, shifted(increments, stage * entries), n)
            squares = finish(y, increments, argument, rtol, atol, below_zero, n)
            store(root_of_error, 0, square_root(square_root(square_root(squares))))

            for lane in range(LANES):
                cell, outcome, step = cells[lane], _GOING, h[lane]
                if cell == _IDLE:
                    continue
                old, new, sizes = shifted(y, lane), shifted(argument, lane), shifted(assumed, lane)
                allowed, old_f = shifted(atol, lane), shifted(first_f, lane)
                accepted, change = root_of_error[lane] <= 1.0, SAFETY / root_of_error[lane]
                if accepted:
                    needs_a_look = below_zero[lane] > 0.0
                elif root_of_error[lane] < math.inf:
                    needs_a_look = follows_state
                else:
                    needs_a_look = follows_state and control.are_finite(new, new, n)
                    if not needs_a_look:
                        control.use_up_traces(old, old_f, step, allowed, n)
                if needs_a_look and (
                    accepted or control.has_appeared(old, new, sizes, rtol, allowed, n)
                ):
                    point, new_f = shifted(increments, lane), shifted(f, lane)
                    control.stop_at_zero(old if accepted else new, new, point, n)
                    t = min(max(start_time + (done[lane] + step), earliest), latest)
                    rates(point, t, shifted(own, lane), fixed, new_f)
                    if accepted:
                        share = control.share_before_zero(old, new, new_f, allowed, n)
                        if share < 1.0:
                            accepted, change = False, share
                    elif (
                        control.assume_sizes(old, new, new_f, step, sizes, rtol, allowed, n)
                        and trial_h[lane] == 0.0
                    ):
                        control.copy(old, shifted(trial_y, lane), n)
                        trial_done[2 * lane], trial_done[2 * lane + 1] = done[lane], done_low[lane]
                        trial_h[lane] = trial_left[lane] = step
                if not change > MOST_SHRINK:
                    change = MOST_SHRINK

                is_last = step == duration - done[lane]
                fine_steps[lane] = fine_steps[lane] + 1 if done[lane] + step == done[lane] else 0
                if not is_last and (
                    step <= FINEST_STEP * done[lane] or fine_steps[lane] > MOST_FINE_STEPS
                ):
                    outcome = _STEP_TOO_SMALL if control.are_finite(old, old_f, n) else _NOT_FINITE
                elif accepted:
                    for i in range(n):
                        old[i * LANES] = new[i * LANES]
                    done[lane], done_low[lane] = control.advanced(done[lane], done_low[lane], step)
                    h[lane] *= min(change, most_growth[lane])
                    most_growth[lane] = MOST_GROWTH
                    if is_last or done[lane] >= duration:
                        outcome = _FINISHED
                    if trial_h[lane] > 0.0:
                        trial_left[lane] -= step
                        if trial_left[lane] > 0.0 and outcome == _GOING:
                            pass
                        elif control.confirm_sizes(old, sizes, n):
                            trial_h[lane] = 0.0
                        else:
                            control.copy(shifted(trial_y, lane), old, n)
                            done[lane] = trial_done[2 * lane]
                            done_low[lane] = trial_done[2 * lane + 1]
                            trial_left[lane], outcome = trial_h[lane], _GOING
                            h[lane] = MOST_SHRINK * trial_h[lane]
                else:
                    h[lane] *= change
                    most_growth[lane] = 1.0
                steps[lane] += 1
                if outcome == _GOING and steps[lane] == max_steps:
                    outcome = _TOO_MANY_STEPS
                if outcome != _GOING:
                    for i in range(n):
                        state[cell, i] = old[i * LANES]
                    outcomes[cell], elapsed[cell] = outcome, done[lane]
                    cells[lane] = _IDLE
                    busy -= 1

    return kernel


def advance(
    program: Program, state: torch.Tensor, inputs: torch.Tensor, task: Task, longest: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advance the contiguous (cells, n) `state` in place; return outcomes and elapsed times.

    `longest`, (cells,), bounds each cell's steps.
    """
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
        (task.start_time, task.duration, task.earliest, task.latest),
        longest.numpy(),
        task.rtol,
        task.atol,
        task.follows_state,
        task.max_steps,
        outcomes,
        elapsed,
    )
    return torch.from_numpy(outcomes), torch.from_numpy(elapsed)
