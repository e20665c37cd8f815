"""Random stiff mechanisms of any size, and the time that they take to compile."""

import os
import tempfile
import time
from collections.abc import Callable

import torch

from petsctorch.bench._launch import in_new_process
from petsctorch.bench._table import Table
from petsctorch.models.cells.differentiable import integrate_cells


def random_mechanism(
    species: int, reactions: int
) -> tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor]:
    """Return the rates of reactions A + B → C + D, with constants from 0.1 to 10⁴, and a state.

    Their species are drawn at random, so the factors fill in more than a real mechanism's do.
    """
    generator = torch.Generator().manual_seed(species)
    a, b, c, d = torch.rand(reactions, species, generator=generator).argsort()[:, :4].T
    constants = 10 ** (5 * torch.rand(reactions, dtype=torch.float64, generator=generator) - 1)
    unit = torch.eye(species, dtype=torch.float64)
    stoichiometry = unit[c] + unit[d] - unit[a] - unit[b]

    def rates(y: torch.Tensor) -> torch.Tensor:
        return (constants * y[..., a] * y[..., b]) @ stoichiometry

    return rates, 0.1 + torch.rand(species, dtype=torch.float64, generator=generator)


def first_calls(sizes: list[int]) -> list[dict[str, float]]:
    """Time two calls that take one step each, in a process that has compiled nothing yet."""
    rows: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as empty:
        os.environ["PETSCTORCH_CACHE"] = empty
        for species in sizes:
            rates, start = random_mechanism(species, 3 * species)
            rows.append({"species": species, "reactions": 3 * species})
            for call in ("first_call", "later_call"):
                started = time.perf_counter()
                integrate_cells(rates, start, 1e-9)
                rows[-1][call] = time.perf_counter() - started
    return rows


def compile_times(quick: bool) -> Table:
    return Table(
        "Seconds to compile a mechanism",
        "Random reactions A + B → C + D, with an empty cache. A later call only traces.",
        in_new_process(__name__, first_calls.__name__, sizes=[4] if quick else [8, 30, 100]),
    )
