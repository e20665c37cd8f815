"""The cells' integrator as one CPU kernel: each lane takes a cell to its end, then the next."""

import numpy as np
import torch

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.emitter import Emitter
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Kind, Value, maximum, minimum, where
from petsctorch.codegen.program import CONSTANTS, Program
from petsctorch.kernels.arguments import address
from petsctorch.kernels.small.cpu_sparse import Pattern, ShiftedSolver
from petsctorch.models.cells.control import GOING, Control, Limits
from petsctorch.models.cells.rodas import RODAS4
from petsctorch.models.cells.task import Task
from petsctorch.models.mechanism import Mechanism

# Stiff cells cluster, so threads take turns at short runs of cells, not one long run each.
_RUN = 64
_IDLE = -1
_LARGEST_UNROLLED = 10
_LARGEST_PAIRED = 16


class _Queue:
    """Hands a thread's cells to idle lanes, and takes their results back."""

    def __init__(self, code: Code, kind: Kind, n: int, columns: int) -> None:
        self._code, self._n, self._columns = code, n, columns
        self._first_share, self._last_share, self._shares, self._count = code.integers(4)
        self._state, self._inputs, self._longest, self._forced, self._elapsed = (
            code.pointer("float64") for _ in range(5)
        )
        self._outcomes = code.pointer("uint8")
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
            self._cells[0] = where(ended, _IDLE, self._cells[0])


@traced
def stiff_cells(
    code: Code, rates: Program, linearised: Program, pattern: Pattern, columns: int
) -> None:
    n = len(pattern)
    code.unrolled = n <= _LARGEST_UNROLLED
    # A small cell's work is one chain, so a second register works while the first waits.
    kind = Kind("float64", Kind.native("float64").width * (2 if n <= _LARGEST_PAIRED else 1))
    queue = _Queue(code, kind, n, columns)
    start_time, earliest, latest, duration, rtol = (code.real() for _ in range(5))
    limits = Limits(duration, rtol, code.pointer("float64"), code.integer() > 0, code.integer())
    lanes, solver = Control(code, kind, pattern, limits), ShiftedSolver(code, pattern, kind)
    inputs, t, f = code.tile(kind, columns), code.tile(kind, 1), code.tile(kind, n)
    increments = code.tile(kind, RODAS4.stages, n)
    for i in code.loop(0, columns):
        inputs[i] = 1
    emit_rates, emit_all = (Emitter(code, each, kind, [CONSTANTS]) for each in (rates, linearised))
    for_rates, for_all = ({CONSTANTS: code.pointer("float64")} for _ in range(2))
    emit_rates.prepare(for_rates)
    emit_all.prepare(for_all)

    def set_time(node: float) -> None:
        elapsed = lanes.done.value + node * lanes.h.value if node else lanes.done.value
        t[0] = minimum(maximum(start_time + elapsed, earliest), latest)

    def rates_at(y: Tile, node: float = 1.0) -> Tile:
        set_time(node)
        emit_rates({**for_rates, "y": y, "t": t, "inputs": inputs, "f": f}, in_line=False)
        return f

    def attempt() -> Tile:
        """Leave the last stage's argument in `lanes.new`, and return its increment."""
        h = lanes.h.value
        per_step = 1 / h
        solver.factor(lanes.jacobian, per_step * (1 / RODAS4.gamma), queue.busy)
        for stage in range(RODAS4.stages):
            k = increments.row(stage)
            for i in code.span(0, n):
                argument, history = lanes.y[i], code.value(0, kind)
                for earlier in range(stage):
                    argument += RODAS4.a[stage][earlier] * increments[earlier, i]
                    history += RODAS4.c[stage][earlier] * increments[earlier, i]
                lanes.new[i], k[i] = argument, history * per_step
            at_stage = rates_at(lanes.new, RODAS4.nodes[stage]) if stage else lanes.f
            for i in code.span(0, n):
                k[i] += at_stage[i]
                if RODAS4.drift[stage] and "t" in linearised.inputs:
                    k[i] += lanes.by_time[i] * (h * RODAS4.drift[stage])
            solver.solve(k)
        return k

    with code.repeat() as steps:
        queue.refill(lanes, inputs)
        steps.break_if(~queue.busy.any())
        set_time(0.0)
        results = {"f": lanes.f, "jacobian": lanes.jacobian, "by_time": lanes.by_time}
        emit_all({**for_all, "y": lanes.y, "t": t, "inputs": inputs, **results})
        lanes.plan(queue.busy)
        queue.retire(lanes, lanes.conclude(attempt(), rates_at, queue.busy))


def advance(
    mechanism: Mechanism,
    state: torch.Tensor,
    inputs: torch.Tensor,
    task: Task,
    longest: torch.Tensor,
    forced: torch.Tensor | None,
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
        *(task.start_time, task.earliest, task.latest, task.duration, task.rtol),
        task.atol.ctypes.data,
        task.follows_state,
        min(task.max_steps, 1 << 53),
        *map(address, (rates.constants, linearised.constants)),
    )
    return outcomes, elapsed
