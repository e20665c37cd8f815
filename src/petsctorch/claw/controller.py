"""Drive a parallel run, of which rank 0 alone reports."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clawpack import pyclaw

from petsctorch.claw import adoption, check
from petsctorch.claw.fileio.team import Team
from petsctorch.claw.fileio.through_pyclaw import whole_solution
from petsctorch.claw.geometry import require_parallel
from petsctorch.claw.plot import on_this_rank_alone
from petsctorch.claw.solution import Solution, share
from petsctorch.claw.solver import Solver
from petsctorch.runtime import solo
from petsctorch.runtime.output import say_on_stderr
from petsctorch.runtime.together import failing_together, mpi_comm


class Controller(pyclaw.Controller):
    """PyClaw's controller. `run` is collective, and `frames` hold this rank's cells."""

    frames: list[Any]
    output_format: Any

    def run(self) -> Any:
        """Run as PyClaw does, and return the solver's status. Collective."""
        solution = self.solution
        adoption.adopt(solution, Solution)
        if not isinstance(solution, Solution) or not solution.states:
            return super().run()
        if check.current is not None and check.current.is_reference:
            # Its files would replace an earlier run's, or stand in the way of the real one's.
            self.output_format, self.outdir = None, check.current.folder
        self._spare_earlier_frames(solution)
        grid = solution.patch.grid
        if getattr(grid, "_resumes_at", None) is not None:
            grid._resumes_at = solution.t  # The script may have set the clock back.
        with self._counting_calls():
            status = super().run()
        grid._resumes_at = solution.t
        with failing_together(solution.patch.partition.comm):
            pass  # Any rank may read the gauges' and functionals' files, once all are closed.
        return status

    @contextlib.contextmanager
    def _counting_calls(self) -> Iterator[None]:
        """Let a solver on a device know which of its calls ends with an output."""
        if self.output_style != 3 or not isinstance(solver := self.solver, Solver):
            yield
            return
        solver._calls_per_output, solver._calls = max(self.nstepout, 1), 0
        try:
            yield
        finally:
            solver._calls_per_output = 1
            solver._leave_device()

    def _spare_earlier_frames(self, solution: Solution) -> None:
        """Number a restart as serial PyClaw does, from 0, unless that writes over its past."""
        (folder, number), solution._origin = solution._origin or (None, 0), None
        if number and self.output_format is not None and folder == Path(self.outdir).resolve():
            solution._start_frame = number
            say_on_stderr(
                f"petsctorch claw: the restart goes on from frame {number}, where serial PyClaw "
                "would write over frame 0 and on; Solution(..., count_from_zero=True) does that"
            )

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

    def run(self) -> Any:
        if getattr(self.solution, "_is_read_alone", False):
            share(self.solution)
        return super().run()


def log_on_first_rank_only() -> None:
    """Drop PyClaw's progress messages on the other ranks, where they would only repeat."""
    if mpi_comm().rank or (solo.current is not None and solo.current.is_late):
        for part in ("controller", "solver", "solution", "fileio"):
            logging.getLogger(f"pyclaw.{part}").addFilter(
                lambda record: record.levelno >= logging.WARNING
            )
