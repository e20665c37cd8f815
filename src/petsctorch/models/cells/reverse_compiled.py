"""The cells' steps undone in one CPU kernel; `reverse` has the formulas."""

from collections.abc import Sequence

import torch

from petsctorch.codegen.cellwise import Cellwise
from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Value, maximum, minimum, where
from petsctorch.codegen.program import Program
from petsctorch.kernels.arguments import address
from petsctorch.kernels.small.cpu_sparse import Pattern, rows_of
from petsctorch.models.cell_inputs import Inputs, as_columns
from petsctorch.models.cells.reverse import ERROR, FADED, SIZE, VALUE, Gradient, uneven
from petsctorch.models.cells.rodas import RODAS4
from petsctorch.models.cells.stages import Stages, lanes_for
from petsctorch.models.cells.tape import EARLIEST, LATEST, LENGTH, STATE, TIME, Tape
from petsctorch.models.mechanism import Mechanism


class _Step:
    """Undoes the step that `stages` holds.

    Attributes:
        sums: (3, m), the lanes' rows of a `Gradient`.
        stand_in: What a slope that is not finite counts as.
    """

    def __init__(
        self, code: Code, stages: Stages, programs: tuple[Program, Program], pattern: Pattern
    ) -> None:
        self._code, self._stages, self._pattern = code, stages, pattern
        kind, n, count = stages.kind, len(pattern), RODAS4.stages
        self._n, self.width = n, n + programs[0].outputs["by_others"]
        self._pullback, self._curvature = map(stages.emitter, programs)
        self.sums, self._changes = code.tile(kind, 3, self.width), code.tile(kind, 3, self.width)
        self._of_increments, self.stand_in = code.tile(kind, count, n), code.tile(kind, 1)
        self._u, self._v, self._argument, self._of_time = (code.tile(kind, n) for _ in range(4))
        self._of_jacobian = code.tile(kind, sum(map(len, pattern)))
        self._a, self._c = (
            code.table([x for row in rows for x in (*row, *[0] * count)[:count]], "float64")
            for rows in (RODAS4.a, RODAS4.c)
        )

    def undo(self, h: Value, times: Tile, busy: Value) -> None:
        """`times` has each stage's."""
        code, n, sums, changes = self._code, self._n, self.sums, self._changes
        for part in code.loop(0, 3):
            for j in code.loop(0, self.width):
                changes[part, j] = 0
        for part in code.loop(VALUE, ERROR + 1):
            for i in code.span(0, n):
                changes[part, i] = own = sums[part, i]
                for stage, weight in enumerate(RODAS4.a[-1]):
                    self._of_increments[stage, i] = weight * own
                estimated = where(part.equals(ERROR), sums[VALUE, i], 0)
                self._of_increments[RODAS4.stages - 1, i] = own + estimated
            self._through_stages(changes.row(part), h, times)
        scales = code.table(uneven(n), "float64")
        for i in code.span(0, n):
            self._u[i] = sums[VALUE, i] * scales[i]
        self._stages.solver.solve(self._u, transposed=True)
        self._pull(self._stages.y, times[0], changes.row(SIZE))
        self._add_up(busy)

    def _through_stages(self, change: Tile, h: Value, times: Tile) -> None:
        code, n, stages, u, v = self._code, self._n, self._stages, self._u, self._v
        drift, per_step = code.table(RODAS4.drift, "float64"), 1 / h
        for entry in code.loop(0, sum(map(len, self._pattern))):
            self._of_jacobian[entry] = 0
        for i in code.span(0, n):
            self._of_time[i] = 0
        for stage in code.loop(RODAS4.stages - 1, -1, -1):
            a, c = self._a + stage * RODAS4.stages, self._c + stage * RODAS4.stages
            for i in code.span(0, n):
                u[i], self._argument[i] = self._of_increments[stage, i], stages.y[i]
            stages.solver.solve(u, transposed=True)
            for earlier in code.loop(0, stage):
                for i in code.span(0, n):
                    self._argument[i] += a[earlier] * stages.increments[earlier, i]
            self._pull(self._argument, times[stage], change)
            for earlier in code.loop(0, stage):
                from_u = c[earlier] * per_step
                for i in code.span(0, n):
                    self._of_increments[earlier, i] += a[earlier] * v[i] + from_u * u[i]
            rows = rows_of(code, self._pattern)
            for i in rows.each():
                self._of_time[i] += drift[stage] * h * u[i]
                for place, j in rows.entries(i):
                    self._of_jacobian[place] += u[i] * stages.increments[stage, j]
        weights = {"of_jacobian": self._of_jacobian, "of_by_time": self._of_time}
        self._curvature(stages.y, times[0], **weights, **self._outputs(change))
        for i in code.span(0, n):
            change[i] += v[i]

    def _pull(self, y: Tile, time: Value, change: Tile) -> None:
        """Add the gradient of u · f to `change`, and leave its part by y in v."""
        self._pullback(y, time, of_f=self._u, stand_in=self.stand_in, **self._outputs(change))
        for i in self._code.span(0, self._n):
            change[i] += self._v[i]

    def _outputs(self, change: Tile) -> dict[str, Tile]:
        others = Tile(change.pointer + change.offset(self._n), change.kind)
        return {"by_y": self._v, "before": others, "by_others": others}

    def _add_up(self, busy: Value) -> None:
        code, sums, changes = self._code, self.sums, self._changes
        for i in code.loop(0, self._n):
            size = maximum(FADED * abs(sums[VALUE, i]), abs(changes[SIZE, i]))
            sums[SIZE, i] = where(busy, maximum(sums[SIZE, i], size), sums[SIZE, i])
            for part in (VALUE, ERROR):
                sums[part, i] = where(busy, changes[part, i], sums[part, i])
        for j in code.loop(self._n, self.width):
            sums[SIZE, j] += where(busy, abs(changes[VALUE, j]) + abs(changes[SIZE, j]), 0)
            for part in (VALUE, ERROR):
                sums[part, j] += where(busy, changes[part, j], 0)


