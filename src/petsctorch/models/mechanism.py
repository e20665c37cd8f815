"""A reaction as a graph with its derivatives, and the programs that the solvers need of it."""

import warnings
from collections.abc import Collection, Sequence
from functools import cached_property

import torch

from petsctorch.codegen.cellwise import Cellwise, can_run
from petsctorch.codegen.derivatives import Derivatives
from petsctorch.codegen.graph import ZERO
from petsctorch.codegen.notice import compiling
from petsctorch.codegen.program import FLAG, Program
from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.calls import Untraceable
from petsctorch.codegen.tracing.closure import Closure
from petsctorch.codegen.tracing.trace import MOST_NODES, MixesCells, Tensors, Trace, flat, trace
from petsctorch.models import independence
from petsctorch.models.cell_inputs import Inputs
from petsctorch.models.pointwise import MIXES_CELLS, Pointwise

# No keyword can have this name.
_STATE = "the state"


class Mechanism:
    """The rates f(y, t, inputs) of one cell, where `inputs` is its row of `as_columns`.

    Attributes:
        pattern: For each rate, the species that it depends on, and its own.
        weights: What the function closes over that requires a gradient.
        nodes: The graph, and in it the state, the time, the inputs by name, and the rates.
        signal_count: The terms through which the time can make an event, such as sin t and t > 2.
    """

    def __init__(self, traced: Trace) -> None:
        self._graph, inputs = traced.graph, dict(traced.inputs)
        self._y, (self._t,) = flat([inputs.pop(_STATE)]), flat([inputs.pop("t")])
        self._inputs = {"y": self._y, "t": [self._t], "inputs": flat(inputs.values())}
        self._f, self.weights = flat(traced.results), traced.weights
        by_name = {name: flat([nodes]) for name, nodes in inputs.items()}
        self.nodes = self._graph, self._y, self._t, by_name, self._f
        # An infinite slope, as of √y at 0, would make a step of nothing with no estimated error.
        rows = Derivatives(self._graph, finite=True).jacobian(self._f, [*self._y, self._t])
        self._by_time = [row.pop(len(self._y), ZERO) for row in rows]
        self._rows = [dict(sorted(({i: ZERO} | row).items())) for i, row in enumerate(rows)]
        self.pattern = tuple(map(tuple, self._rows))
        self._entries = [node for row in self._rows for node in row.values()]
        if len(self._graph.needed_by(self._f + self._entries)) > MOST_NODES:
            raise Untraceable(f"it and its Jacobian have over {MOST_NODES:,} operations")
        self._signals = self._graph.beyond_polynomial(self._f, self._t)
        self.signal_count = len(self._signals)
        own = self._graph.depending_on(self._y + self._inputs["inputs"])
        self.signals_differ_by_cell = not own.isdisjoint(self._signals)

    @cached_property
    def rates(self) -> Program:
        return Program(self._graph, self._inputs, {"f": self._f})

    @cached_property
    def linearised(self) -> Program:
        """Also gives the entries of `pattern` as `jacobian`, and `by_time`."""
        outputs = {"f": self._f, "jacobian": self._entries, "by_time": self._by_time}
        return Program(self._graph, self._inputs, outputs)

    @cached_property
    def signals(self) -> Cellwise:
        return Cellwise(Program(self._graph, self._inputs, {"out": self._signals}))

    @cached_property
    def adding(self) -> Cellwise:
        """out = before + factor f(v units) / units. It flags rates that are not finite."""
        (factor,), before = self._new_inputs(1), self._new_inputs(len(self._y))
        v, units, f = self._in_units(self._f)
        out = [old + factor / unit * rate for old, unit, rate in zip(before, units, f, strict=True)]
        # Where the state is bad already, the fault lies elsewhere.
        flag = sum(v[1:], v[0]).is_finite() - (sum(v) + sum(f[1:], f[0])).is_finite()
        inputs = {"v": v, "units": units, "before": before, "factor": [factor]}
        return self._cellwise(inputs, {"out": out, FLAG: [flag]})

    @cached_property
    def blocks(self) -> Cellwise:
        """out = diag(diagonal) less the Jacobian of f(v units) / units, by rows."""
        n, diagonal = len(self._y), self._new_inputs(len(self._y))
        v, units, entries = self._in_units(self._entries)
        out = [diagonal[i] * (i == j) for i in range(n) for j in range(n)]
        places = [(i, j) for i, row in enumerate(self.pattern) for j in row]
        for (i, j), entry in zip(places, entries, strict=True):
            out[i * n + j] -= entry if i == j else entry * (units[j] / units[i])
        return self._cellwise({"v": v, "units": units, "diagonal": diagonal}, {"out": out})

    def pullbacks(self, columns: Sequence[int]) -> tuple[Program, Program]:
        """Return programs for the gradients of of_f · f, and of `linearised`'s other outputs.

        Each writes `by_y`, and adds to `before` in `by_others`: by these columns of the inputs, and
        then by the weights. In the first, a slope that is not finite counts as `stand_in`.
        """
        graph, n, variables = self._graph, len(self._y), self._variables(columns)
        (stand_in,), before = self._new_inputs(1), self._new_inputs(len(variables) - n)

        def program(derivatives: Derivatives, results: dict[str, list[int]]) -> Program:
            given = {name: [graph.input() for _ in nodes] for name, nodes in results.items()}
            found = derivatives.transposed(flat(results.values()), flat(given.values()), variables)
            others = [graph.add(old.node, new) for old, new in zip(before, found[n:], strict=True)]
            given |= {"stand_in": [stand_in.node], "before": [old.node for old in before]}
            return Program(graph, self._inputs | given, {"by_others": others, "by_y": found[:n]})

        slopes = {"of_jacobian": self._entries, "of_by_time": self._by_time}
        return (
            program(Derivatives(graph, finite=True, stand_in=stand_in.node), {"of_f": self._f}),
            program(Derivatives(graph, finite=True), slopes),
        )

    def thresholds(self, columns: Sequence[int]) -> tuple[bool, bool]:
        """Say whether such variables move a threshold in the rates, and one that involves t."""
        found = self._graph.thresholds(self._f, self._variables(columns))
        return bool(found), not found.isdisjoint(self._graph.depending_on([self._t]))

    def _variables(self, columns: Sequence[int]) -> list[int]:
        return [*self._y, *(self._inputs["inputs"][at] for at in columns), *self.weights.nodes]

    def _new_inputs(self, count: int) -> list[Term]:
        return [Term(self._graph, self._graph.input()) for _ in range(count)]

    def _in_units(self, nodes: Sequence[int]) -> tuple[list[Term], list[Term], list[Term]]:
        """Return new inputs v and units, and what `nodes` are for y = v units."""
        v, units = self._new_inputs(len(self._y)), self._new_inputs(len(self._y))
        state = {y: (a * b).node for y, a, b in zip(self._y, v, units, strict=True)}
        return v, units, [Term(self._graph, n) for n in self._graph.substituted(nodes, state)]

    def _cellwise(self, inputs: dict[str, list[Term]], outputs: dict[str, list[Term]]) -> Cellwise:
        given, wanted = (
            {name: [term.node for term in terms] for name, terms in arrays.items()}
            for arrays in (inputs, outputs)
        )
        return Cellwise(Program(self._graph, self._inputs | given, wanted))


