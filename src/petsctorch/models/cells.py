"""Advance many independent stiff systems together."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from petsctorch.models import rodas_compiled, rodas_eager
from petsctorch.models.arguments import as_torch, finite_number, positive_number, real_tensor
from petsctorch.models.pointwise import Inputs, Pointwise, as_columns, per_cell
from petsctorch.models.rodas import Outcome, Task
from petsctorch.models.tracing.program import Program, trace
from petsctorch.runtime.threads import limit_torch_threads

_CAUSES = {
    Outcome.NOT_FINITE: "its state or its rates are not finite",
    Outcome.STEP_TOO_SMALL: "its step fell below the precision of the time",
    Outcome.TOO_MANY_STEPS: "it used up max_steps",
}


class CellsFailedError(ArithmeticError):
    """Some cells did not reach the end; all the others did.

    Attributes:
        indices: (failed, batch axes) int64, the place of each failed cell.
        times: (failed,), the time that each reached.
        y: The whole result, in which a failed cell holds its last good state.
    """

    def __init__(
        self, message: str, indices: torch.Tensor, times: torch.Tensor, y: torch.Tensor
    ) -> None:
        super().__init__(message)
        self.indices, self.times, self.y = indices, times, y

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.indices, self.times, self.y)


def _pieces(cells: tuple[int, ...], most: int) -> Iterator[tuple[int | slice, ...]]:
    """Yield, in order, indices that cut a batch into boxes of at most `most` cells."""
    inner = math.prod(cells[1:])
    if not cells:
        yield ()
    elif inner <= most:
        yield from ((slice(at, at + most // inner),) for at in range(0, cells[0], most // inner))
    else:
        yield from ((at, *rest) for at in range(cells[0]) for rest in _pieces(cells[1:], most))


class CellIntegrator:
    """`integrate_cells` with the reaction traced once, for callers that advance many times."""

    def __init__(
        self,
        rhs: Callable[..., torch.Tensor],
        *,
        rtol: float = 1e-6,
        atol: Any = 1e-9,
        max_steps: int = 100_000,
        memory_budget: int = 1 << 26,
        compile: bool = True,
    ) -> None:
        limit_torch_threads()
        self.function = Pointwise(rhs)
        self._rtol = positive_number("rtol", rtol, or_zero=True)
        self._atol = real_tensor(atol, "atol").cpu().numpy()
        if not (np.isfinite(self._atol) & (self._atol > 0)).all():
            raise ValueError(f"atol must be positive, not {atol}")
        self._max_steps = math.ceil(positive_number("max_steps", max_steps))
        self._memory_budget = int(positive_number("memory_budget", memory_budget))
        self._compile, self._is_prepared = compile, False
        self._program: Program | None = None

    def advance(
        self,
        y: torch.Tensor,
        start_time: float,
        duration: float,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        """Advance `y`, of shape (..., n) and any strides, in place."""
        cells, species = tuple(y.shape[:-1]), y.shape[-1]
        if self._atol.shape not in ((), (species,)):
            raise ValueError(f"atol has shape {self._atol.shape}, but there are {species} species")
        task = Task(
            finite_number("start_time", start_time),
            positive_number("duration", duration, or_zero=True),
            self._rtol,
            np.full(species, self._atol),
            self._max_steps,
        )
        inputs = per_cell(parameters, cells)
        if y.numel() == 0 or task.duration == 0:
            return
        if not self._is_prepared:
            self._prepare(y, inputs, task)

        failures, first = [], 0
        for piece in _pieces(cells, self._cells_per_piece(y, inputs)):
            part = y[piece]
            count = part.numel() // species
            state = part.reshape(count, species).to(torch.float64).contiguous()
            own = {
                name: tensor[piece].reshape(count, *tensor.shape[len(cells) :]).to(y.device)
                for name, tensor in inputs.items()
            }
            if self._program:
                results = rodas_compiled.advance(self._program, state, as_columns(own, count), task)
            else:
                with torch.no_grad():
                    results = rodas_eager.advance(self.function, state, own, task)
            part.copy_(state.view(part.shape))
            outcomes, elapsed = results
            if len(failed := outcomes.nonzero()[:, 0]):
                failures.append((failed + first, outcomes[failed], elapsed[failed]))
            first += count
        if failures:
            places, outcomes, elapsed = (
                torch.cat(rows).cpu() for rows in zip(*failures, strict=True)
            )
            raise _failure(places, Outcome(int(outcomes[0])), task.start_time + elapsed, y)

    def _prepare(self, y: torch.Tensor, inputs: Inputs, task: Task) -> None:
        first_cell = (0,) * (y.ndim - 1)
        y, own = y[first_cell][None], {name: v[first_cell][None] for name, v in inputs.items()}
        if self._compile and y.is_cpu:
            self._program = trace(self.function, y, task.start_time, own)
        if not self._program:
            later = task.start_time + 0.618 * task.duration  # No simple share of a period.
            self.function.require_independent_cells(y, own, task.start_time, later)
        self._is_prepared = True

    def _cells_per_piece(self, y: torch.Tensor, inputs: Inputs) -> int:
        species = y.shape[-1]
        columns = sum(math.prod(tensor.shape[y.ndim - 1 :]) for tensor in inputs.values())
        working = 16 * (species + 1) if self._program else rodas_eager.bytes_per_cell(species)
        each = working + 24 * columns
        if each > self._memory_budget:
            raise ValueError(f"memory_budget is {self._memory_budget}, but one cell takes {each}")
        return self._memory_budget // each


def _failure(
    places: torch.Tensor, cause: Outcome, times: torch.Tensor, y: torch.Tensor
) -> CellsFailedError:
    cells = y.shape[:-1]
    indices = torch.from_numpy(np.stack(np.unravel_index(places.numpy(), cells or (1,)), axis=1))
    first = tuple(indices[0].tolist())
    message = (
        f"{len(places)} of {math.prod(cells)} cells failed; the first, cell "
        f"{first if len(first) > 1 else first[0]}, stopped at t = {times[0]:g}: {_CAUSES[cause]}"
    )
    return CellsFailedError(message, indices, times, y)


def integrate_cells(
    rhs: Callable[..., torch.Tensor],
    y0: Any,
    duration: float,
    *,
    rtol: float = 1e-6,
    atol: Any = 1e-9,
    parameters: Mapping[str, Any] | None = None,
    start_time: float = 0.0,
    max_steps: int = 100_000,
    memory_budget: int = 1 << 26,
    compile: bool = True,
) -> torch.Tensor:
    """Return the solution of y' = rhs(y) after `duration`, for every cell of `y0`. Not collective.

    Each cell has its own steps of an L-stable Rosenbrock method of order 4, so its result does
    not depend on the other cells. The arithmetic is float64; the result has the dtype of `y0`.

    Args:
        rhs: A pure torch function from (..., n) to (..., n). It gets each parameter as a keyword,
            and the time, of shape (...), if it has an argument `t`.
        y0: (..., n), a tensor or an array; it is left unchanged.
        atol: A number, or one for each of the n species.
        parameters: By name, a number or a tensor whose shape starts with the (...) of `y0`.
        max_steps: The limit for one cell, counting rejected steps.
        memory_budget: Bytes of working memory beyond the result.
        compile: Trace `rhs` and its Jacobian into one CPU kernel, where that is possible.

    Raises:
        CellsFailedError: With the failed cells' indices, and the result for all the others.
    """
    integrator = CellIntegrator(
        rhs, rtol=rtol, atol=atol, max_steps=max_steps, memory_budget=memory_budget, compile=compile
    )
    start = as_torch(y0) if hasattr(y0, "dtype") else real_tensor(y0, "y0")
    if start.ndim == 0 or not start.is_floating_point():
        raise ValueError(
            f"y0 must be real floats of shape (..., n), not {start.dtype} of {tuple(start.shape)}"
        )
    if start.requires_grad and torch.is_grad_enabled():
        raise ValueError("integrate_cells has no gradient; pass y0.detach()")
    y = start.detach().clone(memory_format=torch.contiguous_format)
    integrator.advance(y, start_time, duration, parameters)
    return y
