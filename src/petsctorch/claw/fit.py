"""Choose whole arrays or rank-local ones at a serial script's first patch, by what fits."""

import contextlib
import resource
from pathlib import Path

import psutil

from petsctorch.memory.units import format_size
from petsctorch.runtime import solo
from petsctorch.runtime.output import say_on_stderr

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The equations of the latest solver, and rank 0's peak with it in units of q.
_expected = (0, 4)


def expect(num_eqn: int | None, copies: int) -> None:
    """Note a solver, which most scripts make before their domain."""
    global _expected
    _expected = (num_eqn or 0, copies)


def choose_for_patch(cells: int, num_dim: int) -> None:
    """Settle the mode before a patch is made, or say that this one may not fit."""
    num_eqn, copies = _expected
    # The cells' centres and their indices come on top. Euler's equations stand in for unknown ones.
    _choose(8 * cells * ((num_eqn or num_dim + 2) * copies + 2 * num_dim))


def choose_for_frame(folder: Path, number: int) -> None:
    """Settle the mode before a frame is read, by the size of its largest file."""
    if solo.current is not None and not solo.current.is_settled:
        sizes = [path.stat().st_size for path in folder.glob(f"*{number:04}*")]
        _choose(max(sizes, default=0) * _expected[1])


def _choose(needed: int) -> None:
    alone = solo.current
    if alone is None:
        return
    if alone.is_late:  # Rank 0 has rejoined, here if no sooner.
        alone.rejoin()
        return
    if alone.ranks > 1 and needed > (room := _room()):
        finding = (
            f"petsctorch claw: whole arrays would take about {format_size(needed)}, "
            f"and rank 0 has {format_size(room)}"
        )
        if not alone.is_settled:
            say_on_stderr(
                f"{finding}, so each rank runs the script and sees only its own cells; "
                "--check tests that, and --whole overrides it"
            )
            alone.rejoin()
            return
        alone.say_once(f"{finding}; with --local, each rank holds only its own cells")
    alone.settle()


def _room() -> int:
    """Return the bytes that this process can still take."""
    used = psutil.Process().memory_info()
    rooms = [psutil.virtual_memory().available]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.rss)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - taken)
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            rooms.append(int(Path(path).read_text()) - used.rss)
    return max(min(rooms), 0)
