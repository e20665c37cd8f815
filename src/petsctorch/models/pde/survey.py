"""Learn from a few made-up cells what a function's operators are applied to.

Compiled or not, the operators then choose alike: which mean suits a coefficient, which condition
holds for an expression, and, for the eager Jacobian, which neighbours a cell depends on.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from petsctorch.codegen.tracing.calls import EXPORTS, tensors_in, writes_first
from petsctorch.models.pde.function import Function
from petsctorch.models.pde.neighbours import About, Neighbours
from petsctorch.models.pde.setting import STATE, Condition, Face, Offset, Setting

# There are so many cells, and as many again for each species, in which that one is changed.
_CELLS = 32
# Whether it is the state that is read or another input, and at which offset. None stands for
# gradients in cells that have the shape of values on faces.
Source = tuple[bool | None, Offset]


class _Sources(TorchFunctionMode):
    """Follows which cells each storage was computed from, whatever the values."""

    def __init__(self) -> None:
        super().__init__()
        # Holding the tensor keeps its storage's address from being reused.
        self._known: dict[int, tuple[frozenset[Source], Tensor]] = {}
        self._escaped: frozenset[Source] = frozenset()
        self.is_paused = False

    def of(self, value: Any) -> frozenset[Source]:
        keys = (_storage(each) for each in tensors_in(value))
        return self._escaped.union(*(self._known[key][0] for key in keys if key in self._known))

    def assign(self, tensor: Tensor, sources: frozenset[Source]) -> None:
        if key := _storage(tensor):
            self._known[key] = sources, tensor

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result, read = func(*args, **kwargs), (args, kwargs)
        if name.startswith("new_") or name.endswith("_like"):
            read = args[1:], kwargs
        elif name == "to" or name.endswith("_as"):
            read = args[:1], {}
        if not self.is_paused and (sources := self.of(read)):
            if name in EXPORTS:  # What NumPy makes of it may come back anywhere.
                self._escaped = sources
            given = set(map(_storage, tensors_in((args, kwargs))))
            fresh = [each for each in tensors_in(result) if _storage(each) not in given]
            for tensor in tensors_in((fresh, args[: writes_first(name)], kwargs.get("out"))):
                self.assign(tensor, sources)
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class _Candidate(NamedTuple):
    """An entry that diffuses and depends on one species, with its values and its coefficients'."""

    fact: int
    entry: int
    species: int
    values: Tensor


