"""A discretised rate and its Jacobian on PETSc's Vecs, for any solver."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.devices import vec_type_for
from petsctorch.models.pde.discretisation import Discretisation
from petsctorch.models.pde.jacobian import Jacobian
from petsctorch.models.pde.setting import INERTIA, UNITS, WEIGHTS
from petsctorch.models.reaction import Reaction
from petsctorch.models.stepping.system import ENDINGS, by_cell


class Terms(NamedTuple):
    """A model's rate: what is discretised, plus perhaps a reaction that runs on its own."""

    discretised: Discretisation
    reaction: Reaction | None = None


class Rows:
    """`weights` (`inertia` v' - rates) for v = u / `units`. Collective.

    The rates are divided by the capacity, unless that is 0. With `imex` the Jacobian leaves out the
    reaction. Faults are kept as `stepping.system.System` says, and no method raises them.
    """

    def __init__(self, terms: Terms, *, imex: bool = False) -> None:
        self._terms, self._imex = terms, imex
        inputs, self._evaluator = terms.discretised.inputs, terms.discretised.evaluator
        self._mesh, self._species = inputs.mesh, inputs.setting.species
        self.fault: BaseException | None = None
        self.device = self._evaluator.windows[UNITS].device
        self.units = self.weights = self._evaluator.windows[UNITS].new_ones(self._species)
        self.amend_blocks: Callable[[float, Tensor, Tensor], None] | None = None
        self.jacobian: Jacobian | None = None

    @property
    def units(self) -> Tensor:
        return self._units

    @units.setter
    def units(self, units: Tensor) -> None:
        self._units = units
        self._evaluator.windows.replace(UNITS, units)

    @property
    def weights(self) -> Tensor:
        """(species,), or shaped as `inertia`."""
        return self._weights

    @weights.setter
    def weights(self, weights: Tensor) -> None:
        self._weights, own = weights, self._evaluator.windows[WEIGHTS]
        self._is_weighted = bool((weights != 1).any())
        self._evaluator.windows.replace(
            WEIGHTS, weights.view(own.shape) if weights.ndim > 1 else weights
        )

    @property
    def inertia(self) -> Tensor | None:
        windows = self._evaluator.windows
        return windows[INERTIA].view(-1, self._species) if windows.is_algebraic else None

    @property
    def _has_blocks(self) -> bool:
        return self._terms.reaction is not None and not self._imex

    def forget_fault(self) -> None:
        if not isinstance(self.fault, ENDINGS):
            self.fault = None
        self._evaluator.flagged_cell(forget=True)
        if self._terms.reaction and self._terms.reaction.flags is not None:
            self._terms.reaction.flags.zero_()

    def fetch_fault(self) -> None:
        flags = self._terms.reaction.flags if self._terms.reaction else None
        name, cell = "rate", self._evaluator.flagged_cell()
        if flags is not None and flags.any():
            name, cell = "reaction", int(flags.argmax())
        if self.fault is None and cell is not None:
            where = self._mesh.cell_name(cell)
            self.fault = FloatingPointError(f"the {name} is not finite in cell {where}")

    def new_vec(self) -> PETSc.Vec:
        grid = self._mesh.grid
        vec = PETSc.Vec().create(grid.comm)
        sizes = (math.prod(each) * self._species for each in (grid.shape, grid.sizes))
        vec.setSizes(tuple(sizes), self._species)
        vec.setType(vec_type_for(self.device))
        return vec

    def new_jacobian(self, *, assembled: bool) -> PETSc.Mat:
        """Return the one matrix that `fill_jacobian` fills from now on, and `destroy` frees."""
        if self.jacobian is not None:
            self.jacobian.destroy()
        self.jacobian = Jacobian(
            self._terms.discretised, assembled=assembled, has_blocks=self._has_blocks
        )
        return self.jacobian.matrix

    def destroy(self) -> None:
        if self.jacobian is not None:
            self.jacobian.destroy()
        self.jacobian = None

    def balance(self, time: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
        """Write `weights` times the rates, those of algebraic equations too."""
        self._write_rows(time, by_cell(v, "r"), None, by_cell(out, "w"), self._terms.reaction)

    def fill_jacobian(self, time: float, v: PETSc.Vec, shift: float) -> None:
        """Write `weights` (`shift` `inertia` - the rates' derivative by v)."""
        jacobian, values = self.jacobian, by_cell(v, "r")
        assert jacobian is not None
        at, change = values, None
        if self.amend_blocks is not None and self._terms.reaction is None:
            with contextlib.suppress(Exception):  # The rates themselves meet and report it.
                at, change = self._amendment(time, values)
        if jacobian.needs_state:
            self._evaluator.load(at)
        write = partial(self._write_jacobian, time, at, shift, change)
        if not self._guarded(write, "Jacobian", time, values, None):
            jacobian.spoil()
        jacobian.finish()

    def spare_idle_rows(self, residual: PETSc.Vec, update: PETSc.Vec) -> None:
        """See `Jacobian.spare_idle_rows`."""
        assert self.jacobian is not None
        self.jacobian.spare_idle_rows(by_cell(residual, "r"), by_cell(update, "rw"))

    def _write_rows(
        self, time: float, v: Tensor, v_dot: Tensor | None, out: Tensor, reaction: Reaction | None
    ) -> None:
        self._evaluator.load(v)
        write = partial(_rows_at, self._terms.discretised, time, v, v_dot, out)
        if self._guarded(write, "rate", time, v, out) and reaction is not None:
            self._add_reaction(time, v, 1.0 if v_dot is None else -1.0, out)

    def _add_reaction(self, time: float, v: Tensor, factor: float, out: Tensor) -> None:
        assert self._terms.reaction is not None
        rates = torch.zeros_like(out) if self._is_weighted else out
        add = partial(self._terms.reaction.add_rates, v, self.units, time, factor, rates)
        self._guarded(add, "reaction", time, v, rates)
        if self._is_weighted:
            out.addcmul_(rates, self.weights)

    def _write_jacobian(self, time: float, v: Tensor, shift: float, change: Tensor | None) -> bool:
        assert self.jacobian is not None
        if self.jacobian.needs_state or self._evaluator.windows.is_unread:
            self._evaluator.windows.move_to(time)
        blocks = partial(self._write_blocks, time) if self._has_blocks else None
        is_finite = self.jacobian.write(v, shift, blocks)
        if change is not None:
            self.jacobian.add_to_blocks(change)
        return is_finite

    def _write_blocks(self, time: float, v: Tensor, diagonal: Tensor, blocks: Tensor) -> bool:
        reaction = self._terms.reaction
        assert reaction is not None
        if self.amend_blocks is None and not self._is_weighted:
            return reaction.write_blocks(v, self.units, time, diagonal, blocks)
        finite = reaction.write_blocks(v, self.units, time, torch.zeros_like(v[:1]), blocks)
        if self.amend_blocks is not None:
            self.amend_blocks(time, v, blocks)
        blocks.mul_(self.weights[..., None]).diagonal(dim1=1, dim2=2).add_(diagonal)
        return finite

    def _amendment(self, time: float, v: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a state at which to take the Jacobian, and what to add to its blocks.

        Just above zero a sink's own slope is so steep that nothing else would survive beside it.
        """
        local, nothing = self._terms.discretised.local(v), torch.zeros_like(v[:1])
        assert self.amend_blocks is not None
        local.write_blocks(v, self.units, time, nothing, own := v.new_empty(*v.shape, v.shape[1]))
        self.amend_blocks(time, v, amended := own.clone())
        if amended.equal(own):
            return v, None
        at = v.masked_fill((amended != own).any(dim=1), 0.0)
        local.write_blocks(at, self.units, time, nothing, own)
        change = amended.sub_(own)
        return at, change if self.inertia is None else change * self.inertia[..., None]

    def _guarded(
        self, compute: Callable[[], bool], name: str, time: float, v: Tensor, out: Tensor | None
    ) -> bool:
        """Return whether all went well. An exception leaves NaN in `out`.

        `compute` must be no closure, through which a traceback would keep PETSc's Vecs.
        """
        try:
            # No shorter step may get past an ending.
            is_finite = None if isinstance(self.fault, ENDINGS) else compute()
        except (Exception, *ENDINGS) as error:
            error.add_note(f"(in a user's function, at t = {time:g})")
            if self.fault is None or isinstance(error, ENDINGS):
                self.fault = error
            is_finite = None
        if is_finite or out is None:
            return bool(is_finite)
        if is_finite is None:
            out.fill_(math.nan)
        # Where the state is bad already, the fault lies elsewhere.
        elif self.fault is None and v.isfinite().all() and not out.isfinite().all():
            cell = int((~out.isfinite().all(dim=1)).nonzero()[0])
            self.fault = FloatingPointError(
                f"the {name} is not finite in cell {self._mesh.cell_name(cell)} at t = {time:g}, "
                f"where the state is {(v[cell] * self.units).tolist()}"
            )
        return False


def _rows_at(
    terms: Discretisation, time: float, v: Tensor, v_dot: Tensor | None, out: Tensor
) -> bool:
    terms.evaluator.windows.move_to(time)
    return terms.evaluator.write_rows(v, v_dot, out)
