"""One call's way through time, on which any of its cells can be sent, or sent again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from petsctorch.models.cell_inputs import Inputs, among
from petsctorch.models.cells import compiled, eager
from petsctorch.models.cells.tape import Tape
from petsctorch.models.cells.task import Outcome, Task
from petsctorch.models.mechanism import Mechanism
from petsctorch.models.pointwise import Pointwise
from petsctorch.models.reaction import Reaction
from petsctorch.models.stepping import forcing

Piece = tuple[int | slice, ...]

_FINEST_RTOL, _MOST_TIGHTENING = 1e-13, 1e-5


def pieces(cells: tuple[int, ...], most: int) -> Iterator[Piece]:
    """Yield, in order, indices that cut a batch into boxes of at most `most` cells."""
    inner = math.prod(cells[1:])
    if not cells:
        yield ()
    elif inner <= most:
        yield from ((slice(at, at + most // inner),) for at in range(0, cells[0], most // inner))
    else:
        yield from ((at, *rest) for at in range(cells[0]) for rest in pieces(cells[1:], most))


def rows_of(y: torch.Tensor, inputs: Inputs, piece: Piece) -> tuple[torch.Tensor, Inputs]:
    """Return a piece's contiguous float64 state and its inputs, with a row for each cell."""
    state = y[piece].reshape(-1, y.shape[-1]).to(torch.float64).contiguous()
    return state, {
        name: tensor[piece].reshape(len(state), *tensor.shape[y.ndim - 1 :]).to(y.device)
        for name, tensor in inputs.items()
    }


@dataclass(frozen=True)
class Course:
    """A function, compiled if it has a `mechanism`, and the `tasks` between its switches."""

    function: Pointwise
    mechanism: Mechanism | None
    tasks: list[Task]

    @property
    def duration(self) -> float:
        return sum(task.duration for task in self.tasks)

    def finer(self, parts: int) -> "Course":
        """Return the course with at least so many steps, and a tolerance to match."""
        factor = max(parts**-2, _MOST_TIGHTENING)
        tasks = [
            replace(
                task,
                rtol=min(task.rtol, max(task.rtol * factor, _FINEST_RTOL)),
                atol=task.atol if task.follows_state or not task.rtol else task.atol * factor,
                max_step=min(task.max_step, self.duration / parts),
                max_steps=task.max_steps + parts,
            )
            for task in self.tasks
        ]
        return replace(self, tasks=tasks)

    def run(
        self, state: torch.Tensor, inputs: Inputs, tape: Tape | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Advance the (cells, n) `state` in place; return each cell's outcome and last time."""
        outcomes, times = self._run(state, inputs, self.tasks[0], tape)
        for task in self.tasks[1:]:
            if not (going := outcomes == Outcome.FINISHED).any():
                break
            rows, own = state[going], tape and Tape(tape.windows[going], tape.rows)
            outcomes[going], times[going] = self._run(rows, among(inputs, going), task, own)
            state[going] = rows
            if tape and own:
                tape.windows[going] = own.windows
        return outcomes, times

    def _run(
        self, state: torch.Tensor, inputs: Inputs, task: Task, tape: Tape | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.mechanism is None:
            with torch.no_grad():
                outcomes, elapsed = eager.advance(self.function, state, inputs, task, tape)
            return outcomes, elapsed.add_(task.start_time)
        reaction = Reaction(self.function, self.mechanism, state, inputs)
        longest = state.new_full((len(state),), task.max_step)
        forced = None
        if task.safe_step < task.duration:
            times, units = task.sample_times(), state.new_ones(state.shape[1])
            rough = reaction.has_events(state, units, times)
            longest.masked_fill_(rough, min(task.safe_step, task.max_step))
            if task.follows_state and rough.any():
                terms = forcing.forced_terms(partial(reaction.linearised, state, units), times)
                forced = terms * rough[:, None]
        outcomes, elapsed = compiled.advance(
            self.mechanism, state, reaction.columns, task, longest, forced, tape
        )
        return outcomes, elapsed.add_(task.start_time)
