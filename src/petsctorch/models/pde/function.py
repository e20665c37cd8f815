"""Call a user's rate with its operators and inputs, and say what is wrong with it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from petsctorch.models.pde.neighbours import Alone, Neighbours
from petsctorch.models.pde.operators import MIXES_CELLS, Operators, described
from petsctorch.models.pde.setting import CAPACITY, MASK, STATE, TIME, Face, Setting, along
from petsctorch.models.pointwise import Pointwise


class Result(NamedTuple):
    """A function's value, and `Borders.diffusivities`."""

    value: Tensor
    diffusivities: dict[tuple[Face, int], Tensor]


class Function:
    """Calls `rate(u, d, **parameters)`, with `x` and `t` if it names them.

    Args:
        expression: Another such function, of any shape, to evaluate under the rate's conditions.
            It gets only the parameters that it names.
        is_constant: Promises that the rate closes over nothing that changes.
    """

    def __init__(
        self,
        rate: Callable[..., Tensor],
        expression: Callable[..., Tensor] | None = None,
        *,
        is_constant: bool = False,
    ) -> None:
        self.rate, self.expression, self.is_constant = rate, expression, is_constant
        self._rate = _Caller(rate, "the rate")
        self._expression = None if expression is None else _Caller(expression, "the expression")

    @property
    def takes_time(self) -> bool:
        return TIME in self._rate.names

    def __call__(self, setting: Setting, inputs: Mapping[str, Tensor], cells: Neighbours) -> Result:
        """Return ∂u/∂t, or what must vanish if the capacity does; or else the expression."""
        value, found = self.raw(setting, inputs, cells)
        if self._expression is not None:
            return Result(self.expressed(setting, inputs, cells), found)
        if setting.less_local:
            local = Alone(cells.facts)
            value = value - self.raw(setting, Within(setting, inputs), local).value
        if CAPACITY in setting.inputs:
            value = value * (1 / inputs[CAPACITY].where(inputs[CAPACITY] != 0, 1.0))
        if MASK in setting.inputs:
            value = value.where(inputs[MASK][:, None], 0.0)
        return Result(value, found)

    def raw(self, setting: Setting, inputs: Mapping[str, Tensor], cells: Neighbours) -> Result:
        value, found = self._rate(setting, inputs, cells, setting.parameters)
        if value.shape != inputs[STATE].shape:
            if value.shape[:1] != inputs[STATE].shape[:1] and value.shape[-1:] != (
                setting.species,
            ):
                raise ValueError(MIXES_CELLS)
            raise ValueError(
                f"the rate returned shape {described(value)} for a state of shape "
                f"(..., {setting.species}); u[..., i] drops the last axis, which [..., None] or "
                "torch.stack([...], dim=-1) restores; a parameter k scales u as k[..., None] * u"
            )
        return Result(value.double(), found)

    def expressed(
        self, setting: Setting, inputs: Mapping[str, Tensor], cells: Neighbours
    ) -> Tensor:
        assert self._expression is not None
        wanted = tuple(filter(self._expression.takes, setting.parameters))
        value = self._expression(setting, inputs, cells, wanted).value
        if value.shape[:1] != inputs[STATE].shape[:1]:
            raise ValueError("the expression must give a value in each cell, and no sum over them")
        return value


class Within(Mapping[str, Tensor]):
    """Inputs as they would be if no cell lay on the boundary."""

    def __init__(self, setting: Setting, inputs: Mapping[str, Tensor]) -> None:
        self._inputs, self._marks = inputs, {face.input("cells") for face in setting.conditions}

    def __getitem__(self, name: str) -> Tensor:
        if name in self._marks:
            return self._inputs[STATE].new_zeros(len(self._inputs[STATE]), dtype=torch.bool)
        return self._inputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def __len__(self) -> int:
        return len(self._inputs)


class _Caller:
    def __init__(self, function: Callable[..., Tensor], name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function of (u, d), not {function!r}")
        self._name, self._function = name, function
        found = inspect.signature(getattr(function, "forward", function)).parameters
        kinds = [each.kind for each in found.values()]
        positional = [n for n, each in found.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if inspect.Parameter.VAR_POSITIONAL not in kinds and (
            len(positional) < 2 or TIME in positional[:2]
        ):
            raise TypeError(f"{name} takes the state and the operators first: write (u, d, ...)")
        self.names = set(found) - set(positional[:2])
        self._takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        self._needs_widening = False

    def takes(self, name: str) -> bool:
        return self._takes_any or name in self.names

    def __call__(
        self,
        setting: Setting,
        inputs: Mapping[str, Tensor],
        cells: Neighbours,
        parameters: tuple[str, ...],
    ) -> Result:
        keywords = {name: inputs[name] for name in parameters}
        if TIME in self.names:
            keywords[TIME] = inputs[TIME]
        if "x" in self.names and "x" not in keywords:
            points = [inputs[along("point", axis)] for axis in range(setting.dim)]
            keywords["x"] = torch.stack(points, dim=-1)
        mark, d = cells.mark(), Operators(setting, inputs, cells)

        def call(u: Tensor, **keywords: Tensor) -> Any:
            cells.rewind(mark)  # It is called again if it turns out to need widening.
            d._borders.diffusivities.clear()
            return self._function(u, d, **keywords)

        caller = Pointwise(call)
        caller.needs_widening = self._needs_widening
        try:
            value = caller.called(inputs[STATE], keywords)
        except (RuntimeError, IndexError) as error:
            shapes = "".join(f", {name} {described(value)}" for name, value in keywords.items())
            error.add_note(
                f"({self._name} got a row for each of {len(inputs[STATE])} cells: the state "
                f"{described(inputs[STATE])}{shapes}; k[..., None] * u scales all species; an "
                "array over the grid must come as a parameter; d.shift reaches neighbours)"
            )
            raise
        self._needs_widening = caller.needs_widening
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{self._name} returned a {type(value).__name__}, not a tensor; "
                "join the species with torch.stack([...], dim=-1)"
            )
        return Result(value, d._borders.diffusivities)