class Tracer:
    """Keeps a function's mechanism, and traces it again when it would come out differently."""

    def __init__(self, function: Pointwise, *, compile: bool, on_gpu: bool = True) -> None:
        self.function, self._compile, self._on_gpu = function, compile, on_gpu
        self._signature: object = None
        self._mechanism: Mechanism | None = None
        self._closure: Closure | None = None

    def mechanism(
        self,
        y: torch.Tensor,
        inputs: Inputs,
        uniform: Collection[str],
        time: float,
        other_time: float,
    ) -> Mechanism | None:
        """Return the mechanism for cells like these, or None if the function runs eagerly.

        `y` and `inputs` hold one real cell. The `uniform` inputs are the same in all cells.
        """
        kinds = [(name, value.shape[1:], value.dtype) for name, value in inputs.items()]
        signature = y.shape[1], y.device, kinds, sorted(uniform)
        if signature != self._signature or (self._closure and self._closure.has_changed()):
            self._signature = self._mechanism = self._closure = None
            y = y.to(torch.float64)
            cell = {_STATE: y, "t": y.new_full((1,), time), **inputs}
            if self._compile and (can_run(y) if self._on_gpu else y.is_cpu):
                self._mechanism = self._traced(cell, ["t", *uniform])
            if self._mechanism:
                self._closure = Closure(self._call, cell, self.function.source)
            else:
                independence.require_independent_cells(
                    self.function, y, inputs, uniform, time, other_time
                )
            independence.require_any_count(self.function, y, cell["t"], inputs)
            self._signature = signature
        return self._mechanism

    def _call(self, cells: Tensors) -> list[torch.Tensor]:
        inputs = dict(cells)
        return [self.function.rates(inputs.pop(_STATE), inputs.pop("t"), inputs)]

    def _traced(self, cell: Tensors, uniform: Collection[str]) -> Mechanism | None:
        try:
            with compiling("the reaction"):
                return Mechanism(trace(self._call, cell, uniform))
        except MixesCells:
            raise ValueError(MIXES_CELLS) from None
        except Untraceable as reason:
            warnings.warn(
                f"the reaction runs eagerly, which is many times slower, because {reason}",
                stacklevel=3,
            )
            return None
