"""PyClaw's plotting functions. Rank 0 plots, and the other ranks wait. All are collective."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from clawpack import pyclaw
from petsc4py import PETSc

from petsctorch.claw.solution import Solution
from petsctorch.runtime.together import failing_together, mpi_comm

__all__ = ["html_plot", "interactive_plot", "plot"]


def plot(
    setplot: Any = None,
    outdir: str = "./_output",
    plotdir: str | None = None,
    htmlplot: bool = False,
    iplot: bool = True,
    file_format: str | None = None,
    **options: Any,
) -> None:
    """Plot the frames in `outdir` with VisClaw; by default in the format found there."""
    comm = mpi_comm()
    with failing_together(comm):
        if comm.rank == 0:
            file_format = file_format or _format_in(outdir)
            with on_this_rank_alone(), _reading_petsc_frames():
                pyclaw.plot.plot(setplot, outdir, plotdir, htmlplot, iplot, file_format, **options)


def interactive_plot(
    outdir: str = "./_output", file_format: str | None = None, setplot: Any = None
) -> None:
    """Browse the frames in `outdir`."""
    plot(setplot, outdir, file_format=file_format)


def html_plot(
    outdir: str = "./_output", file_format: str | None = None, setplot: Any = None
) -> None:
    """Make web pages of the frames in `outdir`."""
    plot(setplot, outdir, htmlplot=True, iplot=False, file_format=file_format)


def _format_in(outdir: str) -> str:
    names = os.listdir(outdir)
    has_text = any(name.startswith("fort.q") for name in names)
    if not has_text and any(name.startswith("claw.ptc") for name in names):
        return "petsc"
    if not has_text and any(name.endswith(".hdf") for name in names):
        raise ValueError(
            f"{outdir} holds only HDF5 frames, which VisClaw cannot list: set output_format to "
            f'["hdf5", "ascii"], or read each with Solution(frame, path=...)'
        )
    return "ascii"


@contextmanager
def on_this_rank_alone() -> Iterator[None]:
    """Let a plotting function read frames or make domains without waiting for other ranks."""
    default = PETSc.Sys.getDefaultComm()
    PETSc.Sys.setDefaultComm(PETSc.COMM_SELF)
    try:
        yield
    finally:
        PETSc.Sys.setDefaultComm(default)


@contextmanager
def _reading_petsc_frames() -> Iterator[None]:
    """Lend VisClaw a reader for PetClaw's format, since PetClaw's own no longer starts."""
    serial_read = pyclaw.Solution.read

    def read(solution: Any, frame: int, **options: Any) -> None:
        if options.get("file_format") != "petsc":
            serial_read(solution, frame, **options)
            return
        whole = Solution(frame, **options)
        solution.states, solution.domain = whole.states, whole.domain

    pyclaw.Solution.read = read
    try:
        yield
    finally:
        pyclaw.Solution.read = serial_read
