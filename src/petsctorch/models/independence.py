"""Check by trial that a pointwise function treats each cell alone, where no trace has shown it.

Each check is given one cell, and raises ValueError.
"""

from collections.abc import Collection

import torch

from petsctorch.models.cell_inputs import Inputs
from petsctorch.models.pointwise import MIXES_CELLS, Pointwise


def _without_zeros(y: torch.Tensor) -> torch.Tensor:
    """Return a state near `y` in which no product is hidden by a zero."""
    smallest = 1e-3 * float(y.abs().where(y != 0, 1.0).nan_to_num(1.0).min())
    spread = torch.linspace(1, 2, y.shape[1], dtype=y.dtype, device=y.device)
    return y.where(y != 0, smallest * spread)


def require_any_count(
    function: Pointwise, y: torch.Tensor, t: torch.Tensor, inputs: Inputs
) -> None:
    """Raise if the one cell given has rates that change with the count, as by `len(y)`."""
    near = 0.97 * _without_zeros(y)  # At an equilibrium there would be only rounding errors.

    def rates_among(count: int) -> torch.Tensor:
        own = {name: value[[0] * count] for name, value in inputs.items()}
        with torch.no_grad():
            return function.rates(near[[0] * count], t[[0] * count], own).nan_to_num(0, 0, 0)

    try:
        few, again, many = map(rates_among, (2, 2, 5))
    except Exception:  # The solve itself shows whether the function fails where it matters.
        return
    if few.equal(again) and (many - few[0]).abs().max() > 1e-4 * few.abs().max():
        raise ValueError(MIXES_CELLS)


def require_own_branches(
    function: Pointwise, y: torch.Tensor, t: torch.Tensor, inputs: Inputs
) -> None:
    """Raise if far larger or smaller cells change the one given, as by `if y.max() > 1`."""
    states = _without_zeros(y) * y.new_tensor([[0.97], [1e-2], [1e2]])
    own = {name: value[[0] * 3] for name, value in inputs.items()}

    def rates_of(cells: list[int]) -> torch.Tensor:
        with torch.no_grad():
            return function.rates(states[cells], t[[0] * 3], own).nan_to_num(0, 0, 0)

    try:
        together, again = rates_of([0, 1, 2]), rates_of([0, 1, 2])
        alone = torch.stack([rates_of([cell] * 3)[0] for cell in range(3)])
    except Exception:  # It may refuse states that it will never meet.
        return
    # An iteration within the function may go on until all cells meet its tolerance.
    allowed = 1e-2 * alone.abs() + 1e-4 * alone.abs().max()
    if together.equal(again) and ((together - alone).abs() > allowed).any():
        raise ValueError(MIXES_CELLS)


def require_independent_cells(
    function: Pointwise,
    y: torch.Tensor,
    inputs: Inputs,
    uniform: Collection[str],
    time: float,
    other_time: float,
) -> None:
    """Raise if the rates of cells near the one given change with each other's arguments."""
    # With as many cells as species, a product along the wrong axis would pass.
    count = 3 + (y.shape[1] == 3)
    factors = torch.linspace(1, 0.997, count, dtype=y.dtype, device=y.device)
    states = _without_zeros(y) * factors[:, None]
    states[0] = y[0]  # The given cell stays as it is.
    times = torch.full_like(factors, other_time)
    times[1] = time
    own = {name: value[[0] * count].to(y.device) for name, value in inputs.items()}
    for name in own.keys() - uniform:
        if own[name].is_floating_point():
            own[name] = (own[name].movedim(0, -1) * factors).movedim(-1, 0)

    def rates_of(cells: list[int]) -> torch.Tensor:
        with torch.no_grad():
            picked = {name: value[cells] for name, value in own.items()}
            return function.rates(states[cells], times[cells], picked).nan_to_num(0, 0, 0)

    together, again = rates_of(list(range(count))), rates_of(list(range(count)))
    # An iteration within the function may go on until all cells meet its tolerance.
    allowed = 1e-6 * together.abs().max()
    for cell in range(count) if together.equal(again) else ():
        if (rates_of([cell] * count) - together[cell]).abs().max() > allowed:
            raise ValueError(MIXES_CELLS)
