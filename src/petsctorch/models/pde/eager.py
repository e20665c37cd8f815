"""Run a rate as it stands, in torch, on a window of cells: the oracle and the fallback.

The function gets the window's cells in a row, and after them one more for each cell along a face
of the domain, with the inputs on that face. At the window's rim its values are wrong, and unused.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from petsctorch.codegen.tracing.calls import Unbroken
from petsctorch.models.pde.conditions import ghost, on_face_from
from petsctorch.models.pde.evaluator import JacobianWriter
from petsctorch.models.pde.function import Function, Within
from petsctorch.models.pde.inputs import Ghosted, Inputs, Windows
from petsctorch.models.pde.neighbours import About, Neighbours
from petsctorch.models.pde.setting import (
    INERTIA,
    SHIFT,
    STATE,
    UNITS,
    WEIGHTS,
    Entry,
    Face,
    Offset,
    along,
)

_DIFFERENCE = 2.0**-26


class _Rows:
    """The rows that a function gets for a window of `shape`, with ghosts beyond some `faces`."""

    def __init__(
        self, shape: Sequence[int], reach: Offset, faces: Sequence[Face], like: Tensor
    ) -> None:
        self.shape, self.count = tuple(shape), math.prod(shape)
        numbers = torch.arange(self.count, device=like.device).view(self.shape)
        self.layers: dict[Face, tuple[Tensor, slice]] = {}
        inner, outer, first = [numbers.flatten()[:0]], [numbers.flatten()[:0]], self.count
        for face in faces:
            axis, width = len(shape) - 1 - face.axis, reach[face.axis]
            last = width if face.side < 0 else -1 - width
            inner.append(numbers.select(axis, last).flatten())
            outer.append(numbers.select(axis, last + face.side).flatten())
            self.layers[face] = inner[-1], slice(first, first := first + len(inner[-1]))
        self._inner, self._outer = torch.cat(inner), torch.cat(outer)

    def of(self, cells: Tensor, *, is_parameter: bool = False) -> Tensor:
        """Return all rows, from those of the window's cells."""
        on_faces = cells[self._inner]
        if cells.is_floating_point() and is_parameter:
            on_faces = on_face_from(on_faces, cells[2 * self._inner - self._outer])
        elif cells.is_floating_point():
            on_faces = (on_faces + cells[self._outer]) * 0.5
        return torch.cat([cells, on_faces])


class _Roller(Neighbours):
    def __init__(self, facts: Sequence[About], rows: _Rows) -> None:
        super().__init__(facts)
        self._rows = rows

    def shift(self, a: Tensor, offset: Offset) -> Tensor:
        rows, steps = self._rows, [-step for step in offset[::-1]]
        moved = a[: rows.count].unflatten(0, rows.shape).roll(steps, list(range(len(steps))))
        return rows.of(moved.flatten(0, len(steps) - 1))

    def on_face(self, a: Tensor, face: Face) -> Tensor:
        if face not in self._rows.layers:
            return a.clone()
        cells, on_face = self._rows.layers[face]
        return self._rows.of(a[: self._rows.count].index_copy(0, cells, a[on_face]))


