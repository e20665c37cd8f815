"""`petsctorch run`: run a built-in simulation."""

import argparse
import dataclasses
import importlib
import json
import math
import signal
import time
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console
from rich.table import Table

from petsctorch.cli.petsc_options import parse, start_petsc
from petsctorch.cli.reserved_stdout import reserved_stdout
from petsctorch.io.suffixes import is_series_name
from petsctorch.memory import probes

if TYPE_CHECKING:
    from petsctorch.models.pde.model import PDE, SolveStatistics

_CASES = {
    "gray-scott": "2D: spots that divide until they fill a periodic square",
    "thin-layer": "3D: stiff smog chemistry under strong vertical mixing",
    "cahn-hilliard": "2D: a mixture separates into two phases, which coarsen",
    "cavity": "2D: steady flow under a sliding lid, with buoyancy",
    "reactive-transport": "2D: Darcy flow, then a plume that reacts in it",
}
_MOST_RANKS_LISTED, _FRAMES = 16, 20
# Open MPI's mpiexec passes SIGUSR1 on, but follows a SIGTERM with SIGKILL within a second.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="petsctorch run",
        description="Run a built-in case. PETSc's -ts_, -snes_, -ksp_ and -pc_ options apply.",
        epilog="cases:\n" + "\n".join(f"  {name:20}{job}" for name, job in _CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("case", choices=_CASES, metavar="CASE")
    add("--cells", type=int, metavar="N", help="cells along x")
    add("--end-time", type=float, metavar="T", help="when to stop; inf for a steady state")
    add("--output", metavar="FILE", help="write a checkpoint at the end, and on SIGTERM or SIGUSR1")
    add("--output-every", type=float, metavar="SECONDS", help="and this often on the way")
    add("--frames", type=int, metavar="N", help="if FILE is *.nc, a time series of N + 1 frames")
    add("--restart", metavar="FILE", help="go on from such a file, on any number of ranks")
    add("--plot", metavar="FILE", help="save a picture of the result")
    add("--device", choices=("cpu", "cuda"), help="cuda keeps the solve on each rank's GPU")
    add("--json", action="store_true", help="print the result as JSON, and nothing else")
    return parser


def main(argv: list[str]) -> int:
    arguments, options = parse(_parser(), argv)
    with reserved_stdout(arguments.json) as out:
        start_petsc(options)
        from petsctorch.runtime.together import failing_together, mpi_comm, require_same

        comm = mpi_comm()
        require_same(comm, "petsctorch run", **vars(arguments))
        with failing_together(comm):
            if comm.rank == 0:
                _check(arguments)
        from petsctorch.bridge.devices import device_in_options
        from petsctorch.io.series import Series

        with failing_together(comm):
            device = device_in_options(given=arguments.device, asker="--device cuda")
        case = importlib.import_module(
            f"petsctorch.models.cases.{arguments.case.replace('-', '_')}"
        )
        model = case.build(_cells(arguments, comm) or case.CELLS, device=device)
        if arguments.restart:
            model.restore(arguments.restart)
        end_time = case.END_TIME if arguments.end_time is None else arguments.end_time
        if end_time == math.inf:
            statistics, stop_signal = model.solve_steady(), 0
        else:
            statistics, stop_signal = _solve(model, end_time, case.TOLERANCE, arguments)
        if _writes_series(arguments):
            Series(arguments.output, model._labels, model.state, model.time).write(
                model.state, model.time
            )
        elif arguments.output:
            model.save(arguments.output)
        if arguments.plot:
            model.plot(arguments.plot)
        result = {
            "case": arguments.case,
            "cells": list(model.grid.sizes),
            "time": model.time,
            "steady": end_time == math.inf,
            "stopped_by_signal": bool(stop_signal),
            **dataclasses.asdict(statistics),
            "fields": _field_summaries(model),
            "ranks": comm.gather(
                {"rank": comm.rank, "rss": probes.rss(), "peak_rss": probes.peak_rss()}
            ),
        }
        if comm.rank == 0:
            if arguments.json:
                print(json.dumps(result, indent=1), file=out)
            else:
                _print(result, out)
            out.flush()
        comm.Barrier()  # mpiexec ends all ranks as soon as one exits with a failure.
    return 128 + stop_signal if stop_signal else 0


def _check(arguments: argparse.Namespace) -> None:
    """Refuse now what would fail only after the run."""
    from petsctorch.io.picture import require_picture_path

    if arguments.cells is not None and arguments.cells < 1:
        raise ValueError(f"--cells must be positive, not {arguments.cells}")
    if arguments.output_every is not None and not (arguments.output and arguments.output_every > 0):
        raise ValueError(
            f"--output-every {arguments.output_every:g} needs --output and to be above 0"
        )
    if arguments.frames is not None and not (_writes_series(arguments) and arguments.frames > 0):
        raise ValueError(f"--frames {arguments.frames} needs --output NAME.nc and to be above 0")
    if _writes_series(arguments):
        from petsctorch.io.series import require_series_path

        if arguments.output_every is not None:
            raise ValueError("--output-every is for a checkpoint; give a time series --frames")
        require_series_path(arguments.output)
    elif arguments.output is not None:
        from petsctorch.io.checkpoint import require_checkpoint_path

        require_checkpoint_path(arguments.output)
    if arguments.plot is not None:
        require_picture_path(arguments.plot)


def _writes_series(arguments: argparse.Namespace) -> bool:
    return arguments.output is not None and is_series_name(arguments.output)


def _cells(arguments: argparse.Namespace, comm: Any) -> int | None:
    if arguments.cells or not arguments.restart:
        return arguments.cells
    from petsctorch.io.checkpoint import read_header
    from petsctorch.io.series import is_series, read_series

    read = read_series if is_series(arguments.restart, comm) else read_header
    return read(arguments.restart, comm).sizes[0]


def _solve(
    model: "PDE", end_time: float, tolerance: float, arguments: argparse.Namespace
) -> tuple["SolveStatistics", int]:
    """Return the solve's statistics, and the signal that cut it short, or 0."""
    comm = model.grid.comm
    signals: list[int] = []
    if arguments.output:
        importlib.import_module("petsctorch.io.checkpoint")  # After a signal, time is short.
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda number, _: signals.append(number))
    saved_at = time.monotonic()

    def on_step(model: "PDE") -> bool:
        nonlocal saved_at
        interval = arguments.output_every
        if interval and comm.bcast(time.monotonic() - saved_at >= interval):
            model.save(arguments.output)
            saved_at = time.monotonic()
        return bool(signals)

    series = {}
    if _writes_series(arguments):
        count = arguments.frames or _FRAMES
        times = [end_time * (frame / count) for frame in range(count + 1)]
        series = {"output": arguments.output, "output_times": times}
    statistics = model.solve(
        end_time, rtol=tolerance, atol=tolerance, on_step=on_step, progress=True, **series
    )
    return statistics, max(comm.allgather(max(signals, default=0))) if model.time < end_time else 0


