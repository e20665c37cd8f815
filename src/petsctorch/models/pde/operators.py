"""The `d` of a rate: `shift`, and finite volumes written with it."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from petsctorch.models.pde.borders import Borders, leaves, spread
from petsctorch.models.pde.neighbours import About, Neighbours
from petsctorch.models.pde.setting import MASK, STATE, Face, Setting, along
from petsctorch.runtime.partition import AXIS_NAMES

MIXES_CELLS = (
    "the rate mixes cells other than through d: species are the last axis, so take them with "
    "u[..., i], and give stack and reductions dim=-1; reach neighbours with d.shift, not by "
    "slices or roll; take sizes from the grid, not from len(u); and compute a sum or mean over "
    "the grid in on_step, as a parameter"
)
_SCHEMES, _MEANS = ("limited", "upwind", "central"), (None, "harmonic", "arithmetic")


class Sides(NamedTuple):
    """Values on each cell's lower and upper face along one axis."""

    lower: Tensor
    upper: Tensor


class Operators:
    """Differences of any expression `a`, which is (...) or (..., n) for the state's (..., species).

    Values on faces are shaped as those in cells, followed by (dim, 2): along x, y and z, the lower
    face and the upper. Fluxes count in the direction of their axis.
    """

    def __init__(self, setting: Setting, inputs: Mapping[str, Tensor], cells: Neighbours) -> None:
        self._setting, self._inputs, self._cells = setting, inputs, cells
        self._axes, self._borders = range(setting.dim), Borders(setting, inputs, cells)

    @property
    def index(self) -> Tensor:
        """(..., dim), each cell's global (i, j, k), as whole numbers in float64."""
        return torch.stack([self._inputs[along("index", axis)] for axis in self._axes], dim=-1)

    @property
    def spacing(self) -> Tensor:
        """(..., dim), each cell's width along x, y and z."""
        return torch.stack([self._inputs[along("width", axis)] for axis in self._axes], dim=-1)

    def shift(self, a: Any, offset: int | Sequence[int]) -> Tensor:
        """Return `a` in the cell at an (x, y, z) offset. Beyond a face, the state is mirrored."""
        steps = tuple(offset) if isinstance(offset, tuple | list) else (offset,)
        if len(steps) != len(self._axes) or not all(isinstance(n, numbers.Integral) for n in steps):
            raise ValueError(f"an offset on this grid is {len(self._axes)} integers, not {offset}")
        a, about = self._known(a)
        return self._cells.shift(a, tuple(map(int, steps))) if about.varies else a.clone()

    def gradient(self, a: Any, axis: int | str | None = None) -> Tensor:
        """Return ∂a/∂x along an axis: 0 or "x" and so on; with none, all, as (..., dim)."""
        if axis is None:
            gradients = torch.stack([self.gradient(a, each) for each in self._axes], dim=-1)
            if self._is_on_faces(gradients):
                self._cells.note_vectors(gradients)
            return gradients
        names = list(AXIS_NAMES[: len(self._axes)])
        if axis not in (*self._axes, *names):
            raise ValueError(f"axis must be one of {[*self._axes, *names]}, not {axis!r}")
        axis = names.index(axis) if isinstance(axis, str) else int(axis)
        a, about = self._operand(a)
        sides, width = self._interpolated(a, about, axis), self._width(axis, a)
        slope = (sides.upper - sides.lower) * (1 / width)
        for face, value in zip(_faces(axis), sides, strict=True) if about.of_state else ():
            slope = self._borders.sloped(slope, value - a, width, face)
        return slope

    def laplacian(self, a: Any) -> Tensor:
        """Return ∇²a, which is `diffusion(1, a)`."""
        return self.diffusion(1.0, a)

    def diffusion(self, k: Any, a: Any, *, mean: str | None = None) -> Tensor:
        """Return ∇·(k ∇a). `k` may be values on faces, or a dict with one for "x", "y" and "z".

        Cells meet in the "arithmetic" `mean` of a `k` that depends on the state, so that a front
        can enter cells where it is 0, and otherwise in the "harmonic", which is exact for layers.
        """
        return self._divergence(self._conducted(k, a, mean))

    def advection(self, velocity: Any, a: Any, *, scheme: str = "limited") -> Tensor:
        """Return ∇·(velocity a), for (..., dim) in cells, a tuple of those, or values on faces.

        The "limited" `scheme`, with van Leer's slopes, is second order and makes no new extremes.
        "upwind" is first order and linear, and "central" second order and linear.
        """
        if scheme not in _SCHEMES:
            raise ValueError(f"scheme must be one of {_SCHEMES}, not {scheme!r}")
        a, _ = self._operand(a)
        fluxes = []
        for axis, speeds in enumerate(self._velocities(velocity, a)):
            own, sides = self._reconstructed(a, axis, scheme), []
            for face, speed, here, there in zip(_faces(axis), speeds, own, own[::-1], strict=True):
                if scheme == "central":
                    carried = self._between(a, face)
                else:
                    carried = here.where(leaves(speed, face), self._beside(there, face))
                flux = self._borders.advected(speed * carried, speed, a, here, face)
                sides.append(self._if_open(flux, face, 0.0))
            fluxes.append(Sides(*sides))
        return self._divergence(fluxes)

    def flux(self, k: Any, a: Any, *, mean: str | None = None) -> Tensor:
        """Return -k ∇a on the faces, just as `diffusion` has it."""
        return -_joined(self._conducted(k, a, mean))

    def faces(self, a: Any) -> Tensor:
        """Return `a` interpolated to the faces."""
        a, about = self._operand(a)
        return _joined([self._interpolated(a, about, axis) for axis in self._axes])

    def divergence(self, flux: Tensor) -> Tensor:
        """Return what leaves each cell, over its volume, for fluxes on the faces."""
        if not self._is_on_faces(flux):
            raise ValueError(
                f"divergence takes values on faces, (..., {len(self._axes)}, 2), as flux and faces "
                f"give; for a vector in cells use advection(vector, 1.0)"
            )
        self._cells.note_faces(flux)
        return self._divergence(_split(flux, flux[..., 0, 0]))

    def _divergence(self, fluxes: Sequence[Sides]) -> Tensor:
        if not self._cells.has_fluxes:
            return torch.zeros_like(torch.broadcast_tensors(*(lower for lower, _ in fluxes))[0])
        terms = []
        for axis, (lower, upper) in enumerate(fluxes):
            volume = width = self._width(axis, lower)
            if axis == 0 and (power := self._setting.radial_power):
                r = spread(self._inputs[along("point", 0)], lower)
                lower, upper = lower * (r - width / 2) ** power, upper * (r + width / 2) ** power
                volume = width * (r if power == 1 else r * r + width * width / 12)
            terms.append((upper - lower) * (1 / volume))
        return sum(terms[1:], terms[0])

    def _conducted(self, k: Any, a: Any, mean: str | None) -> list[Sides]:
        """Return k ∇a on the faces."""
        if mean not in _MEANS:
            raise ValueError(f'mean must be "harmonic" or "arithmetic", not {mean!r}')
        a, _ = self._operand(a)
        by_axis = self._coefficients(k, a)
        a = a.expand(np.broadcast_shapes(a.shape, *(own.lower.shape for own, _ in by_axis)))
        a, about = self._cells.diffusing(a, [each for own, _ in by_axis for each in own])
        fluxes = []
        for axis, (coefficients, about_k) in enumerate(by_axis):
            sides = []
            for face, own in zip(_faces(axis), coefficients, strict=True):
                shared = own
                if about_k and about_k.varies:
                    is_harmonic = mean == "harmonic" if mean else not about_k.of_state
                    shared = self._in_series(own, face) if is_harmonic else self._between(own, face)
                inflow = shared * (1 / self._distance(face, a)) * (self._beside(a, face) - a)
                inflow = self._borders.conducted(inflow, own, about_k, a, about, face)
                sides.append(face.side * self._if_open(inflow, face, 0.0))
            fluxes.append(Sides(*sides))
        return fluxes

    def _reconstructed(self, a: Tensor, axis: int, scheme: str) -> Sides:
        """Return each cell's own idea of `a` on its two faces."""
        if scheme == "upwind":
            return Sides(a, a)
        below, above = (
            self._if_open(self._beside(a, face) - a, face, 0.0)
            * (face.side / self._distance(face, a))
            for face in _faces(axis)
        )
        slope = (below + above) / 2
        if scheme == "limited":
            is_monotone = below * above > 0
            slope = (below * above).where(is_monotone, 0.0) / slope.where(is_monotone, 1.0)
        # What leaves the domain has no cell ahead of it.
        (lower, upper), half = _faces(axis), self._width(axis, a) / 2
        return Sides(
            a - half * self._borders.along(lower, above, slope),
            a + half * self._borders.along(upper, below, slope),
        )

    def _interpolated(self, a: Tensor, about: About, axis: int) -> Sides:
        if not about.varies:
            return Sides(a, a)
        lower, upper = (self._if_open(self._between(a, face), face, a) for face in _faces(axis))
        return Sides(
            self._borders.valued(lower, upper, a, about, Face(axis, -1)),
            self._borders.valued(upper, lower, a, about, Face(axis, 1)),
        )

    def _beside(self, a: Tensor, face: Face) -> Tensor:
        return self._cells.shift(a, face.offset(len(self._axes)))

    def _between(self, a: Tensor, face: Face) -> Tensor:
        if not self._setting.is_stretched(face.axis):
            return (a + self._beside(a, face)) * 0.5
        here = self._width(face.axis, a)
        there = self._beside(here, face)
        return (there * a + here * self._beside(a, face)) / (here + there)

    def _in_series(self, k: Tensor, face: Face) -> Tensor:
        mean = self._between(k, face)
        return k * (self._beside(k, face) / mean.where(mean != 0, 1.0))

    def _width(self, axis: int, like: Tensor) -> Tensor:
        return spread(self._inputs[along("width", axis)], like)

    def _distance(self, face: Face, like: Tensor) -> Tensor:
        width = self._width(face.axis, like)
        is_stretched = self._setting.is_stretched(face.axis)
        return (width + self._beside(width, face)) * 0.5 if is_stretched else width

    def _if_open(self, value: Tensor, face: Face, otherwise: Any) -> Tensor:
        if MASK not in self._setting.inputs:
            return value
        mask = self._inputs[MASK]
        return value.where(spread(mask & self._beside(mask, face), value), otherwise)

    # The rest checks arguments, and brings them into one form.

    def _known(self, value: Any) -> tuple[Tensor, About]:
        if isinstance(value, tuple | list) and any(isinstance(v, Tensor) for v in value):
            raise TypeError("join the entries of an operator's argument by torch.stack(..., -1)")
        if not isinstance(value, Tensor):
            value = torch.as_tensor(value, dtype=torch.float64, device=self._inputs[STATE].device)
        about = self._cells.about(value)
        if about.varies and not about.per_cell:
            raise ValueError(f"an operator got no value for each cell; {MIXES_CELLS}")
        return value, about

    def _operand(self, value: Any, like: Tensor | None = None) -> tuple[Tensor, About]:
        """Return a value in each cell, with at least the axes of `like`."""
        value, about = self._known(value)
        value, axes = value.double(), 1 if like is None else like.ndim
        if about.per_cell:
            return value if like is None else spread(value, like), about
        own = (1,) * (axes - 1 - value.ndim) + tuple(value.shape)
        return value.view(own).expand(len(self._inputs[STATE]), *own), about

    def _coefficient(self, value: Any, a: Tensor, name: str) -> tuple[Tensor, About]:
        value, about = self._operand(value, a)
        pairs = zip(value.shape, a.shape, strict=False)
        if value.ndim != a.ndim or any(n != m and 1 not in (n, m) for n, m in pairs):
            raise ValueError(
                f"{name} has shape {described(value)}, which does not fit {described(a)}; an array "
                "over the grid must come as a parameter"
            )
        return value, about

    def _coefficients(self, k: Any, a: Tensor) -> list[tuple[Sides, About | None]]:
        """With values in cells, both sides are those; with values on faces, nothing is known."""
        if self._is_on_faces(k) and k.ndim > a.ndim:
            self._cells.note_faces(k, is_coefficient=True)
            return [(sides, None) for sides in _split(k, a)]
        names = list(AXIS_NAMES[: len(self._axes)])
        if isinstance(k, Mapping) and set(k) != set(names):
            raise ValueError(f"k must have the keys {names}, not {list(k)}")
        found: list[tuple[Sides, About | None]] = []
        for given in [k[name] for name in names] if isinstance(k, Mapping) else [k]:
            if isinstance(given, Sides):
                found.append((given, None))
            else:
                own, about = self._coefficient(given, a, "k")
                found.append((Sides(own, own), about))
        return found if isinstance(k, Mapping) else found * len(names)

    def _velocities(self, velocity: Any, a: Tensor) -> list[Sides]:
        dim = len(self._axes)
        if self._is_on_faces(velocity):
            self._cells.note_faces(velocity)
            return _split(velocity, a)
        if not isinstance(velocity, tuple | list):
            whole = self._operand(velocity)[0]
            if whole.shape[1:] != (dim,) and not (dim == whole.ndim == 1):
                raise ValueError(
                    f"the velocity has shape {described(whole)}, but must be (..., {dim}), a tuple "
                    f"with a value for each axis, or (..., {dim}, 2) on the faces"
                )
            velocity = whole.reshape(-1, dim).unbind(-1)
        if len(velocity) != dim:
            raise ValueError(f"the velocity has {len(velocity)} components on a grid of {dim} axes")
        return [
            self._interpolated(*self._coefficient(component, a, "a velocity"), axis)
            for axis, component in enumerate(velocity)
        ]

    def _is_on_faces(self, value: Any) -> bool:
        faces = (len(self._axes), 2)
        return isinstance(value, Tensor) and value.ndim > 2 and value.shape[-2:] == faces


def described(value: Tensor) -> str:
    """Return a shape as users write it, with dots for the cells."""
    return f"({', '.join(['...', *map(str, value.shape[1:])])})"


def _faces(axis: int) -> tuple[Face, Face]:
    return Face(axis, -1), Face(axis, 1)


def _joined(by_axis: Sequence[Sides]) -> Tensor:
    return torch.stack([torch.stack(sides, dim=-1) for sides in by_axis], dim=-2)


def _split(on_faces: Tensor, like: Tensor) -> list[Sides]:
    """Return values with as many axes as `like`."""
    if on_faces.ndim > like.ndim + 2:
        on_faces = on_faces.squeeze(1)  # They came from a state of one species.
    by_axis = (sides.unbind(-1) for sides in on_faces.unbind(-2))
    return [Sides(spread(lower, like), spread(upper, like)) for lower, upper in by_axis]
