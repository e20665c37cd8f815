"""u' + A u = inflow + reaction(u), as the callbacks of PETSc's TS."""

import math
from collections.abc import Callable
from functools import partial

import torch
from petsc4py import PETSc

from petsctorch.bridge.tensor import export
from petsctorch.models.diffusion import Diffusion
from petsctorch.models.mesh import Mesh
from petsctorch.models.reaction import Reaction
from petsctorch.solvers.stencil_matrix import StencilMatrix


def _true_time(ts: PETSc.TS, time: float) -> float:
    """ARKIMEX asks for its first slope at t = 0, whenever the solve starts."""
    now = ts.getTime()
    return now if time == 0 and not now <= 0 <= now + ts.getTimeStep() else time


class Equations:
    """The residual and Jacobian for one solve. Collective, but no callback raises.

    An exception in a callback would leave the other ranks waiting. A rank that meets one keeps it
    in `fault` and returns NaN, so that PETSc rejects the step on all ranks and tries a shorter one.
    """

    def __init__(
        self, mesh: Mesh, species: int, diffusion: Diffusion, reaction: Reaction | None, imex: bool
    ) -> None:
        self._mesh, self._species = mesh, species
        self._diffusion, self._reaction = diffusion, reaction
        self._implicit_reaction = None if imex else reaction
        self.fault: BaseException | None = None
        self.device = device = diffusion.device
        self._operator = StencilMatrix(
            mesh.grid, diffusion.coefficients, dof=species, device=device
        )
        self._jacobian: StencilMatrix | None = None
        self._assembled: PETSc.Mat | None = None
        self._shift, self._matrix_state = math.nan, -1

    def new_vec(self) -> PETSc.Vec:
        return self._operator.createVecRight()

    def attach_explicitly(self, ts: PETSc.TS) -> None:
        """Give `ts` the whole of u', for a method that solves no equations."""
        ts.setRHSFunction(self._whole_rates)

    def attach_implicitly(self, ts: PETSc.TS, *, assembled: bool, matrix_free: bool) -> None:
        """Give `ts` a residual and a Jacobian: a stencil matrix, or AIJ if `assembled`."""
        coefficients, centre = dict(self._operator.coefficients), self._diffusion.centre
        grid, n = self._mesh.grid, self._species
        if matrix_free:
            # With no explicit part ARKIMEX solves for its first slope, and misscales the operator.
            ts.setRHSFunction(lambda ts, time, u, out: out.zeroEntries())
        if self._implicit_reaction:
            diagonal = coefficients[centre]
            constant = diagonal.numel() == n
            self._diagonal = diagonal if constant else diagonal.expand(*grid.shape, n)
            self._diagonal = self._diagonal.reshape(-1, n)
            coefficients[centre] = diagonal.new_zeros(()).expand(*grid.shape, n, n)
        elif self._reaction:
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

    def _residual(
        self, ts: PETSc.TS, time: float, u: PETSc.Vec, u_dot: PETSc.Vec, out: PETSc.Vec
    ) -> None:
        self._operator.mult(u, out)
        out.axpy(1.0, u_dot)
        self._add_sources(self._implicit_reaction, _true_time(ts, time), u, -1.0, out)

    def _whole_rates(self, ts: PETSc.TS, time: float, u: PETSc.Vec, out: PETSc.Vec) -> None:
        self._operator.mult(u, out)
        out.scale(-1.0)
        self._add_sources(self._reaction, time, u, 1.0, out)

    def _reaction_rates(self, ts: PETSc.TS, time: float, u: PETSc.Vec, out: PETSc.Vec) -> None:
        out.zeroEntries()
        self._add_sources(self._reaction, time, u, 1.0, out, inflow=False)

    def _add_sources(
        self,
        reaction: Reaction | None,
        time: float,
        u: PETSc.Vec,
        factor: float,
        out: PETSc.Vec,
        *,
        inflow: bool = True,
    ) -> None:
        y, rates = export(u, "r").view(-1, self._species), export(out, "rw").view(-1, self._species)
        add = partial(self._add_rates, reaction, y, time, factor, rates, inflow)
        self._guarded(add, "reaction", time, y, rates)

    def _add_rates(
        self,
        reaction: Reaction | None,
        y: torch.Tensor,
        time: float,
        factor: float,
        rates: torch.Tensor,
        inflow: bool,
    ) -> bool:
        if inflow:
            self._diffusion.add_inflow(rates.view(*self._mesh.grid.shape, -1), time, factor)
        return reaction is None or reaction.add_rates(y, time, factor, rates)

    def _update_jacobian(
        self, ts: PETSc.TS, time: float, u: PETSc.Vec, _: PETSc.Vec, shift: float, *mats: PETSc.Mat
    ) -> None:
        assert self._jacobian is not None
        centre, reaction = self._diffusion.centre, self._implicit_reaction
        # Methods may scale or shift the matrix that they were given, as ARKIMEX does at its start.
        altered = mats[1].stateGet() != self._matrix_state
        if altered:
            for offset, coefficient in self._jacobian.coefficients.items():
                if offset != centre:
                    coefficient.copy_(self._operator.coefficients[offset])
        changed = altered or reaction is not None or shift != self._shift
        time = _true_time(ts, time)
        if reaction:
            y = export(u, "r").view(-1, self._species)
            blocks = self._jacobian.coefficients[centre].view(*y.shape, self._species)
            write = partial(reaction.write_blocks, y, time, self._diagonal + shift, blocks)
            self._guarded(write, "reaction's Jacobian", time, y, blocks)
        elif changed:
            self._jacobian.coefficients[centre].copy_(self._operator.coefficients[centre] + shift)
        # An unchanged matrix keeps its preconditioner.
        if changed:
            self._jacobian.assemble()
            if self._assembled is not None:
                self._jacobian.to_aij(out=self._assembled)
        self._shift, self._matrix_state = shift, mats[1].stateGet()
        if mats[0] != mats[1]:  # A matrix-free operator learns its new state this way.
            mats[0].assemble()

    def _guarded(
        self,
        compute: Callable[[], bool],
        name: str,
        time: float,
        y: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """`compute` must be no closure, through which a traceback would keep PETSc's Vecs."""
        if isinstance(self.fault, SystemExit):  # No shorter step may get past it.
            out.fill_(math.nan)
            return
        try:
            if compute():
                return
        except (Exception, SystemExit) as error:
            error.add_note(f"(in a user's function, at t = {time:g})")
            if self.fault is None or isinstance(error, SystemExit):
                self.fault = error
            out.fill_(math.nan)
            return
        # Where the state is bad already, the fault lies elsewhere.
        bad = ~out.flatten(1).isfinite().all(dim=1)
        if self.fault is None and y.isfinite().all() and bad.any():
            cell = int(bad.nonzero()[0])
            self.fault = FloatingPointError(
                f"the {name} is not finite in cell {self._mesh.cell_name(cell)} at t = {time:g}, "
                f"where the state is {y[cell].tolist()}"
            )
