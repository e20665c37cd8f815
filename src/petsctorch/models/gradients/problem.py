"""A model as it is at one call, and the tensors by which that call is differentiated."""

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from mpi4py import MPI
from petsc4py import PETSc
from torch import Tensor

from petsctorch.codegen.tracing.weights import Weights, described, weights_of
from petsctorch.grid.field import Field
from petsctorch.models.arguments import evaluated, real_tensor
from petsctorch.models.cell_inputs import per_cell
from petsctorch.models.gradients.products import Product, Source
from petsctorch.models.gradients.rate_products import RateProduct
from petsctorch.models.gradients.reaction_products import reaction_product
from petsctorch.models.pde.discretisation import Discretisation
from petsctorch.models.pde.equations import Equations
from petsctorch.models.pde.given import Given
from petsctorch.models.pde.inputs import unexpanded
from petsctorch.models.pde.model import PDE
from petsctorch.models.pde.rows import Terms
from petsctorch.models.pde.setting import CAPACITY
from petsctorch.models.stepping.system import by_cell
from petsctorch.runtime.gradients import wants_gradient, warn_user
from petsctorch.runtime.together import failing_together, lowest_rank

_CHANGED = (
    "{} has changed since {} was called, so there is no gradient; call backward() before an "
    "optimiser's step, and pass what differs between calls in model.parameters"
)


