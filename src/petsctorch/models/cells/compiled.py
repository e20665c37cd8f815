"""The cells' integrator as one CPU kernel: each lane takes a cell to its end, then the next."""

import numpy as np
import torch

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Kind, Value, maximum, minimum, where
from petsctorch.codegen.program import Program
from petsctorch.kernels.arguments import address
from petsctorch.kernels.small.cpu_sparse import Pattern
from petsctorch.models.cells.control import GOING, Control, Limits
from petsctorch.models.cells.stages import Stages, lanes_for
from petsctorch.models.cells.tape import (
    EARLIEST,
    FIRST,
    LATEST,
    LENGTH,
    OFFSET,
    STATE,
    STOP,
    TAKEN,
    TIME,
    Tape,
)
from petsctorch.models.cells.task import Task
from petsctorch.models.mechanism import Mechanism

# Stiff cells cluster, so threads take turns at short runs of cells, not one long run each.
_RUN = 64
_IDLE = -1


class _Queue:
    """Hands a thread's cells to idle lanes, and takes their results back."""

    def __init__(self, code: Code, kind: Kind, n: int, columns: int) -> None:
        self._code, self._n, self._columns = code, n, columns
        self._first_share, self._last_share, self._shares, self._count = code.integers(4)
        self._state, self._inputs, self._longest, self._forced, self._elapsed = (
            code.pointer("float64") for _ in range(5)
        )
        self._outcomes = code.pointer("uint8")
        self._windows, self._rows = code.pointer("int64"), code.pointer("float64")
        self._waiting = code.variable(self._first_share * _RUN)
        self._cells = code.tile(kind.of("int64"), 1)
        self._cells[0] = _IDLE

    @property
    def busy(self) -> Value:
        return self._cells[0].differs(_IDLE)

    def refill(self, lanes: Control, inputs: Tile) -> None:
        code, n, was_idle, width = self._code, self._n, ~self.busy, inputs.kind.width
        with code.when(was_idle & (self._waiting.value < self._count)):
            for lane in code.loop(0, width):
                cell = self._waiting.value
                code.loops[-1].break_if(cell >= self._count)
                code.loops[-1].continue_if(self._cells.pointer[lane].differs(_IDLE))
                self._cells.pointer[lane], lanes.longest.pointer[lane] = cell, self._longest[cell]
                for i in code.loop(0, n):
                    lanes.y.pointer[i * width + lane] = self._state[cell * n + i]
                for i in code.loop(0, self._columns):
                    inputs.pointer[i * width + lane] = self._inputs[cell * self._columns + i]
                for i in code.loop(0, where(self._forced.address.equals(0), 0, 2 * n)):
                    lanes.forced.pointer[i * width + lane] = self._forced[cell * 2 * n + i]
                self._waiting.value = self._following(cell)
            lanes.begin(was_idle)

    def _following(self, cell: Value) -> Value:
        shares, last, following = self._shares, self._last_share, cell + 1
        ends_turn = (following % _RUN).equals(0) & (following // _RUN % shares).equals(
            last % shares
        )
        return following + where(ends_turn, (shares - last + self._first_share) * _RUN, 0)

    def record(self, lanes: Control, start_time: Value, earliest: Value, latest: Value) -> None:
        """Write the steps that are about to be tried. One that fails is overwritten by the next."""
        code, width = self._code, lanes.y.kind.width
        with code.when(self._rows.address.differs(0)):
            times, lengths, taken = start_time + lanes.done.value, lanes.h.value, lanes.taken.value
            for lane in code.loop(0, width):
                code.loops[-1].continue_if(self._cells.pointer[lane].equals(_IDLE))
                window = self._windows + self._cells.pointer[lane] * 4
                step = window[TAKEN] + taken.lane(lane)
                code.loops[-1].continue_if((step < window[FIRST]) | (step >= window[STOP]))
                row = self._rows + (window[OFFSET] + step) * (STATE + self._n)
                row[TIME], row[LENGTH] = times.lane(lane), lengths.lane(lane)
                row[EARLIEST], row[LATEST] = earliest, latest
                for i in code.span(0, self._n):
                    row[STATE + i] = lanes.y.pointer[i * width + lane]

    def retire(self, lanes: Control, outcomes: Value) -> None:
        code, width, ended = self._code, outcomes.kind.width, self.busy & outcomes.differs(GOING)
        with code.when(ended):
            for lane in code.loop(0, width):
                code.loops[-1].continue_if(~ended.lane(lane))
                cell = self._cells.pointer[lane]
                for i in code.loop(0, self._n):
                    self._state[cell * self._n + i] = lanes.y.pointer[i * width + lane]
                self._outcomes[cell] = outcomes.lane(lane)
                self._elapsed[cell] = lanes.done.value.lane(lane)
                with code.when(self._windows.address.differs(0)):
                    self._windows[cell * 4 + TAKEN] += lanes.taken.value.lane(lane)
            self._cells[0] = where(ended, _IDLE, self._cells[0])


@traced
def stiff_cells(
    code: Code, rates: Program, linearised: Program, pattern: Pattern, columns: int
) -> None:
    n = len(pattern)
    kind = lanes_for(code, n)
    queue = _Queue(code, kind, n, columns)
    start_time, earliest, latest, duration, rtol = (code.real() for _ in range(5))
    limits = Limits(duration, rtol, code.pointer("float64"), code.integer() > 0, code.integer())
    stages = Stages(code, kind, (rates, linearised), pattern, columns)
    lanes = Control(code, stages, pattern, limits)

    def time_at(node: float) -> Value:
        elapsed = lanes.done.value + node * lanes.h.value if node else lanes.done.value
        return minimum(maximum(start_time + elapsed, earliest), latest)

    def rates_at_end(y: Tile) -> Tile:
        return stages.rates_at(y, time_at(1.0))

    with code.repeat() as steps:
        queue.refill(lanes, stages.inputs)
        steps.break_if(~queue.busy.any())
        stages.linearise(time_at(0.0))
        lanes.plan(queue.busy)
        queue.record(lanes, start_time, earliest, latest)
        estimate = stages.attempt(lanes.h.value, time_at, queue.busy)
        queue.retire(lanes, lanes.conclude(estimate, rates_at_end, queue.busy))


def advance(
    mechanism: Mechanism,
    state: torch.Tensor,
    inputs: torch.Tensor,
    task: Task,
    longest: torch.Tensor,
    forced: torch.Tensor | None,
    tape: Tape | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advance the contiguous (cells, n) `state` in place; return outcomes and elapsed times.

    `longest`, (cells,), bounds each cell's steps. `forced` has their `forced_terms`, if any.
    """
    cells, species = state.shape
    outcomes, elapsed = torch.from_numpy(np.empty(cells, np.int8)), torch.empty_like(longest)
    forced = None if forced is None else forced.transpose(0, 1).contiguous()
    rates, linearised, shares = mechanism.rates, mechanism.linearised, torch.get_num_threads()
    run_split(
        stiff_cells(rates, linearised, mechanism.pattern, inputs.shape[1]),
        shares,
        cells * species**2 * 256,
        shares,
        cells,
        *map(address, (state, inputs, longest, forced, elapsed, outcomes)),
        *map(address, tape or (None, None)),
        *(task.start_time, task.earliest, task.latest, task.duration, task.rtol),
        task.atol.ctypes.data,
        task.follows_state,
        min(task.max_steps, 1 << 53),
        *map(address, (rates.constants, linearised.constants)),
    )
    return outcomes, elapsed
