"""The part of a rate that couples no cells, as a reaction.

Time stepping looks there for events, for reactants that run out, and for the size of terms.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from petsctorch.models import independence
from petsctorch.models.mechanism import Tracer
from petsctorch.models.pde.function import Function, Within
from petsctorch.models.pde.inputs import Inputs
from petsctorch.models.pde.neighbours import About, Alone, Neighbours
from petsctorch.models.pde.operators import MIXES_CELLS
from petsctorch.models.pde.setting import STATE, TIME, Offset, Setting
from petsctorch.models.pointwise import MIXES_CELLS as REACTION_MIXES_CELLS
from petsctorch.models.pointwise import Pointwise
from petsctorch.models.reaction import Reaction


class _Sloping(Neighbours):
    """Makes up differences between cells, so that what multiplies them shows in the values."""

    def shift(self, a: Tensor, offset: Offset) -> Tensor:
        return a * (0.9 + 0.03 * sum(offset)) if a.is_floating_point() else a.clone()


class _Noting(dict[str, Tensor]):
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__(inputs)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.read.add(name)
        return super().__getitem__(name)


@contextlib.contextmanager
def _in_a_rates_words() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if str(error) == REACTION_MIXES_CELLS:
            raise ValueError(MIXES_CELLS) from None
        raise


class Local:
    """Binds the local terms to a rank's cells. Not collective."""

    def __init__(
        self,
        function: Function,
        setting: Setting,
        examples: Mapping[str, Tensor],
        facts: Sequence[About],
        *,
        compile: bool,
        sloping: bool = False,
    ) -> None:
        setting, kind = (
            dataclasses.replace(setting, less_local=False),
            (Alone, _Sloping)[sloping],
        )

        def rates(u: Tensor, /, **given: Tensor) -> Tensor:
            rest = {name: each.expand(len(u), *each.shape[1:]) for name, each in examples.items()}
            return function(setting, Within(setting, rest | given | {STATE: u}), kind(facts)).value

        def timed_rates(u: Tensor, /, t: Tensor, **given: Tensor) -> Tensor:
            return rates(u, t=t, **given)

        noted = _Noting(examples)
        with torch.no_grad():
            function(setting, Within(setting, noted), Neighbours(facts))
        # Conditions play no part, and equal widths never change.
        self._names = [
            name
            for name in sorted(noted.read - {STATE, TIME})
            if " at face " not in name and (setting.inputs[name].axes or "width along" not in name)
        ]
        self._uniform = [name for name in self._names if not setting.inputs[name].axes]
        self._function = Pointwise(timed_rates if function.takes_time else rates)
        self._function.source = function.rate
        self._tracer = Tracer(self._function, compile=compile)

    def require_independent_cells(self, examples: Mapping[str, Tensor], time: float) -> None:
        """Check by trial what a trace would have shown."""
        y, first = examples[STATE], self._first(examples)
        with _in_a_rates_words():
            self._tracer.mechanism(y, first, self._uniform, time, time)
            independence.require_own_branches(self._function, y, examples[TIME], first)

    def require_any_count(self, examples: Mapping[str, Tensor]) -> None:
        with _in_a_rates_words():
            independence.require_any_count(
                self._function, examples[STATE], examples[TIME], self._first(examples)
            )

    def _first(self, examples: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A position of 0, as on a periodic axis, would hide whatever it multiplies."""
        first = {name: examples[name] for name in self._names}
        points = (name for name in first if name.startswith("the point along"))
        return first | {name: first[name].masked_fill(first[name] == 0, 1e-3) for name in points}

    def bound(self, inputs: Inputs, y: Tensor, time: float) -> Reaction:
        """`y` is (cells, species)."""
        cells = {name: inputs.owned(name) for name in self._names}
        first = {name: values[:1].to(y.device) for name, values in cells.items()}
        mechanism = self._tracer.mechanism(y[:1], first, self._uniform, time, time)
        return Reaction(self._function, mechanism, y, cells)