@traced
def stiff_cells_undone(
    code: Code, programs: tuple[Program, ...], pattern: Pattern, columns: int
) -> None:
    """A vector of cells, in the given order, goes back until the one with most steps is done."""
    n = len(pattern)
    kind = lanes_for(code, n)
    first_share, last_share, shares, count = code.integers(4)
    order, starts, lengths = (code.pointer("int64") for _ in range(3))
    rows, ends, inputs, gradient = (code.pointer("float64") for _ in range(4))
    stand_in = code.real()
    stages = Stages(code, kind, (programs[0], programs[1]), pattern, columns)
    step = _Step(code, stages, (programs[2], programs[3]), pattern)
    later, times, sums = code.tile(kind, n), code.tile(kind, RODAS4.stages), step.sums.row(0)
    step.stand_in[0], entries = stand_in, 3 * step.width

    for vector in code.loop(0, (count + kind.width - 1) // kind.width):
        code.loops[-1].continue_if(
            (vector % shares < first_share) | (vector % shares >= last_share)
        )
        # Spare lanes repeat the last cell.
        cell = order[minimum(code.lane_numbers(kind.width) + vector * kind.width, count - 1)]
        start, left = starts[cell], code.variable(lengths[cell])
        for tile, source, length in (
            (stages.inputs, inputs, columns),
            (later, ends, n),
            (sums, gradient, entries),
        ):
            for i in code.loop(0, length):
                tile[i] = source[cell * length + i]
        with code.repeat() as steps:
            busy = left.value > 0
            steps.break_if(~busy.any())
            left.value = maximum(left.value - 1, 0)
            row = (start + left.value) * (STATE + n)
            time, h, earliest, latest = (rows[row + at] for at in (TIME, LENGTH, EARLIEST, LATEST))
            for i in code.loop(0, n):
                stages.y[i] = y = rows[row + (STATE + i)]
                is_used_up = (y > 0) & later[i].equals(0) & stand_in.equals(stand_in)
                for part in (VALUE, ERROR):
                    step.sums[part, i] = where(is_used_up, 0, step.sums[part, i])
                later[i] = y
            for stage, node in enumerate(RODAS4.nodes):
                times[stage] = minimum(maximum(time + node * h, earliest), latest)
            stages.linearise(times[0])
            stages.attempt(h, lambda node: times[RODAS4.nodes.index(node)], busy)
            step.undo(h, times, busy)
        for i in code.loop(0, entries):
            gradient[cell * entries + i] = sums[i]


class CompiledReverse:
    """A `Reverse`, by the state, these `columns` of the inputs and the mechanism's weights."""

    pooled, takes_stand_in = 0, True

    def __init__(self, mechanism: Mechanism, columns: Sequence[int]) -> None:
        self._pattern, self._rates = mechanism.pattern, Cellwise(mechanism.rates)
        self._programs = mechanism.rates, mechanism.linearised, *mechanism.pullbacks(columns)
        self.width = len(self._pattern) + len(columns) + len(mechanism.weights.nodes)
        self.can_jump, self.can_jump_in_time = mechanism.thresholds(columns)

    def rates(self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        y, f = y.contiguous(), y.new_empty(y.shape)
        arrays = {"y": y, "t": t[:, None].contiguous(), "inputs": as_columns(inputs, y), "f": f}
        self._rates(len(y), arrays)
        return f

    def sweep(
        self, tape: Tape, ends: torch.Tensor, inputs: Inputs, gradient: Gradient, stand_in: float
    ) -> None:
        ends, lengths, shares = ends.contiguous(), tape.lengths, torch.get_num_threads()
        columns = as_columns(inputs, ends)
        arrays = lengths.argsort(), tape.starts, lengths, tape.rows, ends, columns, gradient.cells
        run_split(
            stiff_cells_undone(self._programs, self._pattern, columns.shape[1]),
            shares,
            len(tape.rows) * self.width * 256,
            shares,
            len(ends),
            *map(address, arrays),
            stand_in,
            *(address(program.constants) for program in self._programs),
        )
