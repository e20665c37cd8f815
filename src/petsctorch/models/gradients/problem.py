"""A model as it is at one call, and the tensors by which that call is differentiated."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from petsctorch.bridge.mpi_thread import keep_backward_passes_here
from petsctorch.codegen.tracing.weights import Losses, described, is_stale
from petsctorch.grid.field import Field
from petsctorch.models.arguments import evaluated, real_tensor
from petsctorch.models.cell_inputs import per_cell
from petsctorch.models.gradients.closed_over import ClosedOver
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

    The caller solves `model` with autograd off, `watching` it, and then calls `freeze`.

    Attributes:
        model: A copy of the user's.
        start: (*grid.shape, species), as autograd has followed it.
        may_follow: Whether autograd was on.
        is_followed: Whether any rank is known to want a gradient.
        names: The inputs in cells that want one.
        discretised, reaction: The products of the two `terms`, each in a list if it is needed.
        last: The state after the solve, as (cells, species).
    """

    def __init__(self, caller: str, model: PDE, start: Any, name: str) -> None:
        if not isinstance(model, PDE):
            raise TypeError(f"model must be a PDE or a ReactionDiffusion, not {model!r}")
        self.caller, self._original, self.grid, self.comm = (
            caller,
            model,
            model.grid,
            model.grid.comm,
        )
        keep_backward_passes_here()  # With autograd off too, as when a checkpoint will call again.
        self.may_follow, self.is_followed = torch.is_grad_enabled(), False
        shape, species = model.grid.shape, len(model.species)
        with failing_together(self.comm):
            given = start.array if isinstance(start, Field) else start
            with Losses() as losses:
                values = evaluated(given, name, species, model.coordinates(), followed=True)
            lossy = [name] * (self.may_follow and losses.miss([values]))
            self.start = values.expand(*shape, species)
            for each in (values, *model.parameters.values()):
                if isinstance(each, Tensor) and unpack_dual(each).tangent is not None:
                    raise NotImplementedError(f"{caller} has no derivative in forward mode")
            cells = {name: _copied(name, each, shape) for name, each in model.parameters.items()}
            if self.may_follow:
                model._given.look_again()
        self.model = twin = copy.copy(model)
        twin.parameters = {name: values.detach() for name, values in cells.items()}
        cells |= twin._read_again()
        self._warn(
            lossy + sorted(model._given.lossy) * self.may_follow,
            "gives no gradient by a tensor that the function for {} at most compares or reads as a "
            "number",
        )
        self._cells = {name: values for name, values in cells.items() if wants_gradient(values)}
        self.names: set[str] = self.comm.allreduce(set(self._cells), op=set.union)
        twin._given, twin.state, twin._discretised = Given(), model._new_state(), model._spare
        self._closed_over: ClosedOver | None = None
        self.restart()

    @property
    def state(self) -> Tensor:
        """The model's, as (cells, species), sharing its memory."""
        return torch.as_tensor(self.model.state.array).flatten(0, -2)

    @property
    def tensors(self) -> list[Tensor]:
        """Those that get a gradient, with `start` first."""
        weights = self._closed_over.tensors if self._closed_over else ()
        return [self.start, *self._cells.values(), *weights]

    def restart(self) -> None:
        self.state.view(self.start.shape).copy_(self.start.detach())
        self.model.time, self.model.step_size = self._original.time, self._original.step_size

    @contextlib.contextmanager
    def watching(self, terms: Terms, times: Sequence[float]) -> Iterator[None]:
        """Find what wants a gradient, before a solve of `terms` over the `times` and during it."""
        self.terms, self._original._spare = terms, terms.discretised
        if not self.may_follow:
            yield
            return
        with failing_together(self.comm):
            self._closed_over = self._closed_over or ClosedOver(terms, self.state, times)
        self._ask_around()
        with self._closed_over.watching():
            yield
        self._ask_around()

    def name_constants(self, constants: dict[str, Any]) -> None:
        """Warn of what wants a gradient and cannot get one, as the `constants` cannot."""
        given, conditions = self._original._given, self.model._conditions
        names = [name for name, value in constants.items() if wants_gradient(value)]
        names += [name for name in given.constant if name != "initial"]
        if "initial" in given.constant and not self.start.requires_grad:
            names.append("the model's own initial state")
        names += [
            f"{name} (0, and a constant, when the model was made)"
            for name, fluxes in conditions.dropped.items()
            if wants_gradient(fluxes)
        ]
        if CAPACITY in self._cells and not self._cells[CAPACITY].all():
            names.append("the capacity where that is 0")
        self._warn(names if self.may_follow else [], "gives no gradient by {}, which requires one")

    def freeze(self, times: Sequence[float]) -> None:
        """Keep what the backward pass needs. It sees that the rates at `times` are the same."""
        (discretised, reaction), closed_over = self.terms, self._closed_over
        assert closed_over is not None
        closed_over.keep_values()
        self._times, self.last, weights = list(times), self.state.clone(), closed_over.weights
        self._warn(
            list({each.obstacle for each in weights} - {""}),
            "takes its gradient eagerly, which is slower, because with the weights as variables {}",
        )
        faces = closed_over.on_faces.items()
        sources: list[tuple[Source, Tensor]] = [*self._cells.items()]
        sources += [(name, each) for name, own in faces for each in own]
        sources += [(each, each) for own in weights for each in own.tensors]
        self._warn(
            [name_of(source) for source, tensor in sources if is_stale(tensor)],
            "has used an old value of {}: it was computed from a tensor that has changed since. "
            "Compute it inside the function, or anew for each call",
        )
        self._sources = [discretised]
        if lowest_rank(self.comm, bool(weights[0].obstacle)) is not None:
            known = discretised.function, discretised.inputs, self.last, times[0]
            self._sources.append(Discretisation(*known, compile=False))
        self._windows = discretised.evaluator.windows.saved()
        with failing_together(self.comm):
            rate = RateProduct(self._sources[-1], weights[0], self.names, closed_over.on_faces)
            self._products: list[Product] = [rate]
            if reaction is not None:
                own = weights[1], self.names, self.grid.shape
                self._products.append(reaction_product(reaction, *own))
        needed = [[each] * self.comm.allreduce(each.is_needed, MPI.LOR) for each in self._products]
        self.discretised, self.reaction = (*needed, [])[:2]
        is_eager = any(each.is_eager for each in self._products)
        is_live = (
            lowest_rank(self.comm, is_eager or bool(self.model._conditions.moving)) is not None
        )
        self._signature = self._signature_now() if is_live else None

    def equations(self, *, imex: bool = False) -> Equations:
        """Return new equations with the values of the call, or raise if those are gone."""
        assert self._closed_over is not None
        changed = self._closed_over.changed()
        self.terms.discretised.evaluator.windows.restore(self._windows)
        if (kept := self._signature) is not None:
            is_same = (self._signature_now() - kept).abs() <= 1e-12 * kept[:, :1]
            changed += ["what a function closes over"] * bool((kept.isfinite() & ~is_same).any())
        with failing_together(self.comm):
            if changed:
                raise RuntimeError(_CHANGED.format(changed[0], self.caller))
        return Equations(self.terms, imex=imex)

    def gradients(self, by_start: Tensor, found: Iterable[tuple[Source, Tensor]]) -> list[Tensor]:
        """Return a gradient for each of `tensors`, from what the products have `found`."""
        weights = self.tensors[1 + len(self._cells) :]
        sources: dict[str | int, Source] = {name: name for name in self._cells}
        sources |= {id(tensor): tensor for tensor in weights}
        totals = dict(zip(sources, map(torch.zeros_like, self.tensors[1:]), strict=True))
        for source, gradient in found:
            total = totals.get(source if isinstance(source, str) else id(source))
            if total is not None:  # Or only another rank wants it.
                total += gradient.sum_to_size(total.shape).to(total)
        self._warn(
            [name_of(sources[key]) for key, total in totals.items() if not total.isfinite().all()],
            "has a gradient by {} that is not finite",
        )
        slopes = [product.slopes() for product in self._products]
        flat = (key for key in sources if {each[key] for each in slopes if key in each} == {False})
        self._warn(
            [name_of(sources[key]) for key in flat],
            "gives 0 as the gradient by {}, which is at most compared, rounded or read as a number",
        )
        return [by_start.view(self.start.shape).to(self.start), *totals.values()]

    def _ask_around(self) -> None:
        is_wanted = any(tensor.requires_grad for tensor in self.tensors)
        self.is_followed = lowest_rank(self.comm, is_wanted) is not None

    def _warn(self, names: list[str], message: str) -> None:
        with failing_together(self.comm):  # Warnings may be errors.
            if names:
                warn_user(f"{self.caller} {message.format(', '.join(dict.fromkeys(names)))}")

    def _signature_now(self) -> Tensor:
        """Return a few sums of the rates, which change with whatever a function closes over."""
        values = []
        for terms in (self.terms, *map(Terms, self._sources[1:])):
            equations = Equations(terms)
            v, out = equations.new_vec(), equations.new_vec()
            by_cell(v, "w").copy_(self.last)
            for time in self._times:
                equations.balance(time, v, out)
                values.append(_sums(by_cell(out, "r")))
            v.destroy()
            out.destroy()
        with failing_together(self.comm):
            for product in self._products[1:]:
                if product.is_eager:  # It may be so for its weights alone.
                    result, ones = self.last.new_empty(product.size), torch.ones_like(self.last)
                    product.move_to(self._times[-1], self.last, ones[0])
                    product.write(ones, ones[0], result)
                    values.append(_sums(result))
        return torch.stack(values)


def name_of(source: Source) -> str:
    if not isinstance(source, str):
        return described(source)
    if source.startswith(("in ", "lower ", "upper ")):
        return "the diffusion"
    return source if " " in source else f"parameter {source!r}"


def _sums(values: Tensor) -> Tensor:
    return torch.stack([values.abs().sum(), values.sum()]).cpu()


def _copied(name: str, given: Any, shape: tuple[int, ...]) -> Tensor:
    """Return a parameter's own copy, with length 1 along the axes on which it was given so."""
    if not wants_gradient(given):
        return unexpanded(per_cell({name: given}, shape)[name], len(shape)).clone()
    values = real_tensor(given, f"parameter {name!r}", followed=True)
    per_cell({name: values}, shape)
    values = values.clone(memory_format=torch.contiguous_format)
    return values if values.ndim else values.view([1] * len(shape))
