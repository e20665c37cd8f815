"""A solution whose frames all ranks read and write together."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from clawpack import pyclaw
from petsc4py import PETSc

from petsctorch.claw import adoption, fit
from petsctorch.claw.fileio import formats
from petsctorch.claw.fileio.frame import Frame
from petsctorch.claw.fileio.team import Team
from petsctorch.claw.geometry import Domain, Patch
from petsctorch.claw.state import State, stored
from petsctorch.runtime import solo
from petsctorch.runtime.together import failing_together, mpi_comm, require_same

_LOG = logging.getLogger("pyclaw.fileio")


class Solution(pyclaw.Solution):
    """PyClaw's solution, from states and a domain or from a frame on disk.

    A run that starts from a frame goes on from that frame's number, unless `count_from_zero`.
    On whole arrays it does so by default only if its output would replace that frame's past.
    """

    states: list[State]
    domain: Domain | None
    _start_frame: int
    # In a PetClaw script, serial PyClaw's class reads a whole frame on the rank that calls it.
    _reads_alone = False
    _is_read_alone = False
    # The folder and the number of the frame that a serial script has read and will number from 0.
    _origin: tuple[Path, int] | None = None

    def __init__(
        self, *arguments: Any, count_from_zero: bool | None = None, **options: Any
    ) -> None:
        if len(arguments) == 2:
            for state in arguments[0] if isinstance(arguments[0], list | tuple) else arguments[:1]:
                adoption.adopt(state, State)
        if len(arguments) == 2 and not isinstance(arguments[1], Domain):
            geometry = getattr(arguments[1], "patches", arguments[1])
            arguments = (arguments[0], Domain(geometry))
        if not arguments and "frame" in options:
            arguments = (options.pop("frame"),)
        if len(arguments) == 1:
            options["count_from_zero"] = bool(count_from_zero)
        if arguments:  # PyClaw guesses the package from the class's module, and a user's fails.
            options.setdefault("claw_package", __package__)
            super().__init__(*arguments, **options)
        elif options:
            raise TypeError(f"a Solution needs a frame to go with {sorted(options)}")
        else:
            self.states, self.domain = [], None
        if len(arguments) == 1 and count_from_zero is None and solo.current is not None:
            self._origin = _folder(options.get("path", "./_output")).resolve(), self._start_frame
            self._start_frame = 0

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name != "claw_package"}
        return adoption.as_serial(self, Solution, attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        adopt_parts(self)

    def write(
        self,
        frame: Any,
        path: str | os.PathLike[str] = "./",
        file_format: str | Sequence[str] = "ascii",
        file_prefix: str | None = None,
        write_aux: bool = False,
        options: dict[str, Any] | None = None,
        write_p: bool = False,
    ) -> None:
        """Write a frame in one format or several. Each file appears whole. Collective."""
        adopt_parts(self)
        team = Team(self.patch.partition.comm, self.states)
        request = _request(frame, path, file_prefix, write_aux and self.num_aux > 0, options)
        if write_p:
            request = replace(request, main="p")
        with failing_together(team.comm):
            for state in self.states:
                for name in [request.main, *["aux"] * request.with_aux]:
                    _require_cells(state, name)
        for name in [file_format] if isinstance(file_format, str) else file_format:
            team.lead(partial(formats.write, team, request, name))
            _LOG.info("Wrote out solution in format %s for time t=%s", name, self.t)

    def read(
        self,
        frame: Any,
        path: str | os.PathLike[str] = "./_output",
        file_format: str | None = None,
        file_prefix: str | None = None,
        read_aux: bool = True,
        options: dict[str, Any] | None = None,
        *,
        comm: Any = None,
        **ignored: Any,
    ) -> None:
        """Become a frame that any number of ranks wrote. Collective on `comm`.

        A format or prefix that is not given is found from the files. Aux comes from this frame
        or else from frame 0, and is NaN if neither has it.
        """
        request = _request(frame, path, file_prefix, read_aux, options)
        self._is_read_alone = comm is None and self._reads_alone
        if comm is None:
            fit.choose_for_frame(request.folder, request.number)
        team = Team(mpi_comm(PETSc.COMM_SELF if self._is_read_alone else comm), [])
        require_same(team.comm, "Solution.read", frame=request.number)
        team.lead(partial(formats.read, team, request, file_format))
        self.states = team.states
        self.domain = Domain([state.patch for state in team.states])
        for state in self.states:
            state.grid._resumes_at = state.t
        _LOG.info("Read in solution for time t=%s", self.t)

    def get_write_func(self, file_format: str) -> Any:
        """Return a function with the arguments of PyClaw's writers that writes in parallel."""
        return lambda solution, frame, path, file_prefix=None, *rest, **named: solution.write(
            frame, path, file_format, file_prefix, *rest, **named
        )

    def get_read_func(self, file_format: str) -> Any:
        """Return a function with the arguments of PyClaw's readers that reads in parallel."""
        return lambda solution, frame, path="./", *rest, **named: solution.read(
            frame, path, file_format, *rest, **named
        )


class PetClawSolution(Solution):
    """The solution of scripts that import PetClaw, which reads each rank's own cells."""

    _reads_alone = False


def adopt_parts(solution: Any) -> None:
    """On whole arrays, make ours the states and patches that came from serial PyClaw's code."""
    for state in solution.states:
        adoption.adopt(state, State)
    for patch in [] if solution.domain is None else solution.domain.patches:
        adoption.adopt(patch, Patch)


def share(solution: Solution) -> None:
    """Leave each rank its own cells of a frame that each has read whole. Collective."""
    for state in solution.states:
        whole, attributes = state.patch, state.__reduce__()[2]
        attributes["patch"] = patch = Patch(whole.dimensions)
        patch.level, patch.patch_index = whole.level, whole.patch_index
        patch.grid.mapc2p, patch.grid._resumes_at = whole.grid.mapc2p, whole.grid._resumes_at
        for gauge in zip(whole.grid.gauges, whole.grid.gauge_file_names, strict=True):
            patch.grid._add_gauge(*gauge)
        state.__setstate__(attributes)
    solution.domain = Domain([state.patch for state in solution.states])
    solution._is_read_alone = False


def _folder(path: Any) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))


def _request(
    frame: Any, path: Any, prefix: str | None, with_aux: bool, options: dict[str, Any] | None
) -> Frame:
    # A controller's frame counter gives its number only as text.
    return Frame(int(str(frame)), _folder(path), prefix or "", bool(with_aux), dict(options or {}))


def _require_cells(state: State, name: str) -> None:
    array = stored(state, name)
    if array is None:
        raise ValueError(f"state.{name} cannot be written: it has not been set")
    if list(array.shape[1:]) != state.grid.num_cells:
        raise ValueError(
            f"state.{name} has shape {array.shape}, but this rank owns {state.grid.num_cells} cells"
        )
