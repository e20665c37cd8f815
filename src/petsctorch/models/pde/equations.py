"""A discretised rate as the callbacks of PETSc's TS, or of a steady solve."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from petsc4py import PETSc
from torch import Tensor

from petsctorch.bridge.devices import vec_type_for
from petsctorch.models.pde.algebraic import settle
from petsctorch.models.pde.discretisation import Discretisation
from petsctorch.models.pde.jacobian import Jacobian
from petsctorch.models.pde.setting import INERTIA, UNITS, WEIGHTS
from petsctorch.models.reaction import Reaction
from petsctorch.models.stepping.forcing import forced_terms
from petsctorch.models.stepping.system import ENDINGS, by_cell


class Terms(NamedTuple):
    """A model's rate: what is discretised, plus perhaps a reaction that runs on its own."""

    discretised: Discretisation
    reaction: Reaction | None = None


class Equations:
    """The `stepping.system.System` of one solve. Collective.

    Its rows are `weights` (`inertia` v' - rates), where the rates are divided by the capacity,
    unless that is 0. With `imex` the reaction is explicit.
    """

    def __init__(self, terms: Terms, *, imex: bool = False) -> None:
        self._terms, self._imex = terms, imex
        self._mesh, self._species = (
            terms.discretised.inputs.mesh,
            terms.discretised.inputs.setting.species,
        )
        self._evaluator, self._ts = terms.discretised.evaluator, None
        self.fault: BaseException | None = None
        self.device = self._evaluator.windows[UNITS].device
        self.units = self.weights = torch.ones(
            self._species, dtype=torch.float64, device=self.device
        )
        self._forced = self.units.new_zeros((2, self._species))
        self.time_at: Callable[[float], float] = float
        self.amend_blocks: Callable[[float, Tensor, Tensor], None] | None = None
        self.stage_time, self.solves_for_slope = math.nan, False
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

    def adopt(self, terms: Terms) -> None:
        """Go on with other parameters, or another function."""
        self._terms = terms
        if terms.discretised.evaluator is not self._evaluator:
            self._evaluator = terms.discretised.evaluator
            self.units, self.weights = self._units, self._weights
            if self._ts is not None and (old := self.jacobian) is not None:
                operator = self._ts.getSNES().getJacobian()[0]
                kinds = old.matrix.getType() != "python", operator.getType() == "mffd"
                self._ts.getSNES().getKSP().reset()
                self._attach_jacobian(self._ts, *kinds)

    def settle(self, time: float, v: PETSc.Vec, span: float) -> None:
        assert self._ts is not None
        settle(self, self._ts, time, v, span)

    def forget_fault(self) -> None:
        if not isinstance(self.fault, ENDINGS):
            self.fault = None
        self._evaluator.flagged_cell(forget=True)
        if self._terms.reaction and self._terms.reaction.flags is not None:
            self._terms.reaction.flags.zero_()

    def fetch_fault(self) -> None:
        flags = self._terms.reaction.flags if self._terms.reaction else None
        if flags is not None and flags.any():
            name, cell = "reaction", int(flags.argmax())
        else:
            name, cell = "rate", self._evaluator.flagged_cell()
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
        has_blocks = self._terms.reaction is not None and not self._imex
        if self.jacobian is not None:
            self.jacobian.destroy()
        self.jacobian = Jacobian(
            self._terms.discretised, assembled=assembled, has_blocks=has_blocks
        )
        return self.jacobian.matrix

    def attach_explicitly(self, ts: PETSc.TS) -> None:
        ts.setRHSFunction(lambda ts, clock, v, out: self.rates(self.time_at(clock), v, out))

    def attach_implicitly(self, ts: PETSc.TS, *, assembled: bool, matrix_free: bool) -> None:
        is_split = self._imex and self._terms.reaction is not None
        self._ts, self._has_explicit_part = ts, matrix_free or is_split
        if is_split:
            ts.setRHSFunction(self._reaction_rates)
        elif matrix_free:
            # With no explicit part ARKIMEX solves for its first slope, and misscales the operator.
            ts.setRHSFunction(lambda ts, clock, v, out: out.zeroEntries())
        ts.setIFunction(self._residual)
        self._attach_jacobian(ts, assembled, keeps_operator=False)

    def destroy(self) -> None:
        if self.jacobian is not None:
            self.jacobian.destroy()
        self.jacobian = self._ts = None

    def rates(self, time: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
        self.balance(time, v, out)
        if (inertia := self.inertia) is not None:
            by_cell(out, "rw").mul_(inertia)

    def balance(self, time: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
        """Write `weights` times the rates, those of algebraic equations too."""
        self._write_rows(time, by_cell(v, "r"), None, by_cell(out, "w"), self._terms.reaction)

    def fill_jacobian(self, time: float, v: PETSc.Vec, shift: float) -> None:
        """Write `weights` (`shift` `inertia` - the rates' derivative by v)."""
        jacobian, values = self.jacobian, by_cell(v, "r")
        assert jacobian is not None
        at, change = values, None
        if self.amend_blocks is not None and (self._imex or self._terms.reaction is None):
            with contextlib.suppress(Exception):  # The rates themselves meet and report it.
                at, change = (values, None) if self._imex else self._amendment(time, values)
        if jacobian.needs_state:
            self._evaluator.load(at)
        write = partial(self._write_jacobian, time, at, shift, change)
        if not self._guarded(write, "Jacobian", time, values, None):
            jacobian.spoil()
        jacobian.finish()

    def local_rates(self, time: float, v: Tensor) -> Tensor:
        out = torch.zeros_like(v)
        try:
            if local := self._local(v):
                local.add_rates(v, self.units, time, 1.0, out)
        except (Exception, *ENDINGS) as error:
            self.fault = error if isinstance(error, ENDINGS) else self.fault
            out.fill_(math.nan)
        return out if self.inertia is None else out.mul_(self.inertia)

    def measure_forcing(self, times: Tensor, v: Tensor) -> None:
        with contextlib.suppress(Exception):  # The steps themselves meet and report it.
            if self.has_events(times, v):
                terms = forced_terms(partial(self._linearised, v), times)
                self._forced = terms.amax(dim=1) * self.units

    def term_sizes(self, time: float, v: Tensor, step: float) -> Tensor:
        blocks = v.new_zeros((*v.shape, self._species))
        with contextlib.suppress(Exception):
            if local := self._local(v):
                local.write_blocks(v, self.units, time, torch.zeros_like(v[:1]), blocks)
        damping = blocks.abs_().diagonal(dim1=1, dim2=2) + 1 / step
        terms = (blocks.mul_(v.abs()[:, None]).sum(dim=2) / damping).amax(dim=0)
        change, most = self._forced / self.units
        return terms + most.minimum(change / damping.amin(dim=0))

    def has_events(self, times: Tensor, v: Tensor, last_v: Tensor | None = None) -> bool:
        discretised, reaction = self._terms
        try:
            if discretised.function.takes_time:
                reaction = discretised.local(v, sloping=True)
            if last_v is not None and not (reaction and reaction.can_mask_events):
                return False
            return (last_v is None and discretised.inputs.conditions.has_events(times)) or bool(
                reaction and reaction.has_events(v, self.units, times, last_v).any()
            )
        except (Exception, *ENDINGS) as error:  # Short steps will find when it begins.
            self.fault = error if isinstance(error, ENDINGS) else self.fault
            return True

    def _local(self, v: Tensor) -> Reaction | None:
        discretised, reaction = self._terms
        return reaction if reaction or discretised.function.is_constant else discretised.local(v)

    def _linearised(self, v: Tensor, time: float) -> tuple[Tensor, Tensor]:
        """Only the rates' changes with the time count, so the neighbours may be stale."""
        rates, damping, local = torch.zeros_like(v), torch.zeros_like(v), self._local(v)
        self._evaluator.load(v, exchange=False)
        self._evaluator.windows.move_to(time)
        self._evaluator.write_rows(v, None, rates)
        if local:
            own, damping = local.linearised(v, self.units, time)
            rates += own * (local is self._terms.reaction)
        return rates if self.inertia is None else rates * self.inertia, damping

    def _attach_jacobian(self, ts: PETSc.TS, assembled: bool, keeps_operator: bool) -> None:
        matrix = self.new_jacobian(assembled=assembled)
        ts.setIJacobian(self._update_jacobian, None if keeps_operator else matrix, matrix)

    def _residual(
        self, ts: PETSc.TS, clock: float, v: PETSc.Vec, v_dot: PETSc.Vec, out: PETSc.Vec
    ) -> None:
        unknown = ts.getSNES().getSolution()
        if not (unknown or self._has_explicit_part) and ts.getType() in ("arkimex", "dirk"):
            # It looks for rows that ignore v', and would take those with rates over 1e16 for such.
            v_dot.copy(out)
            return
        if unknown in (v, v_dot):  # As a solve begins; a line search passes vectors of its own.
            self.solves_for_slope = unknown == v_dot
        # PETSc up to 3.26.0 asks for the slope at the time of an earlier stage.
        self.stage_time = self.time_at(ts.getTime() if self.solves_for_slope else clock)
        if self.solves_for_slope and self.inertia is not None:  # Any algebraic slope will do.
            self.rates(self.stage_time, v, out)
            out.aypx(-1.0, v_dot)
            return
        reaction = None if self._imex else self._terms.reaction
        vectors = by_cell(v, "r"), by_cell(v_dot, "r"), by_cell(out, "w")
        self._write_rows(self.stage_time, *vectors, reaction)

    def _reaction_rates(self, ts: PETSc.TS, clock: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
        out.zeroEntries()
        self._add_reaction(self.time_at(clock), by_cell(v, "r"), 1.0, by_cell(out, "rw"))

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

    def _update_jacobian(
        self, ts: PETSc.TS, clock: float, v: PETSc.Vec, _: PETSc.Vec, shift: float, *mats: PETSc.Mat
    ) -> None:
        assert self.jacobian is not None
        if self.solves_for_slope:
            # ARKIMEX takes a shift of 1 / ε for infinite, which it is not in every unit of time.
            self.jacobian.become(shift)
        else:
            self.fill_jacobian(self.time_at(clock), v, shift)
        if mats[0] != mats[1]:  # A matrix-free operator learns its new state this way.
            mats[0].assemble()

    def _write_jacobian(self, time: float, v: Tensor, shift: float, change: Tensor | None) -> bool:
        assert self.jacobian is not None
        has_blocks = self._terms.reaction is not None and not self._imex
        if self.jacobian.needs_state or self._evaluator.windows.is_unread:
            self._evaluator.windows.move_to(time)
        blocks = partial(self._write_blocks, time) if has_blocks else None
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

    def _amendment(self, time: float, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return a state at which to take the Jacobian, and what to add to its blocks.

        Just above zero a sink's own slope is so steep that nothing else would survive beside it.
        """
        local, nothing = self._terms.discretised.local(v), torch.zeros_like(v[:1])
        assert self.amend_blocks is not None
        local.write_blocks(v, self.units, time, nothing, own := v.new_empty(*v.shape, v.shape[1]))
        self.amend_blocks(time, v, amended := own.clone())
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
