"""Trace a pointwise function and its derivatives into source text for one cell."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch

from petsctorch.models.pointwise import MIXES_CELLS, Inputs, Pointwise, as_columns
from petsctorch.models.tracing.closure import Closure
from petsctorch.models.tracing.recorder import NoExport, Recorder, Untraceable

# Arguments are flat arrays or pointers: n entries, but n² by rows for `jacobian`, and the cell's
# row of `as_columns` for `inputs`.
_SIGNATURES = {
    "rates": "y, t, inputs, constants, f",
    "linearise": "y, t, inputs, constants, f, jacobian, by_time",
    "signals": "y, t, inputs, constants, out",
}
# The Jacobian takes a line for each entry, and Numba minutes for many thousands.
_MAX_SPECIES = 32


@dataclass(frozen=True)
class Program:
    """Source that defines `rates`, `linearise` and `signals`; none of it comes from the user.

    The signals are the terms through which the time can make an event, such as sin t and t > 2.
    """

    source: str
    constants: np.ndarray
    signal_count: int
    signals_differ_by_cell: bool


def _definitions(source: str, stride: int = 1) -> dict[str, Any]:
    names: dict[str, Any] = {"math": math, "np": np, "STRIDE": stride, "__name__": __name__}
    exec(source, names)
    return names


def compiled_functions(source: str, stride: int = 1) -> tuple[Callable[..., None], ...]:
    """Return the three functions for Numba kernels, on a cell's entries `stride` apart."""
    # No reassociation: a user's sum may be ordered to avoid cancellation.
    compile_one = numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True)
    names = _definitions(source, stride)
    return tuple(compile_one(names[name]) for name in _SIGNATURES)


def trace(function: Pointwise, y: torch.Tensor, time: float, inputs: Inputs) -> Program | None:
    """Return the program of `function`, or warn and return None if it must run eagerly.

    `y` and `inputs` are real cells, at least one. Values that the function closes over are read
    now; `Tracer` follows their changes.
    """
    # Two cells show whether one depends on the other.
    pair = [0, -1]
    try:
        with torch.inference_mode(False):
            t = torch.full((2,), time, dtype=torch.float64)
            inputs = {name: value[pair] for name, value in inputs.items()}
            return _record(function, y[pair].to(torch.float64), t, inputs)
    except Untraceable as reason:
        warnings.warn(
            f"the reaction runs eagerly, which is many times slower, because {reason}", stacklevel=3
        )
        return None


class Tracer:
    """Keeps a function's program, and traces it again when it would come out differently."""

    def __init__(self, function: Pointwise, *, compile: bool) -> None:
        self.function, self._compile = function, compile
        self._signature: object = None
        self._program: Program | None = None
        self._closure: Closure | None = None

    def program(
        self, y: torch.Tensor, inputs: Inputs, time: float, other_time: float
    ) -> Program | None:
        """Return the program for cells like these, or None if the function runs eagerly."""
        kinds = [(name, value.shape[1:], value.dtype) for name, value in inputs.items()]
        signature = y.shape[1], y.device, kinds
        if signature != self._signature or (self._closure and self._closure.has_changed()):
            self._signature = self._program = self._closure = None
            if self._compile and y.is_cpu:
                self._program = trace(self.function, y, time, inputs)
            if self._program:
                self._closure = Closure(self.function, y, time, inputs)
            else:
                self.function.require_independent_cells(y, inputs, time, other_time)
            self._signature = signature
        return self._program


def _linearised(
    function: Pointwise, y: torch.Tensor, t: torch.Tensor, inputs: Inputs
) -> tuple[torch.Tensor, ...]:
    """As `Pointwise.linearised`, by the autograd rules that torch.func rests on.

    torch.func itself imports torch's compiler, which costs every rank seconds and tens of MiB.
    """
    variables = y.detach().requires_grad_(), t.detach().requires_grad_()
    with torch.enable_grad():
        rates = function.rates(*variables, inputs)
        # The empty sum keeps a rate that depends on nothing differentiable.
        totals = [rate.sum() + variables[1][:0].sum() for rate in rates.unbind(1)]
    options: dict[str, Any] = {"retain_graph": True, "materialize_grads": True}
    rows = [torch.autograd.grad(total, variables, **options) for total in totals]
    return rates, *(torch.stack(parts, dim=1) for parts in zip(*rows, strict=True))


