"""Find the steps in which a rate jumps. A change of a variable moves such a moment, and no slope
of the rates shows that.
"""

from collections.abc import Callable

import torch

from petsctorch.models.cell_inputs import Inputs, among
from petsctorch.models.cells.reverse import Reverse
from petsctorch.models.cells.tape import EARLIEST, LATEST, STATE, Tape, time_in

_HALVINGS = 24
# A jump must exceed what such a relative change of the state does, or it may be rounding.
_NUDGE = 1e-11
_ENTRIES_AT_ONCE = 1 << 16


def have_jumped(reverse: Reverse, tape: Tape, ends: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    """Say for each cell whether a rate jumped. `ends` has the rows that follow their last steps."""
    owners, lasts = torch.repeat_interleave(tape.lengths), tape.starts + tape.lengths - 1
    found = torch.zeros_like(lasts, dtype=torch.bool)
    width = ends.shape[1] + sum(tensor[0].numel() for tensor in inputs.values())
    for steps in torch.arange(len(owners), device=ends.device).split(_ENTRIES_AT_ONCE // width + 1):
        cells, rows = owners[steps], tape.rows[steps]
        following = tape.rows[(steps + 1).clamp(max=len(owners) - 1)]
        following = ends[cells].where((steps == lasts[cells])[:, None], following)
        first = torch.cat([rows[:, STATE:], time_in(rows)[:, None]], dim=1)
        later = time_in(following if reverse.can_jump_in_time else rows)
        last = torch.cat([following[:, STATE:], later[:, None]], dim=1)
        found[cells[jumping(reverse.rates, first, last, among(inputs, cells))]] = True
        if reverse.can_jump_in_time:  # At a switch, the jump lies between two steps.
            switches = following[:, EARLIEST] > rows[:, LATEST]
            cells, last, first = cells[switches], last[switches], last[switches]
            first[:, -1] = rows[switches, LATEST]
            if len(cells):
                found[cells[jumping(reverse.rates, first, last, among(inputs, cells))]] = True
    return found


def jumping(
    function: Callable[[torch.Tensor, torch.Tensor, Inputs], torch.Tensor],
    first: torch.Tensor,
    last: torch.Tensor,
    inputs: Inputs,
) -> torch.Tensor:
    """Return the straight ways, from `first` to `last` (y, t), on which halving leaves a change."""

    def rates(points: torch.Tensor, own: Inputs) -> torch.Tensor:
        return function(points[:, :-1], points[:, -1], own)

    low, middle, high = (rates(points, inputs) for points in (first, (first + last) / 2, last))
    # Only a step that is very short can cross a jump, which then is most of the rate's change.
    whole = (high - low).abs()
    is_uneven = (middle - low).abs().maximum((high - middle).abs()) > 0.75 * whole
    ways, species = (is_uneven & (whole > 0)).nonzero().unbind(1)
    if not len(ways):
        return ways
    first, last, low, high = first[ways], last[ways], low[ways, species], high[ways, species]

    def rate(points: torch.Tensor) -> torch.Tensor:
        return rates(points, among(inputs, ways)).gather(1, species[:, None])[:, 0]

    nudges = torch.arange(1.0, first.shape[1] + 1).to(first).sin() * _NUDGE
    # A way may start just on a threshold, which one of the two nudges then crosses.
    up, down = ((rate(first * (1 + each)) - low).abs() for each in (nudges, -nudges))
    rounding = up.minimum(down) + _NUDGE * low.abs()
    least = rounding.maximum(0.75 * (high - low).abs())
    for _ in range(_HALVINGS):
        between = (first + last) / 2
        middle = rate(between)
        is_early = (middle - low).abs() > (high - middle).abs()
        first, last = (
            first.where(is_early[:, None], between),
            between.where(is_early[:, None], last),
        )
        low, high = low.where(is_early, middle), middle.where(is_early, high)
        stays = (high - low).abs() > least
        ways, species, first, last, low, high, least = (
            each[stays] for each in (ways, species, first, last, low, high, least)
        )
        if not len(ways):
            break
    return ways
