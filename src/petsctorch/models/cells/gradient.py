"""The gradient of some cells' results, in bounded memory and as accurate as the results are.

The cells take their steps again, onto a tape, and those are undone. Steps that suit the solution
need not suit its derivatives: a cell at rest takes just one. So where the estimated error is too
large, a cell goes once more with finer steps.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from petsctorch.models.cell_inputs import Inputs, among
from petsctorch.models.cells.course import Course
from petsctorch.models.cells.jumps import have_jumped
from petsctorch.models.cells.reverse import ERROR, SIZE, VALUE, Gradient, Reverse
from petsctorch.models.cells.tape import EARLIEST, LATEST, STATE, TAKEN, TIME, Tape
from petsctorch.models.cells.task import Outcome
from petsctorch.models.reaction import Reaction

# Like the solution, the gradient may gather an error of rtol in each step, and in at least so many.
_FEWEST_STEPS = 10
_FINEST_RTOL, _RTOL_IN_PLACE_OF_ZERO = 1e-10, 1e-7
_PARTS = [4**level for level in range(1, 9)]
# An error below this that finer steps don't lessen comes of a kink or of rounding, and is let be.
_TOLERABLE = 1e-2
# A mode that decays by this many e-folds plays no part.
_DEAD = 30
# Whatever the units, one of these is neither lost in rounding nor overflows.
_STAND_INS = 1e-15, 1.0, 1e15


class Cells(NamedTuple):
    """The (cells, n) initial states, their inputs, and the (cells, n) gradient by their results."""

    y: torch.Tensor
    inputs: Inputs
    by_result: torch.Tensor

    def only(self, some: torch.Tensor | slice) -> "Cells":
        return Cells(self.y[some], among(self.inputs, some), self.by_result[some])


class Found(NamedTuple):
    """The VALUE of a `Gradient`, and for each cell whether it is in doubt, and why."""

    cells: torch.Tensor
    pooled: torch.Tensor
    has_jumped: torch.Tensor
    is_inexact: torch.Tensor


class Backward:
    """Keeps at most `most_steps` on a tape. The rows' entries before `first` are not wanted."""

    def __init__(self, course: Course, reverse: Reverse, first: int, most_steps: int) -> None:
        self._course, self._reverse, self._first = course, reverse, first
        self._most_steps = most_steps

    def __call__(self, cells: Cells) -> Found:
        found, steps, has_jumped = self._gradient(self._course, cells, self._reverse.can_jump)
        rtol = max(self._course.tasks[0].rtol or _RTOL_IN_PLACE_OF_ZERO, _FINEST_RTOL)
        allowed, errors = rtol * steps.clamp(min=_FEWEST_STEPS), self._errors(found)
        is_open, needed = (errors > allowed) & ~has_jumped, torch.zeros_like(errors)
        if is_open.any():
            needed[is_open] = self._steps_for_modes(cells.only(is_open))
        for parts in _PARTS:
            chosen = is_open & (needed <= parts)
            if not chosen.any():
                continue
            chosen |= bool(self._reverse.pooled)  # No cell can be taken out of a sum.
            finer = self._gradient(self._course.finer(parts), cells.only(chosen), False)[0]
            before, after = errors[chosen], self._errors(finer, found.cells[chosen])
            is_open[chosen] = (after > allowed[chosen]) & after.isfinite()
            is_open[chosen] &= (after > _TOLERABLE) | (after < before / 2)
            is_better = after < before
            if self._reverse.pooled:
                is_better.fill_(bool(after.max() < before.max()))
                found.pooled = finer.pooled.where(is_better[0], found.pooled)
            better = chosen.nonzero()[is_better, 0]
            found.cells[better], errors[better] = finer.cells[is_better], after[is_better]
        is_inexact = (errors > allowed.clamp(min=_TOLERABLE)) & ~has_jumped
        return Found(found.cells[:, VALUE], found.pooled[VALUE], has_jumped, is_inexact)

    def _errors(self, found: Gradient, earlier: torch.Tensor | None = None) -> torch.Tensor:
        """Return each cell's largest relative error, which is infinite if a value has been lost."""
        rows = found.cells[..., self._first :]
        errors = _largest_error(rows).maximum(_largest_error(found.pooled))
        if earlier is None:
            return errors
        is_lost = earlier[:, VALUE, self._first :].isfinite() & ~rows[:, VALUE].isfinite()
        return errors.masked_fill_(is_lost.any(dim=1), math.inf)

    def _steps_for_modes(self, cells: Cells) -> torch.Tensor:
        """Return how many steps follow each cell's lasting modes at the start.

        Longer steps would damp an oscillation, and with it the estimate of their error.
        """
        course, y, n = self._course, cells.y.contiguous(), cells.y.shape[1]
        reaction = Reaction(course.function, course.mechanism, y, cells.inputs)
        blocks, time = y.new_empty((len(y), n, n)), course.tasks[0].earliest
        time = max(time, course.tasks[0].start_time)
        reaction.write_blocks(y, y.new_ones(n), time, y.new_zeros((1, n)), blocks)
        modes = torch.linalg.eigvals(blocks.nan_to_num_(0, 0, 0)) * -course.duration
        return (modes.imag.abs() * (modes.real > -_DEAD)).amax(dim=1)

    def _gradient(
        self, course: Course, cells: Cells, looks_for_jumps: bool
    ) -> tuple[Gradient, torch.Tensor, torch.Tensor]:
        """Also return each cell's count of steps, and whether a rate jumped.

        What depends on a slope that is not finite is NaN.
        """
        none = torch.zeros(len(cells.y), dtype=torch.int64, device=cells.y.device)
        counted = Tape.blank(none, none, cells.y)
        outcomes = course.run(cells.y.clone(), cells.inputs, counted)[0]
        steps = counted.windows[:, TAKEN] * (outcomes == Outcome.FINISHED)
        found, has_jumped = self._undone(course, cells, steps, math.nan, looks_for_jumps)
        is_spoilt = ~found.cells[:, VALUE, self._first :].isfinite().all(dim=1)
        if self._reverse.takes_stand_in and is_spoilt.any():
            arguments = course, cells.only(is_spoilt), steps[is_spoilt]
            plain = self._undone(*arguments, 0.0)[0].cells
            is_same = torch.zeros_like(plain[:, VALUE], dtype=torch.bool)
            differs = is_same.clone()
            for stand_in in _STAND_INS:
                other = self._undone(*arguments, stand_in)[0].cells[:, VALUE]
                is_same |= other == plain[:, VALUE]
                differs |= other.isfinite() & (other != plain[:, VALUE])
            plain[:, VALUE].masked_fill_(differs | ~is_same, math.nan)
            found.cells[is_spoilt] = plain
        return found, steps, has_jumped

    def _undone(
        self,
        course: Course,
        cells: Cells,
        steps: torch.Tensor,
        stand_in: float,
        looks_for_jumps: bool = False,
    ) -> tuple[Gradient, torch.Tensor]:
        reverse, (count, n) = self._reverse, cells.y.shape
        found = Gradient(*map(cells.y.new_zeros, [(count, 3, reverse.width), (3, reverse.pooled)]))
        found.cells[:, VALUE, :n] = cells.by_result
        found.cells[steps == 0] = math.nan
        has_jumped = torch.zeros_like(steps, dtype=torch.bool)
        for group in self._groups(steps):
            own, part = cells.only(group), Gradient(found.cells[group], found.pooled)
            for tape, ends in self._tapes(course, own, steps[group]):
                reverse.sweep(tape, ends[:, STATE:], own.inputs, part, stand_in)
                if looks_for_jumps:
                    has_jumped[group] |= have_jumped(reverse, tape, ends, own.inputs)
        return found, has_jumped

    def _groups(self, steps: torch.Tensor) -> Iterator[slice]:
        """Yield runs of cells whose steps fit on a tape, or else single cells. None has failed."""
        totals, first = steps.where(steps > 0, self._most_steps + 1).cumsum(0), 0
        while first < len(steps):
            room = self._most_steps + (int(totals[first - 1]) if first else 0)
            stop = max(int(torch.searchsorted(totals, room, right=True)), first + 1)
            if steps[first]:
                yield slice(first, stop)
            first = stop

    def _tapes(
        self, course: Course, cells: Cells, steps: torch.Tensor
    ) -> Iterator[tuple[Tape, torch.Tensor]]:
        """Yield the cells' steps from the last tape to the first, with the rows that follow."""
        stop, ends, is_recount = steps, None, False
        while stop.any():
            first = (stop - self._most_steps).clamp(min=0)
            tape, y = Tape.blank(first, stop, cells.y), cells.y.clone()
            course.run(y, cells.inputs, tape)
            if not tape.windows[:, TAKEN].equal(steps):
                # An eager function may round differently among other cells.
                if is_recount or ends is not None:
                    raise RuntimeError("the reaction has no gradient, as it is not repeatable")
                stop = steps = tape.windows[:, TAKEN]
                is_recount = True
                continue
            if ends is None:
                ends, last = torch.cat([y.new_zeros((len(y), STATE)), y], dim=1), course.tasks[-1]
                ends[:, [TIME, EARLIEST, LATEST]] = last.start_time + last.duration
            yield tape, ends
            stop, ends = first, tape.rows[tape.starts]
            del tape


def _largest_error(rows: torch.Tensor) -> torch.Tensor:
    """Take (..., 3, m) to (...). A value that is not finite speaks for itself."""
    value, error, size = (rows[..., part, :] for part in (VALUE, ERROR, SIZE))
    errors = (error.abs() / (value.abs() + size)).nan_to_num(0.0)
    return torch.nn.functional.pad(errors, (0, 1)).amax(dim=-1)
