"""Save each rank's timeline in the format of memory_profiler's `mprof run`, for `mprof plot`."""

import re
from pathlib import Path

from petsctorch.memory.outputs import save as save_text
from petsctorch.memory.report import Report
from petsctorch.memory.sections import Rank, printable
from petsctorch.memory.units import MIB
from petsctorch.runtime.atomic import naming_output, require_writable


def _path(folder: Path, rank: int) -> Path:
    # mprof numbers the files with 14 characters in this place, so `mprof plot 3` draws rank 3.
    return folder / f"mprofile_rank{rank:010}.dat"


def prepare(folder: Path) -> None:
    """Make the folder, and raise OSError now if the files could not be written after the run."""
    with naming_output(folder):
        folder.mkdir(parents=True, exist_ok=True)
    require_writable(_path(folder, 0))


def save(folder: Path, report: Report) -> None:
    """Write a file for each rank that has a timeline, in place of an earlier job's files."""
    ranks = {_path(folder, rank["rank"]): rank for rank in report["ranks"] if rank["timeline"]}
    for path, rank in ranks.items():
        save_text(path, as_text(rank, report["command"]))
    for path in set(folder.glob(f"mprofile_rank{'[0-9]' * 10}.dat")) - ranks.keys():
        path.unlink()


def as_text(rank: Rank, command: list[str]) -> str:
    """Return the file of a rank that has a timeline. Phases take the place of functions."""
    started, timeline = rank["started"] or 0, rank["timeline"]

    def sample(seconds: float, rss: int) -> str:
        return f"{rss / MIB:.6f} {started + seconds:.4f}"

    def at(seconds: float) -> str:
        # Of a spike and the level that follows it at the same moment, the level.
        nearest = min(reversed(timeline), key=lambda point: abs(point[0] - seconds))
        return sample(seconds, nearest[1])

    lines = [f"CMDLINE {_label(' '.join(command))}, rank {rank['rank']}"]
    lines += [f"MEM {sample(*point)}" for point in timeline]
    for phase in rank["phases"]:
        # mprof splits a line at its spaces, and a function's name at its dots.
        name = re.sub(r"[ .]", "_", _label(phase["name"].replace(" / ", "/"))) or "_"
        lines.append(f"FUNC {name} {at(phase['start'])} {at(phase['end'])} {name.count('/')}")
    return "".join(f"{line}\n" for line in lines)


def _label(text: str) -> str:
    """Keep Matplotlib from reading a formula between two dollar signs."""
    return printable(text).replace("$", r"\$")
