"""The tensors that require a gradient, and that a model's functions and boundary values hold."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from petsctorch.codegen.tracing.weights import Watcher, described, weights_of
from petsctorch.models.pde.rows import Terms


class ClosedOver:
    """`y` is (cells, species). Boundary functions are tried at the `times`. Not collective.

    Attributes:
        weights: Those of each of the `terms`.
        on_faces: Those of each boundary value that has any, even on ranks far from its face.
    """

    def __init__(self, terms: Terms, y: Tensor, times: Sequence[float]) -> None:
        discretised, reaction = terms
        self._conditions = conditions = discretised.inputs.conditions
        self.weights, self._is_eager = [discretised.weights()], [discretised.formulas is None]
        if reaction is not None:
            self.weights.append(reaction.weights(y, times[0]))
            self._is_eager.append(reaction.mechanism is None)
        self.on_faces: dict[str, tuple[Tensor, ...]] = {}
        for name in conditions.specs:
            own = times if name in conditions.moving else times[:1]
            if found := weights_of(partial(self._visit, name, own)):
                self.on_faces[name] = found
        self._copies: list[Tensor] = []

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return _distinct(*(each.tensors for each in self.weights), *self.on_faces.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Add what functions that are not compiled use only in some states, or at some times."""
        conditions, watcher = self._conditions, Watcher()
        conditions.watchers = by_face = {name: Watcher() for name in conditions.moving}
        try:
            with watcher if any(self._is_eager) else contextlib.nullcontext():
                yield
        finally:
            conditions.watchers = {}
        for name in sorted(by_face):
            if found := _distinct(self.on_faces.get(name, ()), by_face[name].weights):
                self.on_faces[name] = found
        self.weights = [
            replace(each, tensors=_distinct(each.tensors, watcher.weights)) if is_eager else each
            for each, is_eager in zip(self.weights, self._is_eager, strict=True)
        ]

    def keep_values(self) -> None:
        self._copies = [tensor.detach().clone() for tensor in self.tensors]

    def changed(self) -> list[str]:
        """Name those whose values are no longer the kept ones."""
        return [
            described(tensor)
            for tensor, kept in zip(self.tensors, self._copies, strict=True)
            if not tensor.detach().allclose(kept, rtol=0, atol=0, equal_nan=True)
        ]

    def _visit(self, name: str, times: Sequence[float]) -> None:
        for time in times:
            self._conditions.visit(name, time)


def _distinct(*groups: Iterable[Tensor]) -> tuple[Tensor, ...]:
    return tuple({id(tensor): tensor for group in groups for tensor in group}.values())
