"""u' + A u = inflow + reaction(u), as the callbacks of PETSc's TS."""

import contextlib
import math
from collections.abc import Callable
from functools import partial

import torch
from petsc4py import PETSc

from petsctorch.models.diffusion import Diffusion
from petsctorch.models.mesh import Mesh
from petsctorch.models.reaction import Reaction
from petsctorch.models.stepping.forcing import forced_terms
from petsctorch.models.stepping.system import ENDINGS, by_cell
from petsctorch.solvers.mat.stencil.matrix import StencilMatrix

# In a step of this many times a cell's diffusion time, the rounding of the stencil's product
# would show as a gain or loss of mass.
_STIFF = 1e5


class Equations:
    """The `stepping.system.System` of one solve. Collective.

    Diffusion couples no species, so it has the same stencil in any units.
    """

    def __init__(
        self, mesh: Mesh, species: int, diffusion: Diffusion, reaction: Reaction | None, imex: bool
    ) -> None:
        self._mesh, self._species, self._diffusion = mesh, species, diffusion
        self.reaction, self._is_implicit = reaction, reaction is not None and not imex
        self.fault: BaseException | None = None
        self.device = device = diffusion.device
        self.units = torch.ones(species, dtype=torch.float64, device=device)
        self._forced = self.units.new_zeros((2, species))
        self.time_at: Callable[[float], float] = float
        self.amend_blocks: Callable[[float, torch.Tensor, torch.Tensor], None] | None = None
        self.stage_time, self.solves_for_slope = math.nan, False
        self._operator = StencilMatrix(
            mesh.grid, diffusion.coefficients, dof=species, device=device
        )
        self._jacobian: StencilMatrix | None = None
        self._assembled: PETSc.Mat | None = None
        self._shift, self._matrix_state = math.nan, -1

    def forget_fault(self) -> None:
        if not isinstance(self.fault, ENDINGS):
            self.fault = None
        if self.reaction and self.reaction.flags is not None:
            self.reaction.flags.zero_()

    def fetch_fault(self) -> None:
        flags = self.reaction.flags if self.reaction else None
        if self.fault is None and flags is not None and flags.any():
            cell = self._mesh.cell_name(int(flags.argmax()))
            self.fault = FloatingPointError(f"the reaction is not finite in cell {cell}")

    def new_vec(self) -> PETSc.Vec:
        return self._operator.createVecRight()

    def attach_explicitly(self, ts: PETSc.TS) -> None:
        ts.setRHSFunction(lambda ts, clock, v, out: self.rates(self.time_at(clock), v, out))

    def attach_implicitly(self, ts: PETSc.TS, *, assembled: bool, matrix_free: bool) -> None:
        coefficients, centre = dict(self._operator.coefficients), self._diffusion.centre
        grid, n = self._mesh.grid, self._species
        self._has_explicit_part = matrix_free or bool(self.reaction and not self._is_implicit)
        if matrix_free:
            # With no explicit part ARKIMEX solves for its first slope, and misscales the operator.
            ts.setRHSFunction(lambda ts, clock, v, out: out.zeroEntries())
        if self._is_implicit:
            diagonal = coefficients[centre]
            constant = diagonal.numel() == n
            self._diagonal = diagonal if constant else diagonal.expand(*grid.shape, n)
            self._diagonal = self._diagonal.reshape(-1, n)
            coefficients[centre] = diagonal.new_zeros(()).expand(*grid.shape, n, n)
        elif self.reaction:
            ts.setRHSFunction(self._reaction_rates)
        self._jacobian = StencilMatrix(grid, coefficients, dof=n, device=self.device)
        self._assembled = self._jacobian.to_aij() if assembled else None
        matrix = self._assembled or self._jacobian
        ts.setIFunction(self._residual)
        ts.setIJacobian(self._update_jacobian, matrix, matrix)

    def destroy(self) -> None:
        for matrix in (self._operator, self._jacobian, self._assembled):
            if matrix is not None:
                matrix.destroy()

    def rates(self, time: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
        self._operator.mult(v, out)
        out.scale(-1.0)
        self._add_sources(self.reaction, time, v, 1.0, out)

    def local_rates(self, time: float, v: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(v)
        try:
            if self.reaction:
                self.reaction.add_rates(v, self.units, time, 1.0, out)
        except (Exception, *ENDINGS) as error:
            self.fault = error if isinstance(error, ENDINGS) else self.fault
            out.fill_(math.nan)
        return out

    def measure_forcing(self, times: torch.Tensor, v: torch.Tensor) -> None:
        with contextlib.suppress(Exception):  # The steps themselves meet and report it.
            if self.has_events(times, v):
                terms = forced_terms(partial(self._linearised, v), times)
                self._forced = terms.amax(dim=1) * self.units

    def term_sizes(self, time: float, v: torch.Tensor, step: float) -> torch.Tensor:
        blocks = v.new_zeros((*v.shape, self._species))
        with contextlib.suppress(Exception):
            if self.reaction:
                self.reaction.write_blocks(v, self.units, time, torch.zeros_like(v[:1]), blocks)
        damping = blocks.abs_().diagonal(dim1=1, dim2=2) + 1 / step
        terms = (blocks.mul_(v.abs()[:, None]).sum(dim=2) / damping).amax(dim=0)
        change, most = self._forced / self.units
        return terms + most.minimum(change / damping.amin(dim=0))

    def has_events(
        self, times: torch.Tensor, v: torch.Tensor, last_v: torch.Tensor | None = None
    ) -> bool:
        reaction = self.reaction
        if last_v is not None and not (reaction and reaction.can_mask_events):
            return False
        try:
            return (last_v is None and self._diffusion.has_events(times)) or bool(
                reaction and reaction.has_events(v, self.units, times, last_v).any()
            )
        except (Exception, *ENDINGS) as error:  # Short steps will find when it begins.
            self.fault = error if isinstance(error, ENDINGS) else self.fault
            return True

    def _linearised(self, v: torch.Tensor, time: float) -> tuple[torch.Tensor, torch.Tensor]:
        rates, damping = torch.zeros_like(v), torch.zeros_like(v)
        if self.reaction:
            rates, damping = self.reaction.linearised(v, self.units, time)
        self._diffusion.add_inflow(rates, time, 1 / self.units)
        return rates, damping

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
        if ts.getTimeStep() * self._diffusion.fastest > _STIFF:
            self._diffusion.multiply_by_fluxes(by_cell(v, "r"), by_cell(out, "w"))
        else:
            self._operator.mult(v, out)
        out.axpy(1.0, v_dot)
        reaction = self.reaction if self._is_implicit else None
        self._add_sources(reaction, self.stage_time, v, -1.0, out)

    def _reaction_rates(self, ts: PETSc.TS, clock: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
        out.zeroEntries()
        self._add_sources(self.reaction, self.time_at(clock), v, 1.0, out, inflow=False)

    def _add_sources(
        self,
        reaction: Reaction | None,
        time: float,
        v: PETSc.Vec,
        factor: float,
        out: PETSc.Vec,
        *,
        inflow: bool = True,
    ) -> None:
        values, rates = by_cell(v, "r"), by_cell(out, "rw")
        add = partial(self._add_rates, reaction, values, time, factor, rates, inflow)
        self._guarded(add, "reaction", time, values, rates)

    def _add_rates(
        self,
        reaction: Reaction | None,
        v: torch.Tensor,
        time: float,
        factor: float,
        rates: torch.Tensor,
        inflow: bool,
    ) -> bool:
        if inflow:
            self._diffusion.add_inflow(rates, time, factor / self.units)
        return reaction is None or reaction.add_rates(v, self.units, time, factor, rates)

    def _update_jacobian(
        self, ts: PETSc.TS, clock: float, v: PETSc.Vec, _: PETSc.Vec, shift: float, *mats: PETSc.Mat
    ) -> None:
        assert self._jacobian is not None
        coefficients, centre = self._jacobian.coefficients, self._diffusion.centre
        # Methods may scale or shift the matrix that they were given, as ARKIMEX does at its start.
        altered = mats[1].stateGet() != self._matrix_state
        changed = altered or self._is_implicit or shift != self._shift or self.solves_for_slope
        if self.solves_for_slope:
            # ARKIMEX takes a shift of 1 / ε for infinite, which it is not in every unit of time.
            self._jacobian.zeroEntries()
            self._jacobian.shift(shift)
        else:
            for offset, coefficient in coefficients.items() if altered else ():
                if offset != centre:
                    coefficient.copy_(self._operator.coefficients[offset])
            if self._is_implicit:
                values, time = by_cell(v, "r"), self.time_at(clock)
                blocks = coefficients[centre].view(*values.shape, self._species)
                write = partial(self._write_blocks, values, time, self._diagonal + shift, blocks)
                self._guarded(write, "reaction's Jacobian", time, values, blocks)
            elif changed:
                coefficients[centre].copy_(self._operator.coefficients[centre] + shift)
        # An unchanged matrix keeps its preconditioner.
        if changed:
            self._jacobian.assemble()
            if self._assembled is not None:
                self._jacobian.to_aij(out=self._assembled)
        self._shift = shift
        self._matrix_state = -1 if self.solves_for_slope else mats[1].stateGet()
        if mats[0] != mats[1]:  # A matrix-free operator learns its new state this way.
            mats[0].assemble()

    def _write_blocks(
        self, v: torch.Tensor, time: float, diagonal: torch.Tensor, blocks: torch.Tensor
    ) -> bool:
        assert self.reaction is not None
        if self.amend_blocks is None:
            return self.reaction.write_blocks(v, self.units, time, diagonal, blocks)
        finite = self.reaction.write_blocks(v, self.units, time, torch.zeros_like(v[:1]), blocks)
        self.amend_blocks(time, v, blocks)
        blocks.diagonal(dim1=1, dim2=2).add_(diagonal)
        return finite

    def _guarded(
        self,
        compute: Callable[[], bool],
        name: str,
        time: float,
        v: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """`compute` must be no closure, through which a traceback would keep PETSc's Vecs."""
        if isinstance(self.fault, ENDINGS):  # No shorter step may get past it.
            out.fill_(math.nan)
            return
        try:
            if compute():
                return
        except (Exception, *ENDINGS) as error:
            error.add_note(f"(in a user's function, at t = {time:g})")
            if self.fault is None or isinstance(error, ENDINGS):
                self.fault = error
            out.fill_(math.nan)
            return
        # Where the state is bad already, the fault lies elsewhere.
        bad = ~out.flatten(1).isfinite().all(dim=1)
        if self.fault is None and v.isfinite().all() and bad.any():
            cell = int(bad.nonzero()[0])
            self.fault = FloatingPointError(
                f"the {name} is not finite in cell {self._mesh.cell_name(cell)} at t = {time:g}, "
                f"where the state is {(v[cell] * self.units).tolist()}"
            )
