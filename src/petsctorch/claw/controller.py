"""Drive a parallel run, of which rank 0 alone reports."""

import logging
from typing import Any

from clawpack import pyclaw

from petsctorch.claw.fileio.team import Team
from petsctorch.claw.fileio.through_pyclaw import whole_solution
from petsctorch.claw.geometry import require_parallel
from petsctorch.claw.plot import on_this_rank_alone
from petsctorch.claw.solution import Solution
from petsctorch.claw.solver import Solver
from petsctorch.runtime.together import failing_together, mpi_comm


class Controller(pyclaw.Controller):
    """PyClaw's controller. `run` is collective, and `frames` hold this rank's cells."""

    frames: list[Any]

    def check_validity(self) -> None:
        """Also refuse serial parts, which would run, but on this rank's cells alone."""
        for part, kind in ((self.solver, Solver), (self.solution, Solution)):
            if part is not None:
                require_parallel("Controller", part, kind)
        super().check_validity()

    def is_proc_0(self) -> bool:
        """Say whether this is the first of the ranks that share the solution."""
        comm = mpi_comm() if self.solution is None else self.solution.patch.partition.comm
        return comm.rank == 0

    def plot(self) -> None:
        """Gather the kept frames on rank 0 and browse them there. Collective."""
        own, whole = self.frames, []
        for frame in own:
            team = Team(frame.patch.partition.comm, frame.states)
            team.lead(lambda team=team: whole.append(whole_solution(team)))  # type: ignore[misc]
        self.frames = whole
        try:
            with failing_together(team.comm if own else mpi_comm()):
                if self.is_proc_0():
                    with on_this_rank_alone():
                        super().plot()
        finally:
            self.frames = own


class PetClawController(Controller):
    """The controller of scripts that import PetClaw, which expect its format by default."""

    def __init__(self) -> None:
        super().__init__()
        self.output_format = "petsc"


def log_on_first_rank_only() -> None:
    """Drop PyClaw's progress messages on the other ranks, where they would only repeat."""
    if mpi_comm().rank:
        for part in ("controller", "solver", "solution", "fileio"):
            logging.getLogger(f"pyclaw.{part}").addFilter(
                lambda record: record.levelno >= logging.WARNING
            )
