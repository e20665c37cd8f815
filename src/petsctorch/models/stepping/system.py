"""What the time stepping asks of a model's equations."""

from collections.abc import Callable
from typing import Protocol

import torch
from petsc4py import PETSc

from petsctorch.bridge.tensor import export

# These end a solve, where any other exception in a user's function only rejects a step.
ENDINGS = (SystemExit, KeyboardInterrupt)


class System(Protocol):
    """u' = f(t, u) for several species at the points of a grid.

    PETSc sees v = u / `units`, so that no species is lost in the norms of another, and a clock that
    starts at 0. Vecs and (cells, species) tensors here hold v, and times are the user's.

    No callback raises, which would leave the other ranks waiting. A rank that meets an exception
    keeps it in `fault` and returns NaN, so that PETSc rejects the step on all ranks.
    """

    device: torch.device
    fault: BaseException | None
    # The stepper sets these three.
    units: torch.Tensor
    time_at: Callable[[float], float]
    amend_blocks: Callable[[float, torch.Tensor, torch.Tensor], None] | None
    # The time of the last residual, and whether its unknown was the slope and not the state.
    stage_time: float
    solves_for_slope: bool
    # The derivative of v' by v in the last Jacobian.
    shift: float

    @property
    def amounts(self) -> torch.Tensor | None:
        """(cells, species or 1): what a unit of v counts in a total, unless all cells are alike."""

    @property
    def inertia(self) -> torch.Tensor | None:
        """(cells or 1, species): 0 where 0 = f takes the place of u' = f, if any rank has such."""

    def settle(self, time: float, v: PETSc.Vec, span: float) -> None:
        """Solve those algebraic equations for their unknowns, in a solve of this `span`."""

    def forget_fault(self) -> None:
        """Drop what went wrong in the tries before an accepted step, unless it ends the solve."""

    def fetch_fault(self) -> None:
        """After a failure, wait for a device and put what it has found into `fault`."""

    def new_vec(self) -> PETSc.Vec: ...

    def attach_explicitly(self, ts: PETSc.TS) -> None:
        """Give `ts` the whole of v', for a method that solves no equations."""

    def attach_implicitly(self, ts: PETSc.TS, *, assembled: bool, matrix_free: bool) -> None:
        """Give `ts` a residual and a Jacobian: a stencil matrix, or AIJ if `assembled`."""

    def destroy(self) -> None: ...

    def rates(self, time: float, v: PETSc.Vec, out: PETSc.Vec) -> None:
        """Write the whole of v' into `out`, and 0 for algebraic unknowns. Collective."""

    def spare_idle_rows(self, residual: PETSc.Vec, update: PETSc.Vec) -> None:
        """Zero Newton's `update` where nothing acts, as under a mask. Collective."""

    def local_rates(self, time: float, v: torch.Tensor) -> torch.Tensor:
        """Return the part of v' that couples no cells; NaN, and no fault, where it has none."""

    def measure_forcing(self, times: torch.Tensor, v: torch.Tensor) -> None:
        """Let `term_sizes` count the `forcing.forced_terms` at these times."""

    def term_sizes(self, time: float, v: torch.Tensor, step: float) -> torch.Tensor:
        """Return for each species the most that the local terms, taken apart, add in a step."""

    def has_events(
        self, times: torch.Tensor, v: torch.Tensor, last_v: torch.Tensor | None = None
    ) -> bool:
        """Say whether this rank's forcing is rough at these evenly spaced times.

        With `last_v`, say only whether it is on the way there, in case `v` has masked an event.
        """


def by_cell(vec: PETSc.Vec, mode: str) -> torch.Tensor:
    """Return a Vec as (cells, species), sharing its memory."""
    return export(vec, mode).view(-1, vec.getBlockSize())  # type: ignore[arg-type]