def _field_summaries(model: "PDE") -> dict[str, dict[str, float]]:
    summaries = {}
    for component, name in enumerate(model.species):
        values = model.state.array[..., component]
        own = float(values.sum()), float(values.min()), float(values.max())
        sums, lows, highs = zip(*model.grid.comm.allgather(own), strict=True)
        mean = math.fsum(sums) / math.prod(model.grid.sizes)
        summaries[name] = {"mean": mean, "min": min(lows), "max": max(highs)}
    return summaries


def _print(result: dict[str, Any], out: TextIO) -> None:
    console = Console(file=out, markup=False, color_system=None, highlight=False, soft_wrap=True)
    end = "its steady state" if result["steady"] else f"t = {result['time']:g}"
    console.print(
        f"{result['case']} on {' x '.join(map(str, result['cells']))} cells "
        f"{'was stopped by a signal at' if result['stopped_by_signal'] else 'reached'} "
        f"{end} in {result['seconds']:.1f} s\n"
        f"{result['steps']} steps ({result['rejected_steps']} rejected), "
        f"{result['nonlinear_iterations']} Newton and "
        f"{result['linear_iterations']} Krylov iterations"
    )
    fields = Table("field", "mean", "min", "max", box=None)
    for name, summary in result["fields"].items():
        fields.add_row(name, *(f"{value:.7g}" for value in summary.values()))
    ranks = result["ranks"]
    memory = Table("rank", "RSS, MiB", "peak RSS, MiB", box=None)
    if len(ranks) > _MOST_RANKS_LISTED:
        ranks = sorted(ranks, key=lambda rank: -(rank["peak_rss"] or 0))[:_MOST_RANKS_LISTED]
        memory.caption = f"the largest of {len(result['ranks'])} ranks"
    for rank in ranks:
        sizes = (rank["rss"], rank["peak_rss"])
        memory.add_row(
            str(rank["rank"]), *("-" if s is None else f"{s / 2**20:.0f}" for s in sizes)
        )
    console.print("", fields, "", memory)
