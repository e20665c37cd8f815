"""Boundary conditions: their values on each face, and the state that they imply beyond it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.calls import tensors_in
from petsctorch.codegen.tracing.weights import Watcher
from petsctorch.models.arguments import evaluated, require_not_negative
from petsctorch.models.boundaries import Dirichlet, Neumann, Robin
from petsctorch.models.mesh import Mesh, points_of
from petsctorch.models.pde.setting import Condition, Face, Spec
from petsctorch.models.stepping.forcing import is_rough
from petsctorch.runtime.gradients import wants_gradient
from petsctorch.runtime.together import failing_together

Real = TypeVar("Real", Term, torch.Tensor)
# Points on a face, with images for any beyond its ends; and then the same with those ends.
_Points = tuple[torch.Tensor, torch.Tensor | None]


def ghost(
    condition: Condition,
    image: Real,
    distance: Real,
    given: Callable[[str], Real],
    where: Callable[[Real, Real, Real], Real],
) -> Real:
    """Return a species beyond a face, from its mirror `image` at `distance` on the inside.

    `given` returns the condition's "value", "flux" or "transfer", or the species' "diffusivity".
    """
    if condition is Condition.DIRICHLET:
        return 2 * given("value") - image
    if condition is Condition.NEUMANN:
        k = given("diffusivity")
        return where(abs(k) > 0, image + distance * given("flux") / k, image)
    if condition is Condition.ROBIN:
        k, is_open = given("diffusivity"), given("transfer") > 0
        across = given("transfer") * distance
        share = 1 / (k / where(is_open, across, distance) + 0.5)
        # This is 0 too where the face is shut, but has the slope by the transfer.
        shut = where(is_open, 0 * distance, given("transfer")) * distance
        share = where(is_open, share, shut / where(abs(k) > 0, k, distance))
        return image + share * (given("value") - image)
    return image


def _parts(condition: Any) -> tuple[Condition, dict[str, Any]]:
    match condition:
        case Dirichlet(value):
            return Condition.DIRICHLET, {"value": value}
        case Neumann(flux):
            return Condition.NEUMANN, {"flux": flux}
        case Robin(transfer, value):
            return Condition.ROBIN, {"transfer": transfer, "value": value}
    raise TypeError(f"a boundary condition is a Dirichlet, Neumann or Robin, not {condition!r}")


@dataclass
class _Values:
    """One input of one face: what was given for some or all species."""

    face: Face
    what: str
    given: list[tuple[slice, Any]]

    @property
    def moves(self) -> bool:
        return self.what != "transfer" and any(callable(each) for _, each in self.given)


class Conditions:
    """The `boundaries` of a model. Creation is collective, and nothing else.

    Attributes:
        kinds: By face, the condition of each species.
        specs: The inputs that hold their values.
        moving: Those of the inputs that may change with the time.
        followed: Those whose values were seen to want a gradient. The owner may clear it.
        watchers: By input, who is to see the calls of its functions.
        dropped: The fluxes that were 0, and so are no inputs.
    """

    def __init__(self, mesh: Mesh, species: int, boundaries: Any, device: torch.device) -> None:
        self._mesh, self._species, self._device = mesh, species, device
        self._values: dict[str, _Values] = {}
        self._points: dict[tuple[Face, tuple[int, ...]], _Points] = {}
        self.watchers: dict[str, Watcher] = {}
        self.followed: set[str] = set()
        self.dropped: dict[str, list[Any]] = {}
        grid, varying = mesh.grid, set()
        with failing_together(grid.comm):
            kinds = {face: self._read(face, each) for face, each in self._by_face(boundaries)}
            for name, values in self._values.items():
                for _, each in values.given:
                    if callable(each) or self._evaluated(values, each).numel() > species:
                        varying.add(name)
                if values.what == "transfer":  # Ranks that do not use it check it too.
                    self._written(values, self._zeros(values.face), 0.0)
        # Ranks may give different values, and only those along a face count.
        own = {face: kinds[face] for face in kinds if self.is_own(face)}
        moving = {name for name, values in self._values.items() if values.moves}
        everyones = grid.comm.allreduce([(own, varying, moving, list(self._values))], op=_distinct)
        self.kinds = {
            face: _agreed(face, [each[0][face] for each in everyones if face in each[0]])
            for face in kinds
        }
        self.moving: set[str] = set().union(*(each[2] for each in everyones))
        varying = varying.union(*(each[1] for each in everyones))
        self.specs = {
            name: Spec(
                (species,),
                torch.float64,
                tuple(a for a in range(grid.dim) if a != face.axis and name in varying),
            )
            for face in kinds
            for name in map(face.input, ("transfer", "value", "flux"))
            if any(name in each[3] for each in everyones)
        }

    def is_own(self, face: Face) -> bool:
        return self._mesh.grid.neighbour(face.axis, face.side) is None

    def is_written(self, name: str) -> bool:
        """Say whether this rank has values of its own for an input."""
        return name in self._values and self.is_own(self._values[name].face)

    def write(self, name: str, out: torch.Tensor, time: float, *, followed: bool = False) -> None:
        """Fill an input, (nz, ny, nx, species) with 1 across its face and perhaps along it.

        Along the face, it may be wider than this rank's cells by the same number each way. Autograd
        sees the writing if it is to be `followed`.
        """
        if self.is_written(name):
            values = self._values[name]
            self._written(values, out, time, followed)
            if values.what != "transfer" and not out.isfinite().all():
                raise FloatingPointError(f"{name} is not finite at t = {time:g}")

    def visit(self, name: str, time: float) -> None:
        """Evaluate an input to no end but to show what it reads, even far from its face."""
        for _, each in self._values[name].given if name in self._values else ():
            # A function need have no value where it is not used.
            with contextlib.suppress(*[] if self.is_written(name) else [Exception]):
                self._evaluated(self._values[name], each, time).clone()

    def has_events(self, times: torch.Tensor) -> bool:
        """Say whether a value on this rank is rough at these evenly spaced times."""
        for values in self._values.values():
            for species, each in values.given if values.moves and self.is_own(values.face) else ():
                if callable(each):
                    found = [
                        self._evaluated(values, each, time).detach().cpu()
                        for time in times.tolist()
                    ]
                    samples = torch.stack(torch.broadcast_tensors(*found))[..., species]
                    if is_rough(samples.reshape(len(times), 1, -1), times):
                        return True
        return False

    def _by_face(self, boundaries: Any) -> list[tuple[Face, Any]]:
        grid = self._mesh.grid
        faces = [Face(a, side) for a in range(grid.dim) if not grid.periodic[a] for side in (-1, 1)]
        names = list(map(str, faces))
        if not isinstance(boundaries, Mapping):
            boundaries = {} if boundaries is None else dict.fromkeys(names or ["x-"], boundaries)
            if self._mesh.radial_power and self._mesh.origin[0] == 0:
                boundaries.pop("x-", None)  # The axis of symmetry is no boundary.
        for name in boundaries:
            if name not in names:
                raise ValueError(f"{name!r} is not among the faces that are not periodic: {names}")
        return [(face, boundaries.get(str(face))) for face in faces]

    def _read(self, face: Face, given: Any) -> list[Condition]:
        shares, kinds = [(slice(None), given)], [Condition.WALL] * self._species
        if isinstance(given, Sequence) and not isinstance(given, str):
            if len(given) != self._species:
                raise ValueError(
                    f"face {face} has {len(given)} conditions for {self._species} species"
                )
            shares = [(slice(at, at + 1), each) for at, each in enumerate(given)]
        for species, condition in shares:
            kind, parts = (Condition.WALL, {}) if condition is None else _parts(condition)
            for what, each in parts.items():
                values = self._values.get(face.input(what)) or _Values(face, what, [])
                # A tensor may be 0 only until it is trained.
                may_vary = callable(each) or any(t.requires_grad for t in tensors_in(each))
                if what == "flux" and not (may_vary or self._evaluated(values, each).any()):
                    kind = Condition.OPEN
                    self.dropped.setdefault(face.input(what), []).append(each)
                else:
                    values.given.append((species, each))
                    self._values[face.input(what)] = values
            kinds[species] = [kind] * len(kinds[species])
        return kinds

    def _zeros(self, face: Face) -> torch.Tensor:
        x = self._points_on(face, (0,) * self._mesh.grid.dim)[0]
        return x.new_zeros((*x.shape[:-1], self._species))

    def _written(
        self, values: _Values, out: torch.Tensor, time: float, followed: bool = False
    ) -> None:
        shape = self._mesh.grid.shape
        reach = tuple(max(n - own, 0) // 2 for n, own in zip(out.shape, shape, strict=False))[::-1]
        for species, each in values.given:
            found = self._evaluated(values, each, time, reach if callable(each) else None)
            if found.numel() > self._species and not callable(each) and any(reach):
                raise ValueError(
                    f"{values.face.input(values.what)} is read beside this rank's cells too, so it "
                    "must be a function of x and t, not an array"
                )
            if wants_gradient(found):
                self.followed.add(values.face.input(values.what))
            out[..., species] = (found if followed else found.detach())[..., species].to(out.device)
        if values.what == "transfer":
            require_not_negative(out, values.face.input(values.what), finite=False)

    def _evaluated(
        self, values: _Values, given: Any, time: float = 0.0, reach: tuple[int, ...] | None = None
    ) -> torch.Tensor:
        """Round a corner a function goes on by reflection, as it may have no value there."""
        images, corners = self._points_on(values.face, reach or (0,) * self._mesh.grid.dim)
        name = values.face.input(values.what)
        if values.what == "transfer":  # It is read on the host, as the diffusivity is.
            return evaluated(given, name, self._species, images.cpu(), followed=True)
        with self.watchers.get(name) or contextlib.nullcontext():
            found = evaluated(given, name, self._species, images, time, followed=True)
        if corners is None:
            return found
        return 2 * evaluated(given, name, self._species, corners, time, followed=True) - found

    def _points_on(self, face: Face, reach: tuple[int, ...]) -> _Points:
        if (face, reach) not in self._points:
            mesh, images, corners = self._mesh, [], []
            for axis, width in enumerate(reach):
                indices = mesh.indices(axis, width)
                inside, beyond = mesh.mirrored(axis, indices), mesh.centres(axis, indices)
                images.append(mesh.centres(axis, inside))
                corners.append((images[-1] + beyond) / 2)
            images[face.axis] = corners[face.axis] = mesh.faces(face.axis)[[-(face.side > 0)]]
            first, second = (points_of(lines).to(self._device) for lines in (images, corners))
            self._points[face, reach] = first, None if first.equal(second) else second
        return self._points[face, reach]


def on_face_from(last: Real, before: Real) -> Real:
    """Extrapolate a parameter from the two cells nearest a face, but not across zero."""
    change = (last - before) * 0.5
    if isinstance(last, Term):
        return last + change.call("minimum", abs(last)).call("maximum", -abs(last))
    return last + change.minimum(abs(last)).maximum(-abs(last))


def _distinct(first: list[Any], second: list[Any]) -> list[Any]:
    return first + [each for each in second if each not in first]


def _agreed(face: Face, by_rank: list[list[Condition]]) -> tuple[Condition, ...]:
    kinds = [set(each) for each in zip(*by_rank, strict=True)]
    for each in kinds:
        if len(each) > 1 and not each <= {Condition.WALL, Condition.OPEN, Condition.NEUMANN}:
            raise ValueError(
                f"the ranks along face {face} give different kinds of condition; where it changes, "
                "use Robin with a transfer that is 0 or infinite"
            )
    return tuple(max(each, key=lambda kind: kind.value) for each in kinds)
