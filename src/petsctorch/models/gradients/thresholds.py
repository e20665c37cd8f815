"""Notice that a rate jumps as a threshold is crossed. No slope shows how that moment moves."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from petsctorch.models.cell_inputs import among
from petsctorch.models.cells.jumps import jumping
from petsctorch.models.pde.rows import Terms
from petsctorch.models.pde.setting import STATE, TIME

# So many cells of a step are looked at, other ones each time; and so many together.
_OF_A_STEP, _AT_ONCE = 1024, 1 << 15


class Thresholds:
    """Watches a rank's steps. Not collective.

    Args:
        names: The inputs that want a gradient, and so may move a threshold as the state does.
    """

    def __init__(self, terms: Terms, y: Tensor, names: Collection[str]) -> None:
        discretised, reaction = terms
        self._waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        self._steps, self._has_jumped, in_time = 0, False, False
        if not discretised.function.is_constant:
            can_jump = True
            if formulas := discretised.formulas:
                graph, read = formulas.traced.graph, formulas.traced.read_by(formulas.traced.rates)
                moving = [n for n, leaf in read.items() if leaf.name in (STATE, *names)]
                found = graph.thresholds(formulas.traced.rates, [*moving, *graph.weights])
                clock = [node for node, leaf in read.items() if leaf.name == TIME]
                can_jump, in_time = bool(found), bool(found & graph.depending_on(clock))
            reaction = discretised.local(y, sloping=True) if can_jump else None
        elif reaction is not None and reaction.mechanism is not None:
            graph, state, time, inputs, rates = reaction.mechanism.nodes
            moving = [node for name in names for node in inputs.get(name, ())]
            found = graph.thresholds(rates, [*state, *moving, *graph.weights])
            reaction, in_time = (
                reaction if found else None,
                bool(found & graph.depending_on([time])),
            )
        self._reaction, self._in_time, self._latest = reaction, in_time, math.inf

    @property
    def is_watching(self) -> bool:
        return self._reaction is not None and not self._has_jumped

    def observe(
        self, times: tuple[float, float], before: Tensor, after: Tensor, units: Tensor
    ) -> None:
        """Take a step's two ends, as (cells, species) in multiples of `units`."""
        stride = -(-len(before) // _OF_A_STEP) | 1
        cells = torch.arange(self._steps % stride, len(before), stride, device=before.device)
        # Unless a threshold lies in it, the time stands still: a mere switch does no harm.
        first, last = (
            torch.cat([v[cells] * units, v.new_full((len(cells), 1), time)], dim=1)
            for v, time in zip((before, after), (times[not self._in_time], times[1]), strict=True)
        )
        self._waiting.append((cells, first, last))
        if self._in_time and self._latest < times[0]:  # At a switch, a jump lies between steps.
            earlier = first.clone()
            earlier[:, -1] = self._latest
            self._waiting.append((cells, earlier, first))
        self._steps, self._latest = self._steps + 1, times[1]
        if len(self._waiting) * len(cells) >= _AT_ONCE or len(self._waiting) > _OF_A_STEP // 8:
            self.has_jumped()

    def has_jumped(self) -> bool:
        if self._reaction is not None and self._waiting:
            cells, first, last = map(torch.cat, zip(*self._waiting, strict=True))
            self._waiting, inputs = [], among(self._reaction.inputs, cells)
            with torch.no_grad():
                self._has_jumped = bool(
                    len(jumping(self._reaction.function.rates, first, last, inputs))
                )
        return self._has_jumped