class _Surveyor(Neighbours):
    """Finds the facts, unless they are given. `nudged` are (fact, entry) pairs to scale."""

    def __init__(
        self,
        setting: Setting,
        inputs: Mapping[str, Tensor],
        facts: Sequence[About] | None = None,
        nudged: Sequence[tuple[int, int]] = (),
    ) -> None:
        super().__init__([] if facts is None else facts)
        self._setting, self._state, self._nudged = setting, inputs[STATE], nudged
        self._is_first = facts is None
        if facts is None:
            self.facts = self._asked
        self.candidates: list[_Candidate] = []
        # Of each entry that diffuses: (fact, entry), and (1 + coefficients, cells) of values.
        self.fluxes: list[tuple[tuple[int, int], Tensor]] = []
        self._notes += [self.candidates, self.fluxes]
        self.sources = _Sources()
        for name, (_, _, axes) in setting.inputs.items():
            if axes:
                self.sources.assign(inputs[name], frozenset({(name == STATE, (0,) * setting.dim)}))

    def shift(self, a: Tensor, offset: Offset) -> Tensor:
        moved = a.unflatten(0, (-1, _CELLS)).roll(1, dims=1).flatten(0, 1)
        found = {(kind, tuple(map(operator.add, at, offset))) for kind, at in self.sources.of(a)}
        self.sources.assign(moved, frozenset(found))
        return moved

    def on_face(self, a: Tensor, face: Face) -> Tensor:
        if not a.is_floating_point():
            return a.clone()
        return (a + self.shift(a, face.offset(self._setting.dim))) / 2

    def about(self, a: Tensor) -> About:
        if not self._is_first:
            return super().about(a)
        sources = self.sources.of(a)
        state = [at for is_state, at in sources if is_state]
        per_cell = a.shape[:1] == self._state.shape[:1]
        self._asked.append(About(per_cell, bool(sources), bool(state), any(map(any, state))))
        return self._asked[-1]

    def note_vectors(self, gradients: Tensor) -> None:
        if sources := self.sources.of(gradients):
            self.sources.assign(gradients, sources | {(None, (0,) * self._setting.dim)})

    def note_faces(self, values: Tensor, *, is_coefficient: bool = False) -> None:
        """In 2D, the gradients of two species and a tensor have that shape too."""
        if {at for kind, at in self.sources.of(values) if kind is None} == {(0, 0)}:
            raise ValueError(
                "d.gradient gives vectors in cells, where values on faces are needed: "
                "-d.flux(1, a) is the gradient there, and d.laplacian(a) its divergence"
            )
        if is_coefficient and values.shape[1:] == (2, 2):
            xx, xy, yx, yy = values.flatten(1).unbind(1)
            if ((xy == yx) & (xy != xx) & (xy != yy)).all():
                raise ValueError(
                    "k is a symmetric tensor, but (..., 2, 2) means values on faces; give its "
                    'diagonal as {"x": kxx, "y": kyy}, and the other terms as '
                    'd.gradient(kxy * d.gradient(a, "y"), "x") and its like'
                )

    def diffusing(self, a: Tensor, k: Sequence[Tensor]) -> tuple[Tensor, About]:
        about, fact, count = self.about(a), len(self._asked) - 1, math.prod(a.shape[1:])
        if self._is_first:
            self.sources.is_paused = True
            entries, everyone = a.reshape(len(a), count), frozenset(range(self._setting.species))
            changes = _changes(entries)
            about.species = [frozenset(own.nonzero()[:, 0].tolist()) or everyone for own in changes]
            about.carries, about.is_species = [None] * count, [False] * count
            about.moves = [None] * count
            both = torch.stack([a, *(each.expand(a.shape) for each in k)]).flatten(0, 1)
            for entry, (species, *others) in enumerate(about.species):
                values = both.reshape(len(both), count)[:, entry]
                if k:
                    self.fluxes.append(((fact, entry), values.view(-1, len(a))))
                if k and about.of_state and not (others or about.is_nested):
                    self.candidates.append(_Candidate(fact, entry, species, values))
                    is_same = _are_same(entries[:, entry], self._state[:, species])
                    about.is_species[entry] = bool(is_same.all())
            self.sources.is_paused = False
        if any(nudged == fact for nudged, _ in self._nudged):
            factors = [1.0 + ((fact, entry) in self._nudged) for entry in range(count)]
            a = a * a.new_tensor(factors).view(a.shape[1:])
        return a, about


def _are_same(a: Tensor, b: Tensor) -> Tensor:
    return torch.isclose(a, b, rtol=1e-10, atol=0, equal_nan=True)


def _changes(entries: Tensor) -> Tensor:
    """Return (entries, species): whether each changes with each."""
    variants = entries.unflatten(0, (-1, _CELLS))
    return ~_are_same(variants[1:], variants[:1]).all(dim=1).T


def _made_up(examples: Mapping[str, Tensor], spread: str | None) -> dict[str, Tensor]:
    """Return copies of the example; or, to show every dependence, states "near" it or "far"."""
    state = examples[STATE]
    species = state.shape[1]
    inputs = {
        name: each.expand(_CELLS * (species + 1), *each.shape[1:]).clone()
        for name, each in examples.items()
    }
    if spread is not None:
        for each in inputs.values():
            each.masked_fill_(
                each == 0, 0.37 if each.is_floating_point() else each.dtype == torch.bool
            )
        random = torch.Generator().manual_seed(0)
        factors = 1 - 0.1 * torch.rand(_CELLS, species, generator=random, dtype=torch.float64)
        states = inputs[STATE][:_CELLS] * factors.to(state.device)
        if spread == "far":
            sizes = state.new_tensor([1e-20, 1e-9, 1e-3, 0.1, 0.5, 1, 2, 10, 1e3, 1e9, 1e20])
            sizes = torch.cat([sizes, -sizes.flip(0)])
            states[: len(sizes)] = sizes[:, None] * factors[: len(sizes)].to(state.device)
        changed = torch.cat([state.new_zeros(1, species), torch.eye(species).to(state)])
        inputs[STATE] = (states * (1 - 0.1 * changed[:, None])).flatten(0, 1)
    return inputs


@contextlib.contextmanager
def _watched(surveyor: _Surveyor) -> Iterator[_Surveyor]:
    with torch.no_grad(), surveyor.sources:
        yield surveyor


