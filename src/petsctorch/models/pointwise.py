"""A user's pointwise torch function, with its per-cell inputs and its derivatives."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from petsctorch.models.arguments import as_torch, real_tensor

Inputs = dict[str, torch.Tensor]

MIXES_CELLS = (
    "the reaction mixes cells; species are the last axis, so take them with y[..., i] and give "
    "reductions dim=-1; t and the parameters have a value for each cell too"
)
_DIFFERENCE = 2.0**-26


def per_cell(parameters: Mapping[str, Any] | None, cells: tuple[int, ...]) -> Inputs:
    """Return each parameter expanded to `cells` + its own trailing shape, sharing memory."""
    expanded = {}
    for name, values in (parameters or {}).items():
        if name == "t":
            raise ValueError("no parameter may be called 't', which is the time")
        tensor = as_torch(values) if hasattr(values, "dtype") else None
        if tensor is None or tensor.is_floating_point() or tensor.is_complex():
            tensor = real_tensor(values, f"parameter {name!r}")
        leading = tuple(tensor.shape[: len(cells)]) if tensor.ndim else (1,) * len(cells)
        if len(leading) < len(cells) or any(
            size not in (1, count) for size, count in zip(leading, cells, strict=True)
        ):
            raise ValueError(
                f"parameter {name!r} has shape {tuple(tensor.shape)}, which does not start with "
                f"the cells' shape {cells}"
            )
        expanded[name] = tensor.expand(*cells, *tensor.shape[len(cells) :])
    return expanded


def as_columns(inputs: Inputs, count: int) -> torch.Tensor:
    """Copy inputs of shape (count, ...) side by side into one float64 (count, columns) tensor."""
    columns = [
        tensor.reshape(count, math.prod(tensor.shape[1:])).to(torch.float64)
        for tensor in inputs.values()
    ]
    return torch.cat([torch.empty((count, 0), dtype=torch.float64), *columns], dim=1)


class Pointwise:
    """Calls `function(y, t=..., **inputs)`, passing the time only if it names `t`.

    Here `y` is (cells, n), `t` is (cells,) and each input is (cells, ...).
    """

    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        if not callable(function):
            raise TypeError(f"the reaction must be a function, not {function!r}")
        self._function = function
        try:
            signature = inspect.signature(getattr(function, "forward", function))
            self._arguments = list(signature.parameters)
        except ValueError:  # Built-in functions have no signature.
            self._arguments = []
        if self._arguments[:1] == ["t"]:
            raise TypeError("the reaction takes the state first: write (y, t), not (t, y)")

    def takes(self, name: str) -> bool:
        return name in self._arguments[1:]

    def rates(self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """Return the function's value, (cells, n)."""
        keywords = inputs | ({"t": t} if self.takes("t") else {})
        try:
            # The copy lets a function clamp its argument in place without harm to the state.
            rates = self._function(y.clone(), **keywords)
        except (RuntimeError, ValueError, IndexError) as error:
            shapes = "".join(f", {name} {tuple(value.shape)}" for name, value in keywords.items())
            error.add_note(
                f"(the reaction got a row for each cell: the state {tuple(y.shape)}{shapes}; "
                "y.unbind(-1) gives the species, and k[..., None] * y scales them all)"
            )
            raise
        if not isinstance(rates, torch.Tensor):
            raise TypeError(
                f"the reaction returned a {type(rates).__name__}, not a tensor; "
                "join the species with torch.stack([...], dim=-1)"
            )
        if rates.shape != y.shape:
            raise ValueError(
                f"the reaction returned shape {tuple(rates.shape)} for a state of shape "
                f"{tuple(y.shape)}; it must map (..., {y.shape[-1]}) to the same shape"
            )
        return rates.to(y.dtype)

    def sampled(
        self, y: torch.Tensor, last_y: torch.Tensor, times: torch.Tensor, inputs: Inputs
    ) -> torch.Tensor:
        """Return (count, cells, n) values on the way to `last_y`, at (count, cells) `times`."""
        shares = torch.linspace(0, 1, len(times), dtype=y.dtype, device=y.device)
        path = (y + shares[:, None, None] * (last_y - y)).flatten(0, 1)
        rows = torch.arange(len(y), device=y.device).repeat(len(times))
        repeated = {name: tensor[rows] for name, tensor in inputs.items()}
        with torch.no_grad():
            return self.rates(path, times.flatten(), repeated).reshape(*times.shape, -1)

    def linearised(
        self, y: torch.Tensor, t: torch.Tensor, inputs: Inputs
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the value, its (cells, n, n) derivative by `y` and its derivative by `t`.

        The derivatives are finite, even for √y at 0 or in a branch that `where` leaves out.
        """
        rates, pull_back = torch.func.vjp(lambda y, t: self.rates(y, t, inputs), y, t)[:2]
        # Cells are independent, so one pass per species gives that row for all of them.
        seeds = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)
        by_y, by_t = zip(*(pull_back(seed.expand_as(y)) for seed in seeds), strict=True)
        jacobian = torch.stack(by_y, dim=1)
        for species in (~jacobian.sum(dim=(0, 1)).isfinite()).nonzero()[:, 0].tolist():
            moved, column = y.clone(), jacobian[..., species]
            step = _DIFFERENCE * torch.where(y[:, species] == 0, _DIFFERENCE, y[:, species].abs())
            moved[:, species] += step
            slope = (self.rates(moved, t, inputs) - rates) / step[:, None]
            column.copy_(torch.where(column.isfinite(), column, slope.nan_to_num(0, 0, 0)))
        return rates, jacobian, torch.stack(by_t, dim=1).nan_to_num(0, 0, 0)

    def require_independent_cells(
        self, y: torch.Tensor, inputs: Inputs, time: float, other_time: float
    ) -> None:
        """Raise if the first cell's rates change with its neighbours' states or times."""
        # With as many cells as species, a product along the wrong axis would pass.
        count = 3 + (y.shape[1] == 3)
        inputs = {name: value[[0] * count].to(y.device) for name, value in inputs.items()}
        alike = y[[0] * count].double(), y.new_full((count,), time, dtype=torch.float64)
        unlike = alike[0] * 0.999, torch.full_like(alike[1], other_time)
        unlike[0][1], unlike[1][1] = y[0], time
        with torch.no_grad():
            first, again, among_others = (
                self.rates(*cells, inputs).nan_to_num(0, 0, 0) for cells in (alike, alike, unlike)
            )
        # An iteration within the function may go on until all cells meet its tolerance.
        allowed = 1e-6 * among_others.abs().max()
        if first.equal(again) and (first[1] - among_others[1]).abs().max() > allowed:
            raise ValueError(MIXES_CELLS)