class Problem:
    """It holds no PETSc object, since a graph dies rank by rank. All is collective.

    The caller solves `model` without autograd, calls `look_at` before that and `freeze` after.

    Attributes:
        model: A copy of the user's, which starts from `start`.
        start: (*grid.shape, species), as autograd has followed it.
        is_followed: Whether any rank wants a gradient.
        discretised, reaction: The products of the two `Terms`, each in a list if it is needed.
    """

    def __init__(self, caller: str, model: PDE, start: Any, name: str) -> None:
        if not isinstance(model, PDE):
            raise TypeError(f"model must be a PDE or a ReactionDiffusion, not {model!r}")
        self.caller, self._original, self.grid = caller, model, model.grid
        self.comm, self.is_followed = model.grid.comm, torch.is_grad_enabled()
        grid, species = model.grid, len(model.species)
        with failing_together(self.comm):
            given = start.array if isinstance(start, Field) else start
            values = evaluated(given, name, species, model.coordinates(), followed=True)
            self.start = values.expand(*grid.shape, species)
            self._cells = {n: _copied(n, each, grid.shape) for n, each in model.parameters.items()}
            if self.is_followed:
                model._given.look_again()
        self.model = twin = copy.copy(model)
        twin.parameters = {name: values.detach() for name, values in self._cells.items()}
        self._cells |= twin._read_again()
        twin._given, twin.state = Given(), model._new_state()
        twin._discretised, twin._default_options = model._spare, dict(model._default_options)
        twin.state.array = self.start.detach().cpu().numpy()
        self._on_faces: dict[str, tuple[Tensor, ...]] = {}
        self._weights: list[Weights] = []

    @property
    def state(self) -> Tensor:
        """The model's, as (cells, species), sharing its memory."""
        return torch.as_tensor(self.model.state.array).flatten(0, -2)

    @property
    def tensors(self) -> list[Tensor]:
        """Those that get a gradient, each once, and `start` first."""
        return [self.start, *self._cells.values(), *self._closed_over.values()]

    def look_at(self, terms: Terms, times: Sequence[float], constants: dict[str, Any]) -> None:
        """Find what wants a gradient, and name what cannot get one, as the `constants` cannot."""
        original, conditions, self._terms = self._original, self.model._conditions, terms
        self.has_reaction, original._spare = terms.reaction is not None, terms.discretised
        with torch.set_grad_enabled(self.is_followed), failing_together(self.comm):
            self._cells = {name: each for name, each in self._cells.items() if wants_gradient(each)}
            if self.is_followed:
                self._weights = [terms.discretised.weights()]
                if terms.reaction is not None:
                    self._weights.append(terms.reaction.weights(self.state, times[0]))
                for name in conditions.specs:
                    own = times if name in conditions.moving else times[:1]
                    if found := weights_of(partial(_visit, conditions.visit, name, own)):
                        self._on_faces[name] = found
                self._name_constants(constants)
        groups = *(each.tensors for each in self._weights), *self._on_faces.values()
        self._closed_over = {id(tensor): tensor for group in groups for tensor in group}
        self._copies = [tensor.detach().clone() for tensor in self._closed_over.values()]
        self._names = self.comm.allreduce(set(self._cells), op=set.union)
        is_wanted = self.is_followed and any(tensor.requires_grad for tensor in self.tensors)
        self.is_followed = lowest_rank(self.comm, is_wanted) is not None

    def freeze(self, times: Sequence[float]) -> None:
        """Keep what the backward pass needs. It sees that the rates at `times` are the same."""
        discretised, reaction = self._terms
        self._times, self.last = list(times), self.state.clone()
        self._sources = [discretised]
        if lowest_rank(self.comm, bool(self._weights[0].obstacle)) is not None:
            known = discretised.function, discretised.inputs, self.last, times[0]
            self._sources.append(Discretisation(*known, compile=False))
        self._windows = discretised.evaluator.windows.saved()
        with failing_together(self.comm):
            rate = RateProduct(self._sources[-1], self._weights[0], self._names, self._on_faces)
            products: list[Product] = [rate]
            if reaction is not None:
                own = self._weights[1], self._names, self.grid.shape
                products.append(reaction_product(reaction, *own))
            self._name_those_without_slope(products)
        needed = [[p] * self.comm.allreduce(p.is_needed, MPI.LOR) for p in products]
        self.discretised, self.reaction = (*needed, [])[:2]
        is_live = discretised.inputs.conditions.moving or any(p.is_eager for p in products)
        self._signature = None
        if lowest_rank(self.comm, bool(is_live)) is not None:
            self._signature = self._signature_of(Equations(self._terms))

    def equations(self, *, imex: bool = False) -> Equations:
        """Return new equations with the values of the call, or raise if those are gone."""
        with failing_together(self.comm):
            for tensor, kept in zip(self._closed_over.values(), self._copies, strict=True):
                if not tensor.detach().allclose(kept, rtol=0, atol=0, equal_nan=True):
                    raise RuntimeError(_CHANGED.format(described(tensor), self.caller))
        self._terms.discretised.evaluator.windows.restore(self._windows)
        if self._signature is not None:
            now = self._signature_of(Equations(self._terms))
            with failing_together(self.comm):
                allowed = 1e-12 * self._signature[:, :1]
                if ((now - self._signature).abs() > allowed).any():
                    raise RuntimeError(_CHANGED.format("what a function closes over", self.caller))
        return Equations(self._terms, imex=imex)

    def gradients(self, by_start: Tensor, found: Iterable[tuple[Source, Tensor]]) -> list[Tensor]:
        """Return a gradient for each of `tensors`, from what the products have `found`."""
        totals: dict[object, Tensor] = {n: torch.zeros_like(t) for n, t in self._cells.items()}
        totals |= {key: torch.zeros_like(tensor) for key, tensor in self._closed_over.items()}
        unbounded = []
        for source, gradient in found:
            total = totals.get(source if isinstance(source, str) else id(source))
            if total is not None:  # Or only another rank wants it.
                total += gradient.sum_to_size(total.shape).to(total)
                unbounded += [name_of(source)] * (not total.isfinite().all())
        with failing_together(self.comm):
            if unbounded:
                warn_user(f"the gradient of {self.caller} by {unbounded[0]} is not finite")
        return [by_start.view(self.start.shape).to(self.start), *totals.values()]

    def _name_constants(self, constants: dict[str, Any]) -> None:
        given, conditions = self._original._given, self.model._conditions
        names = [name for name, value in constants.items() if wants_gradient(value)]
        names += [name for name in given.constant if name != "initial"]
        if "initial" in given.constant and not self.start.requires_grad:
            names.append("the model's own initial state")
        names += [
            f"{name}, which was 0 and required none when the model was made"
            for name, fluxes in conditions.dropped.items()
            if wants_gradient(fluxes)
        ]
        if CAPACITY in self._cells and not self._cells[CAPACITY].all():
            names.append("the capacity where that is 0")
        if names:
            warn_user(f"{self.caller} gives no gradient by {', '.join(names)}, which requires one")

    def _name_those_without_slope(self, products: Sequence[Product]) -> None:
        if names := [name_of(each) for product in products for each in product.without_slope()]:
            warn_user(
                f"{self.caller} gives no gradient by {', '.join(names)}, which is only compared or "
                "rounded; smooth the jump, as with tanh"
            )

    def _signature_of(self, equations: Equations) -> Tensor:
        """Return a few sums of the rates, which change with whatever a function closes over."""
        v, out, sums = equations.new_vec(), equations.new_vec(), []
        by_cell(v, "w").copy_(self.last)
        for discretised in self._sources:
            if discretised is not self._terms.discretised:
                equations = Equations(Terms(discretised))
            for time in self._times:
                equations.balance(time, v, out)
                sums.append(_sums(out))
        for product in self.reaction:
            if product.is_eager:  # It may be so for its weights alone.
                result, ones = self.last.new_empty(product.size), torch.ones_like(self.last)
                product.move_to(self._times[-1], self.last, ones[0])
                product.write(ones, ones[0], result)
                sums.append(torch.stack([result.abs().sum(), result.sum()]).cpu())
        v.destroy()
        out.destroy()
        return torch.stack(sums)


def name_of(source: Source) -> str:
    if not isinstance(source, str):
        return described(source)
    if source.startswith(("in ", "lower ", "upper ")):
        return "the diffusion"
    return source if " " in source else f"parameter {source!r}"


def _sums(vec: PETSc.Vec) -> Tensor:
    values = by_cell(vec, "r")
    return torch.stack([values.abs().sum(), values.sum()]).cpu()


def _visit(visit: Any, name: str, times: Sequence[float]) -> None:
    for time in times:
        visit(name, time)


def _copied(name: str, given: Any, shape: tuple[int, ...]) -> Tensor:
    """Return a parameter's own copy, with length 1 along the axes on which it was given so."""
    if not wants_gradient(given):
        return unexpanded(per_cell({name: given}, shape)[name], len(shape)).clone()
    values = real_tensor(given, f"parameter {name!r}", followed=True)
    per_cell({name: values}, shape)
    values = values.clone(memory_format=torch.contiguous_format)
    return values if values.ndim else values.view([1] * len(shape))
