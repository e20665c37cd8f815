"""The stages of one Rosenbrock step in the CPU's language, with a cell in each lane."""

from collections.abc import Callable

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.emitter import Emitter
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Kind, Value
from petsctorch.codegen.program import CONSTANTS, Program
from petsctorch.kernels.small.cpu_sparse import Pattern, ShiftedSolver
from petsctorch.models.cells.rodas import RODAS4

_LARGEST_UNROLLED = 10
_LARGEST_PAIRED = 16


def lanes_for(code: Code, species: int) -> Kind:
    """Return the kind of the vectors for cells of this size, and choose whether spans unroll."""
    code.unrolled = species <= _LARGEST_UNROLLED
    # A small cell's work is one chain, so a second register works while the first waits.
    return Kind("float64", Kind.native("float64").width * (2 if species <= _LARGEST_PAIRED else 1))


class Stages:
    """Takes the constants of `rates` and `linearised` as the kernel's next two arguments.

    Attributes:
        y, inputs: What the caller fills.
        f, jacobian, by_time: What `linearise` leaves.
        new, increments, solver: What `attempt` leaves; `new` is the last stage's argument.
    """

    def __init__(
        self,
        code: Code,
        kind: Kind,
        programs: tuple[Program, Program],
        pattern: Pattern,
        columns: int,
    ) -> None:
        self._code, self.kind, self._n = code, kind, (n := len(pattern))
        self.y, self.f, self.by_time, self.new, self._f = (code.tile(kind, n) for _ in range(5))
        self.jacobian = code.tile(kind, sum(map(len, pattern)))
        self.inputs, self._t = code.tile(kind, columns), code.tile(kind, 1)
        self.increments = code.tile(kind, RODAS4.stages, n)
        self.solver = ShiftedSolver(code, pattern, kind)
        for i in code.loop(0, columns):
            self.inputs[i] = 1
        self._takes_time = "t" in programs[1].inputs
        self._rates, self._linearised = (self.emitter(each) for each in programs)

    def emitter(self, program: Program) -> Callable[..., None]:
        """Return what writes a program at (y, time); its constants are the next argument."""
        emit = Emitter(self._code, program, self.kind, [CONSTANTS])
        shared = {CONSTANTS: self._code.pointer("float64")}
        emit.prepare(shared)

        def write(y: Tile, time: Value, *, in_line: bool = False, **others: Tile) -> None:
            self._t[0] = time
            emit({**shared, "y": y, "t": self._t, "inputs": self.inputs, **others}, in_line=in_line)

        return write

    def rates_at(self, y: Tile, time: Value) -> Tile:
        self._rates(y, time, f=self._f)
        return self._f

    def linearise(self, time: Value) -> None:
        results = {"f": self.f, "jacobian": self.jacobian, "by_time": self.by_time}
        self._linearised(self.y, time, in_line=True, **results)

    def attempt(self, h: Value, time_at: Callable[[float], Value], busy: Value) -> Tile:
        """Return the last increment. `time_at` gives the time at a share of the step."""
        code, increments, per_step = self._code, self.increments, 1 / h
        self.solver.factor(self.jacobian, per_step * (1 / RODAS4.gamma), busy)
        for stage in range(RODAS4.stages):
            k = increments.row(stage)
            for i in code.span(0, self._n):
                argument, history = self.y[i], code.value(0, self.kind)
                for earlier in range(stage):
                    argument += RODAS4.a[stage][earlier] * increments[earlier, i]
                    history += RODAS4.c[stage][earlier] * increments[earlier, i]
                self.new[i], k[i] = argument, history * per_step
            at_stage = self.rates_at(self.new, time_at(RODAS4.nodes[stage])) if stage else self.f
            for i in code.span(0, self._n):
                k[i] += at_stage[i]
                if RODAS4.drift[stage] and self._takes_time:
                    k[i] += self.by_time[i] * (h * RODAS4.drift[stage])
            self.solver.solve(k)
        return k
