"""What the operators do on the faces of the domain.

There an expression is computed from the state on the face, and not beyond it, where a Dirichlet
condition of 0 would make a concentration negative.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from petsctorch.models.pde.neighbours import About, Neighbours
from petsctorch.models.pde.setting import STATE, Condition, Face, Setting, along


def spread(value: Tensor, like: Tensor) -> Tensor:
    """Return values in cells with axes of 1 added, so that they scale each entry of `like`."""
    return value[(..., *[None] * (like.ndim - value.ndim))]


def leaves(speed: Tensor, face: Face) -> Tensor:
    """Say where a cell is upwind of its face. At rest just one cell is, for the slope by speed."""
    return speed >= 0 if face.side > 0 else speed < 0


class Borders:
    """Each method takes what holds `within` the domain, and mends it in the cells along a face.

    Attributes:
        diffusivities: By face and species, the coefficient of the flux that a condition sets.
    """

    def __init__(self, setting: Setting, inputs: Mapping[str, Tensor], cells: Neighbours) -> None:
        self._setting, self._inputs, self._cells = setting, inputs, cells
        self.diffusivities: dict[tuple[Face, int], Tensor] = {}

    def along(self, face: Face, there: Tensor, within: Tensor) -> Tensor:
        if face not in self._setting.conditions:
            return within
        return torch.where(spread(self._inputs[face.input("cells")], within), there, within)

    def valued(self, within: Tensor, across: Tensor, a: Tensor, about: About, face: Face) -> Tensor:
        """Return `a` on the face. What no condition speaks of goes on from the face `across`."""
        if face not in self._setting.conditions:
            return within
        there = self._cells.on_face(a, face) if about.of_state else 2 * a - across
        return self.along(face, there, within)

    def sloped(self, within: Tensor, rise: Tensor, width: Tensor, face: Face) -> Tensor:
        """Return a gradient that is the `rise` over half a cell, when it is taken on a held face.

        The gradients in cells are blind to a zigzag, so a gradient of theirs would let one in.
        """
        if Condition.DIRICHLET not in self._setting.conditions.get(face, ()):
            return within
        mark, here = self._inputs[face.input("cells")], (0,) * self._setting.dim
        # On the face, the mark is unset; a shift's flags are the cell's, and its reals the mean of
        # the cell's and its ghost's.
        is_on_face = self._cells.shift(mark, here) & ~mark
        doubled = self.along(face, rise * (4 * face.side / width), torch.zeros_like(within))
        return torch.where(spread(is_on_face, within), self._cells.shift(doubled, here), within)

    def advected(
        self, within: Tensor, speed: Tensor, a: Tensor, leaving: Tensor, face: Face
    ) -> Tensor:
        """Return the flux, which brings `a` as it is on the face, and stops at a wall."""
        if face not in self._setting.conditions:
            return within
        walls = [kind is Condition.WALL for kind in self._setting.conditions[face]]
        if all(walls):
            return self.along(face, within.new_zeros(()), within)
        flux = speed * leaving.where(leaves(speed, face), self._cells.on_face(a, face))
        if any(walls):
            about = self._cells.diffusing(a, ())[1]
            crosses = [not all(walls[s] for s in species) for species in about.species]
            flux = _chosen(crosses, a, flux, flux.new_zeros(()))
        return self.along(face, flux, within)

    def conducted(
        self, within: Tensor, k: Tensor, about_k: About | None, a: Tensor, about: About, face: Face
    ) -> Tensor:
        """Return k ∂a/∂n, which is what flows in."""
        kinds = self._setting.conditions.get(face)
        if kinds is None:
            return within
        half = spread(self._inputs[along("width", face.axis)], a) * 0.5
        carried = [None if s is None or not kinds[s].sets_flux else s for s in about.carries]
        is_held = [
            s is None
            and (moved is None or kinds[moved] is not Condition.WALL)
            and any(
                kinds[each] is Condition.DIRICHLET
                or (kinds[each].sets_flux and not about.is_nested)
                for each in species
            )
            for s, species, moved in zip(carried, about.species, about.moves, strict=True)
        ]
        inflow = within.new_zeros(())
        if any(is_held):
            shared = (k + self._cells.on_face(k, face)) * 0.5 if about_k and about_k.of_state else k
            held = shared * (1 / half) * (self._cells.on_face(a, face) - a)
            inflow = _chosen(is_held, a, held, inflow)
        if any(s is not None for s in carried):
            coefficients, given = k.expand(a.shape).reshape(len(a), -1), []
            for entry, s in enumerate(carried):
                if s is None:
                    given.append(coefficients.new_zeros(len(a)))
                    continue
                own = self.diffusivities.setdefault((face, s), coefficients[:, entry])
                given.append(self._set_flux(face, s, own if about.is_species[entry] else None))
            flux = torch.stack(given, dim=-1).view(a.shape)
            inflow = _chosen([s is not None for s in carried], a, flux, inflow)
        return self.along(face, inflow, within)

    def _set_flux(self, face: Face, species: int, k: Tensor | None) -> Tensor:
        """`k` is given if it is the species itself that diffuses, and no function of it."""
        if self._setting.conditions[face][species] is Condition.NEUMANN:
            return self._inputs[face.input("flux")][:, species]
        transfer, value, u = (
            self._inputs[name][:, species]
            for name in (face.input("transfer"), face.input("value"), STATE)
        )
        width = self._inputs[along("width", face.axis)]
        if k is not None:  # The transfer and the half cell are in series.
            conductance = k / (k / transfer.where(transfer > 0, 1.0) + width * 0.5)
            # Where it is shut, the second branch has the slope by the transfer.
            return (value - u) * conductance.where(transfer > 0, transfer.where(k != 0, 0.0))
        inwards = Face(face.axis, -face.side).offset(self._setting.dim)
        share = width / (width + self._cells.shift(width, inwards))
        return transfer * (value - u - share * (u - self._cells.shift(u, inwards)))


def _chosen(choices: Sequence[bool], a: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """Choose for each entry of `a`."""
    if all(choices):
        return chosen
    return torch.where(torch.tensor(choices, device=a.device).view(a.shape[1:]), chosen, otherwise)
