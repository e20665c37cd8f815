"""Phases and snapshots, for use within a program."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from petsctorch.memory import outputs, probes, recorder
from petsctorch.memory.census import take_census
from petsctorch.memory.places import current_phase, open_phases, users_line
from petsctorch.memory.report import Report, build_report

_START = time.monotonic()
_phases: dict[str, dict[str, Any]] = {}


def _recorder() -> recorder.Recorder | None:
    active = recorder.active
    return active if active and active.process == os.getpid() else None


def _seconds() -> float:
    active = _recorder()
    return round(active.journal.seconds() if active else time.monotonic() - _START, 4)


def _sizes() -> dict[str, Any]:
    status = probes.proc_figures("status")
    rss, peak = status.get("VmRSS") or probes.rss(), status.get("VmHWM") or probes.peak_rss()
    return {"seconds": _seconds(), "rss": rss, "peak_rss": peak}


@contextlib.contextmanager
def memory_phase(name: str) -> Iterator[None]:
    """Name a part of the run in memory reports. Not collective; phases may nest and repeat."""
    if not isinstance(name, str):
        raise TypeError(f"a phase's name must be a string, not {name!r}")
    before, active = _sizes(), _recorder()
    open_phases.append(name)
    path = current_phase() or ""
    first = {"runs": 0, "start": before["seconds"], "change": 0, "highest": 0, "exact": False}
    phase = _phases.setdefault(path, {"name": path, **first})
    phase |= before | {"entered": before["seconds"], "finished": False, "runs": phase["runs"] + 1}
    if active:
        active.journal.write("phase", **phase)
    try:
        yield
        phase["finished"] = True
    finally:
        open_phases.pop()
        after = _sizes()
        # The kernel's mark is this phase's own peak only if the phase has raised it.
        raised = after["peak_rss"] > before["peak_rss"]
        highest = after["peak_rss"] if raised else max(before["rss"], after["rss"])
        if highest > phase["highest"]:
            phase |= {"highest": highest, "exact": raised}
        phase |= after | {"change": phase["change"] + after["rss"] - before["rss"]}
        if active:
            active.journal.write("phase", **phase)
            if threading.current_thread() is threading.main_thread():
                active.census_if_fuller(sys._getframe())


class MemoryReport:
    """All ranks' memory at one moment. `data` has the layout of the JSON report."""

    def __init__(self, data: Report) -> None:
        self.data = data

    def __str__(self) -> str:
        return outputs.as_text(self.data)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON. Not collective: call it on one rank."""
        outputs.save(path, outputs.as_json(self.data))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained page. Not collective: call it on one rank."""
        outputs.save(path, outputs.as_html(self.data))


def memory_snapshot(comm: Any = None) -> MemoryReport:
    """Measure every rank now, and return the same report on all of them. Collective.

    `comm` is a PETSc or mpi4py communicator, by default PETSc's.
    """
    from petsctorch.runtime.together import failing_together, mpi_comm

    comm = mpi_comm(comm)
    with failing_together(comm):
        active, caller = _recorder(), sys._getframe(1)
        census = active.census(caller) if active else take_census(caller)
        pss, uss = probes.pss_and_uss()
    now = {"seconds": _seconds()}
    start = {"started": time.time() - now["seconds"], "node_memory": probes.node_memory()}
    records = [
        {"kind": "start", "seconds": 0.0, "host": socket.gethostname(), **start},
        *(
            {"kind": "phase", **mark}
            for mark in sorted(_phases.values(), key=lambda p: p["seconds"])
        ),
        {"kind": "shares", "rss": census["rss"], "pss": pss, "uss": uss} | now,
        {"kind": "census", "place": users_line(caller)} | census | now,
    ]
    report = build_report(comm.allgather(records), sys.argv)
    for rank in report["ranks"]:
        rank["status"] = "running"
    return MemoryReport(report)
