"""The `Product` of a discretised rate, by the windows of its inputs."""

import math
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from petsctorch.codegen.tracing.weights import Weights
from petsctorch.models.gradients.following import Following
from petsctorch.models.gradients.products import Slopes, Source
from petsctorch.models.gradients.rate_kernels import RateKernels
from petsctorch.models.pde.discretisation import Discretisation
from petsctorch.models.pde.eager import Eager
from petsctorch.models.pde.setting import UNITS

_kept: weakref.WeakKeyDictionary[Discretisation, RateKernels] = weakref.WeakKeyDictionary()


class RateProduct:
    """The result has the windows, the rate's weights, and those of each boundary value that moves.

    Args:
        names: The inputs in cells that want a gradient, on any rank.
        on_faces: The tensors that each boundary value is made from, if it has any.
    """

    def __init__(
        self,
        discretised: Discretisation,
        weights: Weights,
        names: Collection[str],
        on_faces: Mapping[str, Sequence[Tensor]],
    ) -> None:
        self._inputs, self._weights = discretised.inputs, weights
        self._evaluator = discretised.evaluator
        self._windows = windows = self._evaluator.windows
        self._on_faces = {name: on_faces[name] for name in windows if name in on_faces}
        self._names = [name for name in windows if name in names or name in on_faces]
        self._moving = [name for name in self._on_faces if name in windows.moving]
        self._sizes = [windows[name].numel() for name in self._names]
        self._sizes += map(_entries, [weights.tensors, *map(on_faces.__getitem__, self._moving)])
        self.size, self._kernels = sum(self._sizes), None
        if discretised.formulas is not None:
            if discretised not in _kept or _kept[discretised].names != self._names:
                _kept[discretised] = RateKernels(discretised, self._names)
            self._kernels = _kept[discretised]
        self._slopes: Slopes = dict(self._kernels.slopes) if self._kernels else {}
        self.is_eager = self._kernels is None
        self.is_needed = bool(self.size) or self._kernels is None or self._kernels.checks

    def move_to(self, time: float, v: Tensor, units: Tensor) -> None:
        self._windows.replace(UNITS, units)
        (self._kernels or self._evaluator).load(v)
        self._time, self._is_there = time, False

    def write(self, w: Tensor, factors: Tensor, out: Tensor) -> bool:
        if not self._is_there:  # The user's functions may raise, so they waited until now.
            self._windows.move_to(self._time)
            self._faces = {name: self._of_face(name, self._time) for name in self._moving}
            if isinstance(self._evaluator, Eager):
                windows = {name: self._windows[name] for name in self._names}
                self._rate = Following(self._evaluator.followed, windows, self._weights.tensors)
                self._rate.note(self._slopes)
            self._is_there = True
        count = len(self._names) + 1
        own = out[: sum(self._sizes[:count])]
        if self._kernels:
            is_finite = self._kernels.write(w, factors, own)
        else:
            is_finite, by_windows, by_weights = self._rate.pulled(w * factors)
            own.copy_(torch.cat([*(each.flatten() for each in by_windows), by_weights]))
        if self._moving:
            parts = out.split(self._sizes)
            for name, part in zip(self._moving, parts[count:], strict=True):
                part.copy_(self._faces[name].pulled(parts[self._names.index(name)])[2])
        return is_finite

    def gradients(self, total: Tensor) -> Iterator[tuple[Source, Tensor]]:
        parts, windows = iter(total.split(self._sizes)), self._windows
        for name in self._names:
            part = next(parts).view(windows[name].shape)
            if name not in self._on_faces:
                yield name, self._inputs.gathered(name, part, windows.reaches[name])
            elif name not in self._moving:
                yield from _named(self._on_faces[name], self._of_face(name, 0.0).pulled(part)[2])
        for tensors in (self._weights.tensors, *map(self._on_faces.__getitem__, self._moving)):
            yield from _named(tensors, next(parts))

    def slopes(self) -> Slopes:
        return {key: found for key, found in self._slopes.items() if key not in self._on_faces}

    def _of_face(self, name: str, time: float) -> Following:
        following = Following(partial(self._on_face, name, time), {}, self._on_faces[name])
        if self._inputs.conditions.is_written(name):
            following.note(self._slopes)
        return following

    def _on_face(self, name: str, time: float, _: object) -> tuple[None, Tensor]:
        values = torch.zeros_like(self._windows[name])
        self._inputs.conditions.write(name, values, time, followed=True)
        return None, values


def _entries(tensors: Sequence[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _named(tensors: Sequence[Tensor], flat: Tensor) -> Iterator[tuple[Source, Tensor]]:
    return zip(tensors, Weights(tuple(tensors)).split(flat), strict=True)