class _Lazily(Mapping[str, Tensor]):
    def __init__(self, names: Sequence[str], make: Callable[[str], Tensor]) -> None:
        self._names, self._make, self._made = names, make, dict[str, Tensor]()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._made:
            self._made[name] = self._make(name)
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Eager:
    """An `Evaluator`, for a function that may read the state at `offsets`.

    Its Jacobian has full blocks at all of them. `fits` is the caller's to give.
    """

    is_linear = False

    @torch.inference_mode(False)
    def __init__(
        self,
        function: Function,
        inputs: Inputs,
        windows: Windows,
        facts: Sequence[About],
        offsets: set[Offset],
        fits: Callable[[], bool],
    ) -> None:
        self._function, self._setting, self._facts = function, inputs.setting, facts
        self.windows, self.fits, self._offsets = windows, fits, sorted(offsets)
        grid, self._reach, like = inputs.mesh.grid, windows.reaches[STATE], windows[UNITS]
        self._ghosted = Ghosted(grid, self._reach, inputs.setting.species, like.device)
        faces = filter(inputs.conditions.is_own, inputs.setting.conditions)
        self._faces = [face for face in faces if self._reach[face.axis]]
        self._rows = _Rows(self._ghosted.whole.shape[:-1], self._reach, self._faces, like)
        self._shape, self._centre = grid.shape, (0,) * grid.dim
        pairs = list(itertools.product(range(inputs.setting.species), repeat=2))
        self.pattern = {(at, i, j): grid.shape for at in self._offsets for i, j in pairs}

    def load(self, v: Tensor, *, exchange: bool = True) -> None:
        self._ghosted.owned.copy_(v.view(self._ghosted.owned.shape))
        if exchange:
            self._ghosted.exchange()

    def values(self) -> Tensor:
        """Return the function of what was loaded, as (nz, ny, nx, ...)."""
        with torch.no_grad():
            return self._values(self._ghosted.whole * self.windows[UNITS])

    def followed(self, windows: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return a new leaf for the window of the loaded state, and the function of it.

        These `windows` take the place of its own, so that autograd can follow them too.
        """
        other = copy.copy(self)
        other.windows = self.windows | windows  # type: ignore[assignment, operator]
        state = (self._ghosted.whole * self.windows[UNITS]).requires_grad_()
        return state, other._values(state) + state[:0].sum()

    def write_rows(self, v: Tensor, v_dot: Tensor | None, out: Tensor) -> bool:
        rates, windows = self.values(), self.windows
        rows = rates / windows[UNITS]
        if v_dot is not None:
            rows = windows[INERTIA] * v_dot.view(rows.shape) - rows
        torch.mul(rows, windows[WEIGHTS], out=out.view(rows.shape))
        return bool(rates.isfinite().all() or not self._ghosted.whole.isfinite().all())

    def flagged_cell(self, *, forget: bool = False) -> None:
        return None

    def jacobian_writer(self, entries: Mapping[Entry, Tensor]) -> JacobianWriter:
        return partial(self._write_jacobian, entries)

    def _write_jacobian(self, entries: Mapping[Entry, Tensor], v: Tensor, _: bool) -> None:
        windows = self.windows
        units, weights, inertia = (windows[name].unbind(-1) for name in (UNITS, WEIGHTS, INERTIA))
        for (offset, row, column), slopes in self._slopes().items():
            entry = entries[offset, row, column]
            torch.mul(slopes, -weights[row] * units[column] / units[row], out=entry)
            if row == column and not any(offset):
                entry += weights[row] * inertia[row] * windows[SHIFT]

    def _slopes(self) -> dict[Entry, Tensor]:
        """Cells that share no neighbour take one backward pass together."""
        species = range(self._setting.species)
        found = {entry: self._ghosted.whole.new_zeros(self._shape) for entry in self.pattern}
        # Copies let the function overwrite what autograd has saved.
        copying = saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda kept: kept)
        with torch.inference_mode(False), torch.enable_grad(), copying:
            with Unbroken():
                state, rates = self.followed({})
            colours = [self._at(colour, self._centre) for colour in self._colours]
            for cells, row in itertools.product(colours, species):
                total = rates[..., row][cells].sum()
                (slopes,) = torch.autograd.grad(total, state, retain_graph=True)
                for offset, column in itertools.product(self._offsets, species):
                    found[offset, row, column][cells] = self._at(slopes[..., column], offset)[cells]
        if not all(slopes.isfinite().all() for slopes in found.values()):
            self._mend_by_differences(found, state.detach(), rates.detach())
        return found

    @torch.no_grad()
    def _mend_by_differences(
        self, found: dict[Entry, Tensor], state: Tensor, rates: Tensor
    ) -> None:
        """Autograd gives NaN for √u at 0, and in a branch that `where` leaves out."""
        for cells, column in itertools.product(self._colours, range(self._setting.species)):
            steps, size = torch.zeros_like(state), self.windows[UNITS][..., column]
            steps[..., column] = _DIFFERENCE * (state[..., column].abs() + size) * cells
            change = self._values(state + steps) - rates
            for offset, row in itertools.product(self._offsets, range(self._setting.species)):
                slopes, step = found[offset, row, column], self._at(steps, offset)[..., column]
                difference = (change[..., row] / step).nan_to_num(0, 0, 0)
                slopes.copy_(slopes.where(slopes.isfinite() | (step == 0), difference))

    @cached_property
    def _colours(self) -> list[Tensor]:
        """Masks of the window. No cell reads two of one colour, nor is read by two."""
        offsets, shape = np.array(self._offsets), self._rows.shape
        count, factors = next(
            (count, (1, *others))
            for count in itertools.count(len(offsets))
            for others in itertools.product(range(count), repeat=len(shape) - 1)
            if len(set(offsets @ (1, *others) % count)) == len(offsets)
        )
        colours = np.tensordot(factors[::-1], np.indices(shape), 1) % count
        device = self._ghosted.whole.device
        return [torch.from_numpy(colours == each).to(device) for each in range(count)]

    def _at(self, window: Tensor, offset: Offset) -> Tensor:
        sides = zip(self._reach[::-1], offset[::-1], self._shape, strict=True)
        return window[tuple(slice(r + step, r + step + n) for r, step, n in sides)]

    def _values(self, state: Tensor) -> Tensor:
        state, rows, dim = self._with_ghosts(state), self._rows, self._setting.dim

        def flat(name: str) -> Tensor:
            cells = (state if name == STATE else self._whole(name)).flatten(0, dim - 1)
            found = rows.of(cells, is_parameter=name in self._setting.parameters)
            for face, (_, on_face) in rows.layers.items():
                if name == face.input("cells"):
                    found[on_face] = False
            return found

        inputs = _Lazily(list(self._setting.inputs), flat)
        value = self._function(self._setting, inputs, _Roller(self._facts, rows)).value
        return self._at(value[: rows.count].unflatten(0, rows.shape), self._centre)

    def _whole(self, name: str) -> Tensor:
        """Return an input in all the window's cells. What lacks ghosts repeats its last cells."""
        values, (shape, dtype, _) = self.windows[name], self._setting.inputs[name]
        for axis, (extent, width) in enumerate(zip(self._shape, self._reach[::-1], strict=True)):
            if width and 1 < values.shape[axis] == extent:
                cells = torch.arange(-width, extent + width, device=values.device)
                values = values.index_select(axis, cells.clamp(0, extent - 1))
        return values.to(dtype).expand(*self._rows.shape, *shape)

    def _with_ghosts(self, state: Tensor) -> Tensor:
        state = state.clone()
        for face in reversed(self._faces):
            axis, width = self._setting.dim - 1 - face.axis, self._reach[face.axis]
            layers = torch.arange(width, device=state.device)
            last = width if face.side < 0 else state.shape[axis] - 1 - width
            images = last - face.side * layers
            inputs = _Lazily(list(self._setting.inputs), partial(self._slab, state, axis, images))
            slab = [width if a == axis else n for a, n in enumerate(self._rows.shape)]
            widths = inputs[along("width", face.axis)].view(slab)
            distances = (2 * widths.cumsum(axis) - widths).flatten()
            ghosts = torch.stack(self._ghosts(face, inputs, distances), dim=-1)
            state = state.index_copy(axis, last + face.side * (layers + 1), ghosts.view(*slab, -1))
        return state

    def _slab(self, state: Tensor, axis: int, layers: Tensor, name: str) -> Tensor:
        whole = state if name == STATE else self._whole(name)
        return whole.index_select(axis, layers).flatten(0, self._setting.dim - 1)

    def _ghosts(self, face: Face, inputs: Mapping[str, Tensor], distances: Tensor) -> list[Tensor]:
        setting, diffusivities = self._setting, {}
        if any(kind.sets_flux for kind in setting.conditions[face]):
            local = Within(setting, inputs), Neighbours(self._facts)
            diffusivities = self._function.raw(setting, *local).diffusivities

        def given(species: int, what: str) -> Tensor:
            if what == "diffusivity":
                return diffusivities.get((face, species), torch.ones_like(distances))
            return inputs[face.input(what)][:, species]

        return [
            ghost(kind, inputs[STATE][:, species], distances, partial(given, species), torch.where)
            for species, kind in enumerate(setting.conditions[face])
        ]
