"""`integrate_cells`, as a function that autograd can follow."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from petsctorch.codegen.tracing.closure import Closure
from petsctorch.codegen.tracing.trace import Tensors
from petsctorch.codegen.tracing.weights import Watcher, Weights, described, weights_of
from petsctorch.models.arguments import as_torch, real_tensor
from petsctorch.models.cell_inputs import Inputs, per_cell
from petsctorch.models.cells import eager
from petsctorch.models.cells.course import Course, Piece, pieces, rows_of
from petsctorch.models.cells.gradient import Backward, Cells
from petsctorch.models.cells.integrator import CellIntegrator
from petsctorch.models.cells.reverse import Reverse
from petsctorch.models.cells.reverse_compiled import CompiledReverse
from petsctorch.models.cells.reverse_eager import EagerReverse
from petsctorch.models.cells.tape import STATE
from petsctorch.runtime.gradients import warn_of_no_gradient, warn_user


def integrate_cells(
    rhs: Callable[..., torch.Tensor],
    y0: Any,
    duration: float,
    *,
    rtol: float = 1e-6,
    atol: Any = None,
    parameters: Mapping[str, Any] | None = None,
    start_time: float = 0.0,
    max_step: float | None = None,
    switch_times: Any = None,
    max_steps: int = 100_000,
    memory_budget: int = 1 << 26,
    compile: bool = True,
) -> torch.Tensor:
    """Return the solution of y' = rhs(y) after `duration`, for every cell of `y0`. Not collective.

    Each cell has its own steps of an L-stable Rosenbrock method of order 4, so its result does
    not depend on the other cells. The arithmetic is float64; the result has the dtype of `y0`.
    It has a gradient by `y0`, by the parameters, and by what `rhs` closes over, such as a Module.

    Args:
        rhs: A pure torch function from (..., n) to (..., n). It gets each parameter as a keyword,
            and the time, of shape (...), if it has an argument `t`.
        y0: (..., n), a tensor or an array; it is left unchanged.
        atol: A number, or one for each of the n species. By default it follows each species' own
            size in each cell, so that no result depends on the units.
        parameters: By name, a number or a tensor whose shape starts with the (...) of `y0`.
        max_step: The longest step. Events that last 2% of `duration` are seen without it.
        switch_times: Times at which `rhs` jumps; steps end exactly there.
        max_steps: The limit for one cell between two switches, counting rejected steps.
        memory_budget: Bytes of working memory beyond the result, in either pass.
        compile: Trace `rhs` and its Jacobian into one CPU kernel, where that is possible.

    Raises:
        CellsFailedError: With the failed cells' indices, and the result for all the others.
    """
    integrator = CellIntegrator(
        rhs,
        rtol=rtol,
        atol=atol,
        max_step=max_step,
        switch_times=switch_times,
        max_steps=max_steps,
        memory_budget=memory_budget,
        compile=compile,
    )
    start = as_torch(y0) if hasattr(y0, "dtype") else real_tensor(y0, "y0")
    if start.ndim == 0 or not start.is_floating_point():
        raise ValueError(
            f"y0 must be real floats of shape (..., n), not {start.dtype} of {tuple(start.shape)}"
        )
    y = start.detach().clone(memory_format=torch.contiguous_format)
    given, watcher = dict(parameters or {}), Watcher()
    others = {"duration": duration, "start_time": start_time, "switch_times": switch_times}
    listed = {"y0": y0} | {f"parameter {name!r}": values for name, values in given.items()}
    others |= {f"the list {n}": v for n, v in listed.items() if not isinstance(v, torch.Tensor)}
    warn_of_no_gradient("integrate_cells", others)
    is_wanted = torch.is_grad_enabled()
    with torch.no_grad(), integrator.function.watched_by(watcher if is_wanted else None):
        course = integrator.advance(y, start_time, duration, given)
    if not is_wanted:
        return y

    tensors = {name: _as_given(name, values) for name, values in given.items()}
    call = course and _Call(course, start, tensors, watcher.weights, int(memory_budget))
    arguments = [start, *tensors.values(), *(call.weights if call else ())]
    if not any(map(_is_followed, arguments)):
        return y
    if call:
        call.await_backward()
    # Autograd notices a later write to a tensor, but not to an array.
    own = set(map(id, (y0, *given.values(), *(call.weights if call else ()))))
    kept = (t if id(t) in own and not t.is_inference() else t.clone() for t in arguments)
    return _Integrated.apply(call, [y], *kept)


def _as_given(name: str, values: Any) -> torch.Tensor:
    return as_torch(values) if hasattr(values, "dtype") else real_tensor(values, name)


def _is_followed(tensor: torch.Tensor) -> bool:
    """A tangent counts too, so that autograd can say that there is no forward mode."""
    return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None


class _Call:
    """What the backward pass needs, beside the tensors `y0`, the parameters and the weights."""

    def __init__(
        self,
        course: Course,
        y0: torch.Tensor,
        parameters: Inputs,
        watched: Sequence[torch.Tensor],
        memory_budget: int,
    ) -> None:
        self._course, self._names, self._budget = course, list(parameters), memory_budget
        self.weights = course.mechanism.weights.tensors if course.mechanism else ()
        self._closure: Closure | None = None
        self._is_eager = not course.mechanism or bool(course.mechanism.weights.obstacle)
        if self._is_eager:
            y, self._t, inputs = self._first_cell(y0.detach(), parameters)
            cell = {"": y, **inputs}
            found = weights_of(lambda: self._rates(cell))
            self.weights = tuple({id(each): each for each in (*found, *watched)}.values())
            self._cell = cell

    def _first_cell(
        self, y0: torch.Tensor, parameters: Inputs
    ) -> tuple[torch.Tensor, torch.Tensor, Inputs]:
        y, inputs = rows_of(y0, per_cell(parameters, y0.shape[:-1]), (0,) * (y0.ndim - 1))
        return y, y.new_full((1,), self._course.tasks[0].start_time), inputs

    def _rates(self, cells: Tensors) -> list[torch.Tensor]:
        inputs = dict(cells)
        y = inputs.pop("")
        return [self._course.function.rates(y, self._t.expand(len(y)), inputs)]

    def await_backward(self) -> None:
        if self._is_eager:
            self._closure = Closure(self._rates, self._cell)

    def gradients(
        self, by_result: torch.Tensor, tensors: Sequence[torch.Tensor], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        y0, count = tensors[0].detach(), len(self._names)
        cells, n = tuple(y0.shape[:-1]), y0.shape[-1]
        parameters = dict(zip(self._names, tensors[1:], strict=False))
        inputs = per_cell(parameters, cells)
        names = [name for name, is_wanted in zip(inputs, wanted[1:], strict=False) if is_wanted]
        widths = {name: math.prod(each.shape[len(cells) :]) for name, each in inputs.items()}
        reverse = self._reverse(y0, parameters, widths, names)
        # Half of the budget is the tape's.
        most_steps = max(self._budget // 2 // (8 * (STATE + n + 2)), 1)
        each = 8 * (18 * reverse.width + 4 * sum(widths.values()) + 4 * n * n + 24)
        each += 4 * eager.bytes_per_cell(n) * self._is_eager
        backward = Backward(self._course, reverse, 0 if wanted[0] else n, most_steps)

        by_y0 = torch.zeros_like(y0, memory_format=torch.contiguous_format) if wanted[0] else None
        sums = {name: _Sum(parameters[name], cells) for name in names}
        by_weights = y0.new_zeros(sum(map(torch.numel, self.weights)), dtype=torch.float64)
        doubts, first = _Doubts(cells), 0
        for piece in pieces(cells, max(self._budget // 2 // each, 1)):
            own = Cells(*rows_of(y0, inputs, piece), rows_of(by_result, {}, piece)[0])
            rows = own.y.new_zeros((len(own.y), reverse.width))
            if len(used := own.by_result.any(dim=1).nonzero()[:, 0]):
                found = backward(own.only(used))
                rows[used] = found.cells
                by_weights[: reverse.pooled] += found.pooled
                doubts.note(_JUMPED, first + used[found.has_jumped])
                doubts.note(_INEXACT, first + used[found.is_inexact])
            lengths = [n, *(widths[name] for name in names)]
            of_y0, *of_names, of_weights = rows.split([*lengths, reverse.width - sum(lengths)], 1)
            if by_y0 is not None:
                by_y0[piece] = of_y0.reshape(by_y0[piece].shape)
            for name, values in zip(names, of_names, strict=True):
                sums[name].add(piece, values)
            by_weights[reverse.pooled :] += of_weights.sum(dim=0)
            first += len(rows)
        results = [by_y0, *(sums[name].total if name in sums else None for name in self._names)]
        results += Weights(self.weights).split(by_weights)
        labels = ["y0", *(f"parameter {name!r}" for name in self._names)]
        labels += map(described, tensors[1 + count :])
        doubts.warn(dict(zip(labels, results, strict=True)) if by_result.isfinite().all() else {})
        return results

    def _reverse(
        self, y0: torch.Tensor, parameters: Inputs, widths: dict[str, int], names: list[str]
    ) -> Reverse:
        course = self._course
        if course.mechanism and not self._is_eager:
            owners = [name for name, width in widths.items() for _ in range(width)]
            columns = [at for at, name in enumerate(owners) if name in names]
            return CompiledReverse(course.mechanism, columns)
        if course.mechanism:
            warn_user(
                "the gradient runs eagerly, which is many times slower, because with the weights "
                f"as variables {course.mechanism.weights.obstacle}"
            )
        if self._closure and self._closure.has_changed():
            raise RuntimeError(
                "the backward pass must call the eager reaction again, but it is random, or "
                "something that it closes over has changed; call backward() before the change"
            )
        return EagerReverse(course.function, names, self.weights, self._first_cell(y0, parameters))


class _Sum:
    """Gathers a parameter's gradient from the cells that it was spread over."""

    def __init__(self, parameter: torch.Tensor, cells: tuple[int, ...]) -> None:
        self._parameter, leading = parameter, parameter.shape[: len(cells)]
        count = math.prod(leading)
        self._rows = torch.arange(count, device=parameter.device).view(leading).expand(cells)
        self._sum = parameter.new_zeros((count, parameter.numel() // count), dtype=torch.float64)

    def add(self, piece: Piece, values: torch.Tensor) -> None:
        self._sum.index_add_(0, self._rows[piece].flatten(), values.to(self._sum.device))

    @property
    def total(self) -> torch.Tensor:
        return self._sum.view(self._parameter.shape).to(self._parameter.dtype)


_JUMPED = (
    "a rate jumps as a threshold is crossed, and the gradient leaves out that this moment moves; "
    "smooth the switch, as by torch.sigmoid"
)
_INEXACT = "finer steps did not bring the estimated error below 1%"


class _Doubts:
    """Counts the cells whose gradient cannot be trusted, for one warning of each kind."""

    def __init__(self, cells: tuple[int, ...]) -> None:
        self._cells = cells
        self._found: dict[str, tuple[int, int]] = {}

    def note(self, cause: str, places: torch.Tensor) -> None:
        if len(places):
            count, first = self._found.get(cause, (0, int(places[0])))
            self._found[cause] = count + len(places), first

    def warn(self, gradients: Mapping[str, torch.Tensor | None]) -> None:
        for cause, (count, place) in self._found.items():
            first = tuple(map(int, np.unravel_index(place, self._cells or (1,))))
            warn_user(
                f"the gradient of integrate_cells may be wrong in {count} of "
                f"{math.prod(self._cells)} cells, first in cell "
                f"{first if len(first) > 1 else first[0]}: {cause}"
            )
        if names := [n for n, g in gradients.items() if g is not None and not g.isfinite().all()]:
            warn_user(
                f"the gradient of integrate_cells by {', '.join(names)} is not finite everywhere: "
                "it depends on a slope of the reaction that is not, as of y.sqrt() at 0"
            )


class _Integrated(torch.autograd.Function):
    """Gives the result, which is known already, its gradient."""

    @staticmethod
    def forward(
        context: Any, call: _Call | None, result: list[torch.Tensor], *tensors: torch.Tensor
    ) -> torch.Tensor:
        context.call = call
        context.save_for_backward(*tensors)
        return result.pop()

    @staticmethod
    def backward(context: Any, by_result: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("integrate_cells has no second derivative; leave out create_graph")
        tensors = context.saved_tensors
        if context.call is None:  # No time has passed.
            return None, None, by_result, *map(torch.zeros_like, tensors[1:])
        return None, None, *context.call.gradients(by_result, tensors, context.needs_input_grad[2:])
