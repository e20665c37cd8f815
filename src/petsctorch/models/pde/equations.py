"""A discretised rate as the callbacks of PETSc's TS."""

import contextlib
import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from petsc4py import PETSc
from torch import Tensor

from petsctorch.models.pde.algebraic import settle
from petsctorch.models.pde.rows import Rows, Terms
from petsctorch.models.pde.setting import CAPACITY
from petsctorch.models.reaction import Reaction
from petsctorch.models.stepping.forcing import forced_terms
from petsctorch.models.stepping.system import ENDINGS, by_cell


class Equations(Rows):
    """The `stepping.system.System` of one solve. With `imex` the reaction is explicit."""

    def __init__(self, terms: Terms, *, imex: bool = False) -> None:
        super().__init__(terms, imex=imex)
        self._ts: PETSc.TS | None = None
        self._forced = self.units.new_zeros((2, self._species))
        self.time_at: Callable[[float], float] = float
        self.stage_time, self.solves_for_slope, self.shift = math.nan, False, math.nan

    @cached_property
    def amounts(self) -> Tensor | None:
        inputs = self._terms.discretised.inputs
        mesh, has_capacity = inputs.mesh, CAPACITY in inputs.setting.inputs
        if not (has_capacity or mesh.radial_power or any(e is not None for e in mesh.edges)):
            return None
        volumes = mesh.volumes().reshape(-1, 1).to(self.device)
        return volumes * inputs.owned(CAPACITY).to(self.device) if has_capacity else volumes

    def destroy(self) -> None:
        super().destroy()
        self._ts = None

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

    def rates(self, time: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
        self.balance(time, v, out)
        if (inertia := self.inertia) is not None:
            by_cell(out, "rw").mul_(inertia)

    def explicit_blocks(self, time: float, v: PETSc.Vec) -> Tensor:
        """Return (cells, n, n), minus the reaction's Jacobian."""
        values = by_cell(v, "r")
        blocks = values.new_zeros((*values.shape, self._species))
        write = partial(self._write_blocks, time, values, torch.zeros_like(values[:1]), blocks)
        self._guarded(write, "Jacobian", time, values, None)
        return blocks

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

    def _update_jacobian(
        self, ts: PETSc.TS, clock: float, v: PETSc.Vec, _: PETSc.Vec, shift: float, *mats: PETSc.Mat
    ) -> None:
        assert self.jacobian is not None
        if self.solves_for_slope:
            # ARKIMEX takes a shift of 1 / ε for infinite, which it is not in every unit of time.
            self.jacobian.become(shift)
        else:
            self.fill_jacobian(self.time_at(clock), v, shift)
            self.shift = shift
        if mats[0] != mats[1]:  # A matrix-free operator learns its new state this way.
            mats[0].assemble()
