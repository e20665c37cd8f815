"""Advance many independent stiff systems together."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from petsctorch.models.arguments import (
    finite_number,
    positive_number,
    species_tolerances,
)
from petsctorch.models.cell_inputs import Inputs, per_cell, uniform_among
from petsctorch.models.cells import eager
from petsctorch.models.cells.course import Course, pieces, rows_of
from petsctorch.models.cells.task import Outcome, Task
from petsctorch.models.mechanism import Mechanism, Tracer
from petsctorch.models.pointwise import Pointwise
from petsctorch.models.stepping import forcing, sizes
from petsctorch.models.stepping.schedule import checked_max_step, checked_switch_times, segments
from petsctorch.runtime.threads import limit_torch_threads

# The default tolerance is a multiple of rtol.
_RTOL_IN_PLACE_OF_ZERO = 1e-9
_CAUSES = {
    Outcome.NOT_FINITE: "its state or its rates are not finite",
    Outcome.STEP_TOO_SMALL: "its step fell below the precision of the time",
    Outcome.TOO_MANY_STEPS: "it used up max_steps, as when a rate switches back and forth",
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


class CellIntegrator:
    """`integrate_cells` with the reaction's trace kept, for callers that advance many times."""

    def __init__(
        self,
        rhs: Callable[..., torch.Tensor],
        *,
        rtol: float = 1e-6,
        atol: Any = None,
        max_step: float | None = None,
        switch_times: Any = None,
        max_steps: int = 100_000,
        memory_budget: int = 1 << 26,
        compile: bool = True,
    ) -> None:
        limit_torch_threads()
        self.function = Pointwise(rhs)
        self._rtol = positive_number("rtol", rtol, or_zero=True)
        self._atol = None if atol is None else species_tolerances(atol)
        if atol is None:
            self._rtol = self._rtol or _RTOL_IN_PLACE_OF_ZERO
        self._max_step = checked_max_step(max_step)
        self._switch_times = checked_switch_times(switch_times)
        self._max_steps = math.ceil(positive_number("max_steps", max_steps))
        self._memory_budget = int(positive_number("memory_budget", memory_budget))
        self._tracer = Tracer(self.function, compile=compile, on_gpu=False)

    @property
    def follows_state(self) -> bool:
        return self._atol is None

    def advance(
        self,
        y: torch.Tensor,
        start_time: float,
        duration: float,
        parameters: Mapping[str, Any] | None = None,
        *,
        span: float | None = None,
        least_sizes: Any = 0.0,
    ) -> Course | None:
        """Advance `y`, of shape (..., n) and any strides, in place; return the way, if it went any.

        If this call is part of a longer run, events are judged against that `span`, and the default
        tolerance takes no species for smaller than `least_sizes`.
        """
        cells, species = tuple(y.shape[:-1]), y.shape[-1]
        atol = self._rtol * least_sizes + sizes.LEAST if self._atol is None else self._atol
        atol = np.full(species, species_tolerances(atol, species))
        start_time = finite_number("start_time", start_time)
        duration = positive_number("duration", duration, or_zero=True)
        inputs = per_cell(parameters, cells)
        if y.numel() == 0 or duration == 0:
            return None
        first_cell = (0,) * len(cells)
        own = {name: tensor[first_cell][None].to(y.device) for name, tensor in inputs.items()}
        later = start_time + 0.618 * duration  # No simple share of a period.
        uniform = uniform_among(inputs, cells)
        mechanism = self._tracer.mechanism(y[first_cell][None], own, uniform, start_time, later)
        tasks = self._tasks(start_time, duration, span or duration, atol)
        course = Course(self.function, mechanism, tasks)

        failures, first = [], 0
        for piece in pieces(cells, self._cells_per_piece(y, inputs, mechanism)):
            state, own = rows_of(y, inputs, piece)
            outcomes, times = course.run(state, own)
            y[piece].copy_(state.view(y[piece].shape))
            if len(failed := outcomes.nonzero()[:, 0]):
                failures.append((failed + first, outcomes[failed], times[failed]))
            first += len(state)
        if failures:
            places, outcomes, times = (
                torch.cat(rows).cpu() for rows in zip(*failures, strict=True)
            )
            raise _failure(places, Outcome(int(outcomes[0])), times, y)
        return course

    def _tasks(self, start: float, duration: float, span: float, atol: np.ndarray) -> list[Task]:
        safe_step = forcing.safe_step(span) if self.function.takes("t") else math.inf
        end = Fraction(start) + Fraction(duration)
        return [
            Task(
                float(segment.start),
                float(segment.end - segment.start),
                segment.earliest,
                segment.latest,
                self._rtol,
                atol,
                self.follows_state,
                self._max_step,
                safe_step if safe_step < min(duration, self._max_step) else math.inf,
                self._max_steps,
            )
            for segment in segments(Fraction(start), end, self._switch_times)
        ]

    def _cells_per_piece(self, y: torch.Tensor, inputs: Inputs, mechanism: Mechanism | None) -> int:
        species = y.shape[-1]
        columns = sum(math.prod(tensor.shape[y.ndim - 1 :]) for tensor in inputs.values())
        working = 16 * (species + 1) if mechanism else eager.bytes_per_cell(species)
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
