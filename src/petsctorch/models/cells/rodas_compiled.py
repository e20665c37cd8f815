"""Rodas4 as one Numba kernel: each SIMD lane takes a cell to its end, and then the next cell."""

from typing import Any

import numpy as np
import torch

from petsctorch.codegen.cpu.compiler import Kernel, specialised
from petsctorch.codegen.cpu.lanes import on_stack, pointer, shifted, square_root, store
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.models.cells import rodas_control as control
from petsctorch.models.cells.rodas import NODES, STAGES, Task
from petsctorch.models.cells.rodas_control import GOING, IDLE, Lanes, Limits
from petsctorch.models.cells.rodas_lanes import (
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


@specialised
def rodas_cells(source: str, n: int, columns: int) -> Kernel:
    rates, linearise, _ = compiled_functions(source, LANES)
    begin, plan = control.beginning(), control.planning()
    wants_probe, conclude = control.probing(), control.concluding()
    entries, numbers = n * LANES, control.NUMBERS * LANES

    def kernel(
        first_share: int,
        last_share: int,
        shares: int,
        state: Any,
        inputs: Any,
        constants: Any,
        times: tuple[float, float, float, float],
        longest: Any,
        forced: Any,
        rtol: float,
        atol: Any,
        follows_state: bool,
        max_steps: int,
        outcomes: Any,
        elapsed: Any,
    ) -> None:
        start_time, duration, earliest, latest = times
        fixed = pointer(constants.ctypes.data, np.float64)
        least, bounds = (
            pointer(atol.ctypes.data, np.float64),
            pointer(longest.ctypes.data, np.float64),
        )
        limits = Limits(n, duration, rtol, least, follows_state, max_steps)
        y, argument = on_stack(entries, np.float64), on_stack(entries, np.float64)
        first_f, f = on_stack(entries, np.float64), on_stack(entries, np.float64)
        by_time, increments = on_stack(entries, np.float64), on_stack(STAGES * entries, np.float64)
        matrix, swaps = on_stack(n * entries, np.float64), on_stack(n * entries, np.float64)
        swapped_rows, own = on_stack(n * n, np.int64), on_stack(columns * LANES + 1, np.float64)
        cells = on_stack(LANES, np.int64)
        lanes = Lanes(
            on_stack(numbers, np.float64),
            y,
            first_f,
            matrix,
            by_time,
            argument,
            increments,
            f,
            atol=on_stack(entries, np.float64),
            peak=on_stack(entries, np.float64),
            assumed=on_stack(entries, np.float64),
            trial_y=on_stack(entries, np.float64),
            forced=on_stack(2 * entries, np.float64),
        )
        done = shifted(lanes.numbers, control.DONE * LANES)
        h = shifted(lanes.numbers, control.H * LANES)
        below_zero = shifted(lanes.numbers, control.BELOW_ZERO * LANES)
        for lane in range(LANES):
            cells[lane] = IDLE
            begin(lanes, lane, limits)
        for entry in range(entries):
            y[entry] = 1.0
        for entry in range(columns * LANES):
            own[entry] = 1.0

        waiting, busy = first_share * _RUN, 0
        while True:
            for lane in range(LANES):
                if cells[lane] == IDLE and waiting < len(state):
                    for i in range(n):
                        y[i * LANES + lane] = state[waiting, i]
                    for i in range(columns):
                        own[i * LANES + lane] = inputs[waiting, i]
                    cells[lane] = waiting
                    begin(lanes, lane, limits)
                    for i in range(2 * n if forced.size else 0):
                        lanes.forced[i * LANES + lane] = forced[i // n, waiting, i % n]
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
            plan(lanes, cells, bounds, limits)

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
            squares = finish(y, increments, argument, rtol, lanes.atol, below_zero, n)
            root_of_error = square_root(square_root(square_root(squares)))
            store(lanes.numbers, control.ROOT_OF_ERROR * LANES, root_of_error)

            for lane in range(LANES):
                cell = cells[lane]
                if cell == IDLE:
                    continue
                is_probed = wants_probe(lanes, lane, limits)
                if is_probed:
                    t = min(max(start_time + (done[lane] + h[lane]), earliest), latest)
                    point = shifted(lanes.probe, lane)
                    rates(point, t, shifted(own, lane), fixed, shifted(lanes.probe_f, lane))
                outcome = conclude(lanes, lane, is_probed, limits)
                if outcome != GOING:
                    for i in range(n):
                        state[cell, i] = y[i * LANES + lane]
                    outcomes[cell], elapsed[cell] = outcome, done[lane]
                    cells[lane] = IDLE
                    busy -= 1

    return kernel


def advance(
    program: Program,
    state: torch.Tensor,
    inputs: torch.Tensor,
    task: Task,
    longest: torch.Tensor,
    forced: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advance the contiguous (cells, n) `state` in place; return outcomes and elapsed times.

    `longest`, (cells,), bounds each cell's steps. `forced` has their `forced_terms`, or no cells.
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
        forced.contiguous().numpy(),
        task.rtol,
        task.atol,
        task.follows_state,
        task.max_steps,
        outcomes,
        elapsed,
    )
    return torch.from_numpy(outcomes), torch.from_numpy(elapsed)