def _record(function: Pointwise, y: torch.Tensor, t: torch.Tensor, inputs: Inputs) -> Program:
    if y.shape[1] > _MAX_SPECIES:
        raise Untraceable(f"it has {y.shape[1]} species, and at most {_MAX_SPECIES} are compiled")
    recorder = Recorder()
    graph = recorder.graph
    other_cell = graph.input("the other cell")

    def declare(tensor: torch.Tensor, sources: list[str]) -> None:
        nodes = [[graph.input(source) for source in sources], [other_cell] * len(sources)]
        recorder.assign(tensor, torch.tensor(nodes).view(tensor.shape))

    declare(y, [f"y[{species} * STRIDE]" for species in range(y.shape[1])])
    declare(t, ["t"])
    column = 0
    for tensor in inputs.values():
        width = tensor[0].numel()
        declare(tensor, [f"inputs[{column + offset} * STRIDE]" for offset in range(width)])
        column += width

    with NoExport(recorder), recorder:
        results = _linearised(function, y, t, inputs)
    f, jacobian, by_time = (
        {
            f"{name}[{index} * STRIDE]": node
            for index, node in enumerate(recorder.nodes(result)[0].flatten().tolist())
        }
        for name, result in zip(("f", "jacobian", "by_time"), results, strict=True)
    )
    if other_cell in graph.needed_by(f.values()):
        raise ValueError(MIXES_CELLS)
    # An infinite slope, as of √y at 0, would make a step of nothing with no estimated error.
    slopes = {place: graph.finite_or_zero(node) for place, node in (jacobian | by_time).items()}

    varying = graph.beyond_polynomial(f.values(), graph.input("t"))
    signals = {f"out[{index}]": node for index, node in enumerate(varying)}
    own = [recorder.nodes(tensor)[0].flatten() for tensor in (y, *inputs.values())]
    differ_by_cell = not graph.depending_on(torch.cat(own).tolist()).isdisjoint(varying)

    constants: list[float] = []
    lines = []
    for name, assigned in [("rates", f), ("linearise", f | slopes), ("signals", signals)]:
        lines.append(f"def {name}({_SIGNATURES[name]}):")
        lines += [f"    {line}" for line in graph.statements(assigned, constants) or ["pass"]]
    fixed = np.array(constants, dtype=np.float64)
    program = Program("\n".join(lines), fixed, len(signals), differ_by_cell)
    _check(program, function, y, t, inputs)
    return program


def _check(
    program: Program, function: Pointwise, y: torch.Tensor, t: torch.Tensor, inputs: Inputs
) -> None:
    """Catch what tracing cannot see, such as random numbers."""
    expected = function.rates(y, t, inputs).detach().numpy()[1]
    found = np.empty_like(expected)
    arguments = (y.numpy()[1], t.numpy()[1], as_columns(inputs, 2).numpy()[1], program.constants)
    try:
        with np.errstate(all="ignore"):
            _definitions(program.source)["rates"](*arguments, found)
    except (ValueError, ArithmeticError):  # Python raises where compiled code gives NaN.
        return
    # Terms may cancel, so their size, not the result's, sets the rounding error.
    sizes = (np.abs(values) for values in (program.constants, arguments[0]))
    terms = math.prod(size.max(initial=1.0, where=np.isfinite(size)) for size in sizes)
    finite = np.isfinite(found) & np.isfinite(expected)
    if not np.allclose(found[finite], expected[finite], rtol=1e-5, atol=1e-12 * terms):
        raise Untraceable("two calls with the same state gave different values")
