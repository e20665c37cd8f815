"""The cells' integrator in batched torch calls, for any device and any reaction."""

import math
from collections.abc import Callable
from functools import partial

import torch

from petsctorch import kernels
from petsctorch.models.cell_inputs import Inputs
from petsctorch.models.cells.rodas import RODAS4
from petsctorch.models.cells.tape import FIRST, OFFSET, STOP, TAKEN, Tape
from petsctorch.models.cells.task import (
    FIRST_CHANGE,
    MOST_GROWTH,
    MOST_SHRINK,
    RUNNING_OUT,
    SAFETY,
    Outcome,
    Task,
)
from petsctorch.models.pointwise import Pointwise
from petsctorch.models.reaction import Reaction
from petsctorch.models.stepping import forcing, sizes
from petsctorch.models.stepping.schedule import FINEST_STEP, MOST_FINE_STEPS

# Measuring the forcing costs about this many steps, so calls that take fewer go without.
_STEPS_OF_A_SHORT_CALL = 30


def bytes_per_cell(species: int) -> int:
    """Return the working memory of a cell, with room for the reaction's own temporaries."""
    return 8 * (6 * species**2 + 40 * species + 40)


def _norm(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (values / scale).square().mean(dim=1).sqrt()


def factored(jacobian: torch.Tensor, h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the factors and pivots of the stages' matrix, having overwritten `jacobian`."""
    matrix = jacobian.neg_()
    matrix.diagonal(dim1=1, dim2=2).add_(1 / (RODAS4.gamma * h))
    # A singular block gives infinities, which only reject its own cell's step.
    return kernels.lu_factor_ex(matrix)[:2]


def stages(
    y: torch.Tensor,
    h: torch.Tensor,
    factors: tuple[torch.Tensor, torch.Tensor],
    rates: torch.Tensor,
    by_time: torch.Tensor,
    rates_at: Callable[[torch.Tensor, float], torch.Tensor],
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return the last stage's argument and all the increments, for steps `h` of (cells, 1)."""
    increments: list[torch.Tensor] = []
    for stage in range(RODAS4.stages):
        argument, history = y.clone(), torch.zeros_like(y)
        for earlier, increment in enumerate(increments):
            argument += RODAS4.a[stage][earlier] * increment
            history += RODAS4.c[stage][earlier] * increment
        if stage:
            rates = rates_at(argument, RODAS4.nodes[stage])
        right = rates + history / h + RODAS4.drift[stage] * h * by_time
        increments.append(kernels.lu_solve(*factors, right[..., None])[..., 0])
    return argument, increments


class _Cells:
    """The cells that are still going. Every tensor has a row for each."""

    def __init__(
        self, function: Pointwise, state: torch.Tensor, inputs: Inputs, task: Task
    ) -> None:
        self._function, self._inputs, self._task = function, inputs, task
        self.places = torch.arange(len(state), device=state.device)
        self.y = state.clone()
        # The elapsed time as the sum of two floats.
        self.clock = state.new_zeros((len(state), 2))
        self.h = state.new_full((len(state),), math.nan)
        self.longest = torch.full_like(self.h, task.max_step)
        self.most_growth = torch.full_like(self.h, MOST_GROWTH)
        self.fine_steps = torch.zeros_like(self.places)
        self.taken, self.trial_taken = torch.zeros_like(self.places), torch.zeros_like(self.places)
        self.forced = state.new_zeros((len(state), 2, state.shape[1]))
        # A trial step that gave species their sizes: where it began, its length and what is left.
        self.peak, self.assumed = torch.zeros_like(state), torch.zeros_like(state)
        self.trial_y, self.trial_clock = torch.zeros_like(state), torch.zeros_like(self.clock)
        self.trial_h, self.trial_left = torch.zeros_like(self.h), torch.zeros_like(self.h)

    def keep(self, going: torch.Tensor) -> None:
        self._inputs = {name: tensor[going] for name, tensor in self._inputs.items()}
        for name, value in vars(self).items():
            if isinstance(value, torch.Tensor):
                setattr(self, name, value[going])

    def measure_forcing(self) -> None:
        task, y, units = self._task, self.y, self.y.new_ones(self.y.shape[1])
        if task.follows_state and task.safe_step < task.duration:
            reaction, times = Reaction(self._function, None, y, self._inputs), task.sample_times()
            if (rough := reaction.has_events(y, units, times)).any():
                terms = forcing.forced_terms(partial(reaction.linearised, y, units), times)
                self.forced = (terms * rough[:, None]).transpose(0, 1)

    def step(self, is_first: bool, tape: Tape | None) -> torch.Tensor:
        """Try one step; return each cell's outcome, which is TOO_MANY_STEPS while it goes on."""
        task, y, done = self._task, self.y, self.clock[:, 0]
        f, jacobian, by_time = self._function.linearised(y, self._time(0.0), self._inputs)
        atol = torch.from_numpy(task.atol).to(y).expand_as(y)
        if is_first:
            self.h = self._first_step(f, jacobian, by_time, atol)
        left = task.duration - done
        self.h = h = self.h.fmin(left.minimum(self.longest))
        if task.follows_state:
            atol = atol + self._default_atol(jacobian)
        if tape and len(tape.rows):
            self._record(tape)

        new, estimate = self._attempt(f, jacobian, by_time)
        error = _norm(estimate, atol + task.rtol * torch.maximum(y.abs(), new.abs()))
        is_finite, is_last = new.isfinite().all(dim=1), h == left
        change = (SAFETY / error.sqrt().sqrt()).nan_to_num(0)
        accepted = (error <= 1) & is_finite
        if task.follows_state:
            self._assume_sizes(new, atol, is_finite & ~accepted)
        share = self._share_before_zero(new, atol, accepted)
        change, accepted = change.where(share == 1, share), accepted & (share == 1)
        accepted &= ~self._passes_an_event(new, accepted)
        if not is_finite.all():  # A rate such as -√a has no value beyond zero.
            runs_out = (y > 0) & (y <= atol) & (y + RUNNING_OUT * h[:, None] * f < 0)
            y.masked_fill_(runs_out & ~is_finite[:, None], 0.0)

        self.fine_steps = (self.fine_steps + 1) * (done + h == done)
        stuck = ~is_last & ((h <= FINEST_STEP * done) | (self.fine_steps > MOST_FINE_STEPS))
        is_sound = (y + f).isfinite().all(dim=1)
        accepted &= is_sound & ~stuck
        self._move(new, accepted)
        finished = accepted & (is_last | (self.clock[:, 0] >= task.duration))
        most = torch.where(accepted, self.most_growth, 1.0)
        self.h = h * change.clamp(min=MOST_SHRINK).minimum(most)
        self.most_growth = torch.where(accepted, MOST_GROWTH, torch.ones_like(h))
        if (on_trial := accepted & (self.trial_h > 0)).any():
            self.trial_left -= h * on_trial
            finished &= ~self._repeat_trials(on_trial & (finished | (self.trial_left <= 0)))

        outcomes = torch.where(finished, Outcome.FINISHED, Outcome.TOO_MANY_STEPS)
        outcomes.masked_fill_(stuck, Outcome.STEP_TOO_SMALL)
        return outcomes.masked_fill_(~is_sound, Outcome.NOT_FINITE)

    def _time(self, node: float) -> torch.Tensor:
        elapsed = self.clock[:, 0] + node * self.h if node else self.clock[:, 0]
        return (self._task.start_time + elapsed).clamp_(self._task.earliest, self._task.latest)

    def _rates_at_end(self, y: torch.Tensor) -> torch.Tensor:
        return self._function.rates(y, self._time(1.0), self._inputs)

    def _first_step(
        self, f: torch.Tensor, jacobian: torch.Tensor, by_time: torch.Tensor, atol: torch.Tensor
    ) -> torch.Tensor:
        y = self.y
        if not self._task.follows_state:
            scale = atol + self._task.rtol * y.abs()
            return FIRST_CHANGE * _norm(y, scale).clamp(min=1) / _norm(f, scale)
        # A species that is zero has no time of its own, but its rate has.
        bend = (jacobian * f[:, None]).sum(dim=2) + by_time
        own = torch.maximum((y / f).abs(), (f / bend).abs()).masked_fill_(f == 0, math.inf)
        return FIRST_CHANGE * own.amin(dim=1)

    def _default_atol(self, jacobian: torch.Tensor) -> torch.Tensor:
        self.peak = self.peak.maximum(self.y.abs())
        terms = (jacobian * self.y[:, None]).abs_().sum(dim=2)
        damping = 1 / self.h[:, None] + jacobian.diagonal(dim1=1, dim2=2).abs()
        forced = (self.forced[:, 0] / damping).minimum(self.forced[:, 1])
        size = self.assumed.maximum(sizes.FADED * self.peak)
        return self._task.rtol * size + sizes.ROUNDING * (terms / damping + forced)

    def _attempt(
        self, rates: torch.Tensor, jacobian: torch.Tensor, by_time: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the state after a step, and its error estimate."""

        def rates_at(argument: torch.Tensor, node: float) -> torch.Tensor:
            return self._function.rates(argument, self._time(node), self._inputs)

        h = self.h[:, None]
        argument, increments = stages(self.y, h, factored(jacobian, h), rates, by_time, rates_at)
        return argument + increments[-1], increments[-1]

    def _record(self, tape: Tape) -> None:
        """Write the steps that are about to be tried. One that fails is overwritten by the next."""
        task, windows = self._task, tape.windows[self.places]
        steps = windows[:, TAKEN] + self.taken
        kept = (steps >= windows[:, FIRST]) & (steps < windows[:, STOP])
        bounds = self.y.new_tensor([task.earliest, task.latest]).expand(len(steps), 2)
        times = torch.stack([task.start_time + self.clock[:, 0], self.h], dim=1)
        tape.rows[(windows[:, OFFSET] + steps)[kept]] = torch.cat([times, bounds, self.y], 1)[kept]

    def _move(self, new: torch.Tensor, accepted: torch.Tensor) -> None:
        high, low = self.clock.unbind(1)
        total = high + (low + self.h)
        later = torch.stack([total, (low + self.h) - (total - high)], dim=1)
        self.y = new.where(accepted[:, None], self.y)
        self.clock = later.where(accepted[:, None], self.clock)
        self.taken += accepted

    def _share_before_zero(
        self, new: torch.Tensor, atol: torch.Tensor, accepted: torch.Tensor
    ) -> torch.Tensor:
        """Return the share of each step that ran no species out, having mended small overshoots."""
        crossed = (new < 0) & (self.y >= 0) & accepted[:, None]
        if not crossed.any():
            return torch.ones_like(self.h)
        wrong = crossed & (self._rates_at_end(new.masked_fill(crossed, 0.0)) >= 0)
        shares = torch.where(wrong & (new < -atol), 0.9 * self.y / (self.y - new), 1.0)
        new.masked_fill_(wrong, 0.0)
        return shares.amin(dim=1)

    def _passes_an_event(self, new: torch.Tensor, accepted: torch.Tensor) -> torch.Tensor:
        """Find the long steps over rough forcing, and keep those cells' steps short from now on."""
        task, rough = self._task, torch.zeros_like(accepted)
        if task.safe_step == math.inf:
            return rough
        # The count is a power of two, so that cells share calls without affecting each other.
        counts = (
            (self.h / task.safe_step + 1).log2().ceil().exp2().clamp(min=forcing.FEWEST_SAMPLES)
        )
        counts *= accepted & (self.h > task.safe_step)
        for count in map(int, counts[counts > 0].unique()):
            for cells in (counts == count).nonzero()[:, 0].split(max(len(new) // 8, 256)):
                times = forcing.sample_times(self._time(0.0)[cells], self.h[cells], count)
                own = {name: tensor[cells] for name, tensor in self._inputs.items()}
                seen = times.clamp(task.earliest, task.latest)
                rough[cells] = forcing.is_rough(
                    self._function.sampled(self.y[cells], new[cells], seen, own), times
                )
        self.longest.masked_fill_(rough, min(task.safe_step, task.max_step))
        return rough

    def _assume_sizes(self, new: torch.Tensor, atol: torch.Tensor, rejected: torch.Tensor) -> None:
        """Take sizes from rejected steps, but for those whose rates show that they blew up."""
        if not rejected.any():
            return
        known = self.y.abs() + atol / self._task.rtol
        appears = (self.assumed == 0) & (new.abs() > sizes.APPEARS * known) & rejected[:, None]
        if not appears.any():
            return
        is_sound = self._rates_at_end(new).abs() * self.h[:, None] <= sizes.APPEARS * new.abs()
        appears &= (is_sound | ~appears).all(dim=1, keepdim=True)
        self.assumed = new.abs().where(appears, self.assumed)
        begins = appears.any(dim=1) & (self.trial_h == 0)
        self.trial_y[begins], self.trial_clock[begins] = self.y[begins], self.clock[begins]
        self.trial_taken[begins] = self.taken[begins]
        self.trial_h[begins] = self.trial_left[begins] = self.h[begins]

    def _repeat_trials(self, ended: torch.Tensor) -> torch.Tensor:
        """Of the trials that have `ended`, start again those that assumed too large a size."""
        found = self.y.abs()
        wrong = (self.assumed > sizes.OVERESTIMATE * found) & (found > 0) & ended[:, None]
        again = wrong.any(dim=1)
        self.assumed = found.where(wrong, self.assumed)
        self.assumed[ended & ~again], self.trial_h[ended & ~again] = 0.0, 0.0
        self.y[again], self.clock[again] = self.trial_y[again], self.trial_clock[again]
        self.trial_left[again], self.taken[again] = self.trial_h[again], self.trial_taken[again]
        self.h[again] = MOST_SHRINK * self.trial_h[again]
        return again


def advance(
    function: Pointwise, state: torch.Tensor, inputs: Inputs, task: Task, tape: Tape | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advance the (cells, n) `state` in place; return each cell's outcome and elapsed time.

    Cells leave the batch as they finish, so a few stiff ones cost the rest nothing.
    """
    outcomes = torch.empty(len(state), dtype=torch.int64, device=state.device)
    elapsed = torch.empty_like(state[:, 0])
    cells = _Cells(function, state, inputs, task)
    for step in range(1, task.max_steps + 1):
        if step == _STEPS_OF_A_SHORT_CALL:
            cells.measure_forcing()
        found = cells.step(step == 1, tape)
        going = (found == Outcome.TOO_MANY_STEPS) & (step < task.max_steps)
        if not going.all():
            places = cells.places[~going]
            state[places], outcomes[places] = cells.y[~going], found[~going]
            elapsed[places] = cells.clock[~going, 0]
            if tape:
                tape.windows[places, TAKEN] += cells.taken[~going]
            cells.keep(going)
            if not going.any():
                break
    return outcomes, elapsed
