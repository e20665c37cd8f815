"""Diffusion by finite volumes: a stencil, and sources where the boundary feeds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mpi4py import MPI

from petsctorch.bridge.tensor_field import TensorField
from petsctorch.models.arguments import real_tensor
from petsctorch.models.boundaries import Neumann, general_form
from petsctorch.models.mesh import Mesh
from petsctorch.models.stepping.forcing import is_rough
from petsctorch.runtime.partition import AXIS_NAMES
from petsctorch.runtime.together import failing_together, lowest_rank, require_same


def _species_values(given: Any, name: str, points: tuple[int, ...], species: int) -> torch.Tensor:
    """Return a number, one per species, or values at `points`, as (points or ones, species)."""
    values = real_tensor(given, name)
    if species > 1 and values.shape == points == (species,) and hasattr(given, "dtype"):
        raise ValueError(
            f"{name} has shape ({species},), which fits both the species and this rank's cells; "
            f"give it shape (1, {species}) for species, or ({species}, 1) for cells"
        )
    if values.ndim <= 1 and values.shape in ((), (species,)):
        return values.expand(*(1 for _ in points), species)
    if values.shape == points:
        values = values[..., None]
    if values.ndim != len(points) + 1 or any(
        size not in (1, full) for size, full in zip(values.shape, (*points, species), strict=True)
    ):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; it must be a number, or of shape "
            f"({species},), {points} or {(*points, species)}"
        )
    return values.expand(*values.shape[:-1], species)


def evaluated(given: Any, name: str, species: int, x: torch.Tensor, *time: float) -> torch.Tensor:
    """As `_species_values`, after calling `given` at the points `x` if it is a function."""
    points = tuple(x.shape[:-1])
    if callable(given):
        given = real_tensor(given(x, *(x.new_tensor(t) for t in time)), name)
        # One value a point, even on a line with as many points as there are species.
        given = given[..., None] if given.shape == points else given
    return _species_values(given, name, points, species)


def _require_not_negative(values: torch.Tensor, name: str, *, finite: bool = True) -> torch.Tensor:
    bad = ~(values >= 0) | (values.isinf() & finite)
    if bad.any():
        raise ValueError(f"{name} must be finite and not negative, but has {values[bad][0]:g}")
    return values


def _compact(values: torch.Tensor) -> torch.Tensor:
    """Shrink to length 1 each axis of the grid along which `values` is constant."""
    for axis in range(values.ndim - 1):
        if (values == (first := values.narrow(axis, 0, 1))).all():
            values = first
    return values.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class _Inflow:
    """Adds `weight` times a value or a flux to some species in the cells along one face."""

    name: str
    cells: tuple[slice, ...]
    x: torch.Tensor
    weight: torch.Tensor
    given: Any


class Diffusion:
    """-∇·(D ∇u) as stencil `coefficients`, diagonal in the species, less `add_inflow`. Collective.

    Each face has one flux that both its cells use, so totals are conserved to rounding.
    """

    def __init__(
        self, mesh: Mesh, species: int, diffusion: Any, boundaries: Any, device: torch.device
    ) -> None:
        """The coefficients are built on the host, and the inflow is added on `device`."""
        self._mesh, self._species, self.device = mesh, species, device
        self._inflows: list[_Inflow] = []
        # The cells along a face, and the rate at which each loses its content through it.
        self._leaks: list[tuple[tuple[slice, ...], torch.Tensor]] = []
        self._ghosted: TensorField | None = None
        grid = mesh.grid
        with failing_together(grid.comm):
            by_axis = self._by_axis(diffusion)
            conditions = self._by_face(boundaries)
        self.centre = (0,) * grid.dim
        self.coefficients = {self.centre: torch.zeros((1,) * grid.dim + (species,)).double()}
        for axis, given in enumerate(by_axis):
            on_faces = self._on_faces(axis, given)
            with failing_together(grid.comm):
                for side in (0, 1):
                    self._add_side(axis, side, on_faces, conditions)
        self.coefficients = {offset: _compact(c) for offset, c in self.coefficients.items()}
        # The rate at which the fastest cell on any rank exchanges with its neighbours.
        self.fastest = grid.comm.allreduce(float(self.coefficients[self.centre].max()), MPI.MAX)

    def multiply_by_fluxes(self, values: torch.Tensor, out: torch.Tensor) -> None:
        """Apply the stencil to (cells, species), from the differences across faces. Collective.

        Slower than its product, but the rounding is that of the fluxes and not of the values.
        """
        grid = self._mesh.grid
        if self._ghosted is None:
            self._ghosted = TensorField(grid, self._species, 1, stencil="star", device=self.device)
        field = self._ghosted
        field.array = values.view(field.array.shape)
        field.exchange()
        total = out.view(field.array.shape).zero_()
        for offset, coefficient in self.coefficients.items():
            if offset == self.centre:
                continue
            places = zip(offset[::-1], grid.shape, strict=True)
            beside = field.ghosted[tuple(slice(1 + step, 1 + step + n) for step, n in places)]
            difference = beside - field.array
            axis, step = next((axis, step) for axis, step in enumerate(offset) if step)
            if grid.neighbour(axis, step) is None:
                difference.select(self._mesh.array_axis(axis), -(step > 0)).zero_()
            total.addcmul_(coefficient.to(self.device), difference)
        for cells, leak in self._leaks:
            total[cells] += leak * field.array[cells]

    def has_events(self, times: torch.Tensor) -> bool:
        """Say whether a boundary value is rough at these evenly spaced times. Not collective."""
        for inflow in self._inflows:
            if callable(inflow.given):
                arguments = inflow.given, inflow.name, self._species, inflow.x
                values = [evaluated(*arguments, time).cpu() for time in times.tolist()]
                samples = torch.stack(torch.broadcast_tensors(*values)).view(len(times), 1, -1)
                if is_rough(samples, times):
                    return True
        return False

    def add_inflow(self, rates: torch.Tensor, time: float, factor: torch.Tensor) -> None:
        """Add (species,) `factor` times the boundary's sources to (cells, species).

        Not collective.
        """
        rates = rates.view(*self._mesh.grid.shape, -1)
        for inflow in self._inflows:
            values = evaluated(inflow.given, inflow.name, self._species, inflow.x, time)
            if not values.isfinite().all():
                raise FloatingPointError(f"{inflow.name} is not finite at t = {time:g}")
            rates[inflow.cells] += factor * inflow.weight * values.to(rates.device)

    def _by_axis(self, diffusion: Any) -> list[Any]:
        axes = AXIS_NAMES[: self._mesh.grid.dim]
        if not isinstance(diffusion, Mapping):
            return [diffusion] * len(axes)
        if set(diffusion) != set(axes):
            raise ValueError(f"diffusion must have the keys {list(axes)}, not {list(diffusion)}")
        return [diffusion[axis] for axis in axes]

    def _by_face(self, boundaries: Any) -> dict[str, Any]:
        axes = zip(AXIS_NAMES, self._mesh.grid.periodic, strict=False)
        faces = [axis + side for axis, wraps in axes if not wraps for side in "-+"]
        if not isinstance(boundaries, Mapping):
            boundaries = {} if boundaries is None else dict.fromkeys(faces or ["x-"], boundaries)
        for face in boundaries:
            if face not in faces:
                raise ValueError(f"{face!r} is not among the faces that are not periodic: {faces}")
        return dict.fromkeys(faces, Neumann()) | dict(boundaries)

    def _on_faces(self, axis: int, given: Any) -> torch.Tensor:
        """Return D on the faces along an axis, with length 1 where it is constant. Collective."""
        grid, name = self._mesh.grid, f"diffusion along {AXIS_NAMES[axis]}"
        with failing_together(grid.comm):
            if callable(given):
                values = evaluated(given, name, self._species, self._mesh.points(faces_along=axis))
            else:
                values = _species_values(given, name, grid.shape, self._species)
            _require_not_negative(values, name)
        require_same(grid.comm, "ReactionDiffusion", **{f"callable({name})": callable(given)})
        if callable(given):
            return values.cpu()
        # A rank that lies within one material may give a number.
        uniform = values.flatten().tolist() if values.numel() == self._species else None
        differs = uniform != grid.comm.bcast(uniform)
        if lowest_rank(grid.comm, uniform is None or differs) is None:
            return values.cpu()

        field = grid.field(self._species, 1, stencil="star", dtype="float64")
        field.ghosted = -1.0  # Stays so beyond the boundary.
        field.array = values.cpu().numpy()
        field.exchange()
        along = self._mesh.array_axis(axis)
        inside = tuple(slice(None) if a == along else slice(1, -1) for a in range(grid.dim))
        cells = torch.from_numpy(field.ghosted[inside])
        below, above = (cells.narrow(along, at, grid.shape[along] + 1) for at in (0, 1))
        # Half cells in series: exact for layers that meet at the face.
        in_series = 2 / (1 / below + 1 / above)
        return torch.where(below < 0, above, torch.where(above < 0, below, in_series))

    def _add_side(
        self, axis: int, side: int, on_faces: torch.Tensor, conditions: dict[str, Any]
    ) -> None:
        grid, along = self._mesh.grid, self._mesh.array_axis(axis)
        count, h, step = grid.shape[along], self._mesh.spacing[axis], 2 * side - 1
        faces = on_faces if on_faces.shape[along] == 1 else on_faces.narrow(along, side, count)
        self.coefficients[tuple(step * (a == axis) for a in range(grid.dim))] = -faces / h**2
        centre = self.coefficients[self.centre] + faces / h**2
        face = AXIS_NAMES[axis] + "-+"[side]
        if face in conditions:
            edge = side * (count - 1)
            cells = (*[slice(None)] * along, slice(edge, edge + 1))
            diffusivity = faces.expand(*grid.shape, self._species)[cells]
            x = self._mesh.points(faces_along=axis).narrow(along, side * count, 1).clone()
            # Every rank checks the condition, though only those at the edge use it.
            conductance, inflows = self._boundary(face, conditions[face], diffusivity, h, x)
            if grid.neighbour(axis, step) is None:
                centre = centre.expand(*grid.shape, self._species).clone()
                centre[cells] += conductance / h - diffusivity / h**2
                self._leaks.append((cells, (conductance / h).to(self.device)))
                self._inflows += [
                    _Inflow(name, cells, x.to(self.device), (weight / h).to(self.device), given)
                    for name, weight, given in inflows
                ]
        self.coefficients[self.centre] = centre

    def _boundary(
        self, face: str, condition: Any, diffusivity: torch.Tensor, h: float, x: torch.Tensor
    ) -> tuple[torch.Tensor, list[tuple[str, torch.Tensor, Any]]]:
        """Return the conductance from outside a face to its cells, and the inflow's terms."""
        shares = [(condition, torch.ones(self._species))]
        if isinstance(condition, Sequence) and not isinstance(condition, str):
            if len(condition) != self._species:
                raise ValueError(
                    f"face {face} has {len(condition)} conditions for {self._species} species"
                )
            shares = list(zip(condition, torch.eye(self._species), strict=True))
        total, inflows = torch.zeros_like(diffusivity), []
        for one, mask in shares:
            transfer, value, flux = general_form(one)
            name = f"the transfer at face {face}"
            transfer = evaluated(transfer, name, self._species, x)
            _require_not_negative(transfer, name, finite=False)
            conductance = mask / (1 / transfer + h / (2 * diffusivity))
            total += conductance
            for kind, weight, given in [
                ("value", conductance, value),
                ("flux", mask.double(), flux),
            ]:
                name = f"the {kind} at face {face}"
                if callable(given) or evaluated(given, name, self._species, x).any():
                    inflows.append((name, weight, given))
        return total, inflows
