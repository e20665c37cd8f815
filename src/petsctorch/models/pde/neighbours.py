"""What the operators need of whatever runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from petsctorch.models.pde.setting import Face, Offset


@dataclass
class About:
    """What a survey has found out about an operator's argument.

    Attributes:
        per_cell: Whether its first axis is the cells'.
        varies, of_state: Whether it may differ between cells, and depends on the state.
        is_nested: Whether it depends on the state of other cells.
        species: For each entry of what diffuses, the species that it may depend on.
        carries: For each, the species whose Neumann or Robin condition sets its flux, if any.
        is_species: For each, whether it is that species itself.
        moves: For each, the species whose flux it is, if that matters at a wall.
    """

    per_cell: bool
    varies: bool
    of_state: bool
    is_nested: bool
    species: Sequence[frozenset[int]] = ()
    carries: Sequence[int | None] = ()
    is_species: Sequence[bool] = ()
    moves: Sequence[int | None] = ()


class Neighbours:
    """Serves one call of a function, on tensors whose first axis is the cells'.

    In this base class every cell's neighbours are like itself.
    """

    has_fluxes = True

    def __init__(self, facts: Sequence[About]) -> None:
        self.facts = facts
        # Whatever has been noted of the call so far, in lists that only grow.
        self._asked: list[About] = []
        self._notes: list[list[Any]] = [self._asked]

    def mark(self) -> list[int]:
        return list(map(len, self._notes))

    def rewind(self, mark: list[int]) -> None:
        """Forget the operators that were called since `mark`."""
        for notes, length in zip(self._notes, mark, strict=True):
            del notes[length:]

    def shift(self, a: torch.Tensor, offset: Offset) -> torch.Tensor:
        return a.clone()

    def on_face(self, a: torch.Tensor, face: Face) -> torch.Tensor:
        """Return `a` as computed from inputs and shifts on the face, in the cells along it."""
        return a.clone()

    def about(self, a: torch.Tensor) -> About:
        """Answer as the survey did at this point of the function."""
        if len(self._asked) == len(self.facts):
            raise ValueError("the rate must call the same operators of d whatever the values")
        self._asked.append(self.facts[len(self._asked)])
        return self._asked[-1]

    def note_vectors(self, gradients: torch.Tensor) -> None:
        """Hear of gradients in cells that have the shape of values on faces."""

    def note_faces(self, values: torch.Tensor, *, is_coefficient: bool = False) -> None:
        """Hear that these are taken, by their shape, for values on faces."""

    def diffusing(self, a: torch.Tensor, k: Sequence[torch.Tensor]) -> tuple[torch.Tensor, About]:
        """Return `a` and what is known of its entries, whose coefficients are `k`."""
        return a, self.about(a)


class Alone(Neighbours):
    """Nothing crosses a face either, which leaves the local terms."""

    has_fluxes = False