@torch.inference_mode(False)
def survey(function: Function, setting: Setting, examples: Mapping[str, Tensor]) -> list[About]:
    """Return the facts that `Neighbours` gives the operators. Not collective."""
    kinds = setting.conditions.values()
    if all(len(set(own)) == 1 and not own[0].sets_flux for own in kinds):
        return _surveyed(function, setting, _made_up(examples, None))
    with contextlib.suppress(Exception):  # A function may refuse states that it will never meet.
        return _surveyed(function, setting, _made_up(examples, "far"))
    return _surveyed(function, setting, _made_up(examples, "near"))


def _surveyed(function: Function, setting: Setting, inputs: dict[str, Tensor]) -> list[About]:
    with _watched(_Surveyor(setting, inputs)) as found:
        rates = function.raw(setting, inputs, found).value
        own = list(found.candidates)
        if function.expression is not None:
            function.expressed(setting, inputs, found)

    def alike(one: _Candidate, among: Sequence[_Candidate]) -> list[_Candidate]:
        same = (each for each in among if each.species == one.species)
        return [each for each in same if _are_same(each.values, one.values).all()]

    def feeds_itself(one: _Candidate) -> bool:
        nudged = [(each.fact, each.entry) for each in alike(one, own)]
        with _watched(_Surveyor(setting, inputs, nudged=nudged)) as other:
            changed = function.raw(setting, inputs, other).value
        return not _are_same(changed, rates)[:, one.species].all()

    for species in range(setting.species):
        faces = [face for face, kinds in setting.conditions.items() if kinds[species].sets_flux]
        terms = [each for each in own if faces and each.species == species]
        terms = [each for each in terms if alike(each, terms)[0] is each]
        if len(terms) > 1:
            terms = list(filter(feeds_itself, terms)) or terms
        if len(terms) > 1:
            raise ValueError(
                f"the condition on face {faces[0]} sets the flux of species {species}, which "
                f"diffuses in {len(terms)} terms of its rate; join them in one d.diffusion(k, u)"
            )
        for each in alike(terms[0], found.candidates) if terms else ():
            found.facts[each.fact].carries[each.entry] = species  # type: ignore[index]
    for species in range(setting.species):
        for flux in _fluxes_at_wall(function, setting, inputs, species, rates):
            same = dict(found.fluxes)[flux]
            for (fact, entry), values in found.fluxes:
                if values.shape == same.shape and _are_same(values, same).all():
                    found.facts[fact].moves[entry] = species  # type: ignore[index]
    return list(found.facts)


def _fluxes_at_wall(
    function: Function, setting: Setting, inputs: dict[str, Tensor], species: int, rates: Tensor
) -> Iterator[tuple[int, int]]:
    """Yield the terms that move a species, if it has a wall where another has a condition.

    They vanish with it and change no other rate, as the drift of ions in a potential does.
    """
    kinds = setting.conditions.values()
    if not any(own[species] is Condition.WALL and len(set(own)) > 1 for own in kinds):
        return
    without = inputs | {STATE: inputs[STATE].clone()}
    without[STATE][:, species] = 0
    # A function may refuse a state of 0.
    with _watched(_Surveyor(setting, without)) as found, contextlib.suppress(Exception):
        function.raw(setting, without, found)
    for flux, values in found.fluxes:
        vanishes = (values == 0) | values.isnan()
        if vanishes[0].all() or vanishes[1:].all():
            with _watched(_Surveyor(setting, inputs, nudged=[flux])) as other:
                changed = function.raw(setting, inputs, other).value
            fed = (~_are_same(changed, rates)).any(dim=0).nonzero()[:, 0].tolist()
            if fed == [species] or not (fed or found.facts[flux[0]].of_state):
                yield flux


@torch.inference_mode(False)
def offsets_read(
    function: Function, setting: Setting, examples: Mapping[str, Tensor], facts: Sequence[About]
) -> tuple[set[Offset], Offset]:
    """Return the offsets at which the state may be read, and the reach of any input."""
    inputs = _made_up(examples, None)
    with _watched(_Surveyor(setting, inputs, facts)) as found:
        value = function(setting, inputs, found).value
    sources = found.sources.of(value) | {(True, (0,) * setting.dim)}
    closed = {face.axis for face in setting.conditions}
    images = {
        image
        for is_state, offset in sources
        if is_state
        for image in itertools.product(
            *({n, *range(1 - abs(n), abs(n))} if a in closed else {n} for a, n in enumerate(offset))
        )
    }
    return images, tuple(max(abs(at[axis]) for _, at in sources) for axis in range(setting.dim))
