"""Say where the user's program is: on which of its own lines, and in which phase."""

import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

from petsctorch.runtime.script import run_script

Place = tuple[str, int]

open_phases: list[str] = []

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


def is_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    is_script = frame.f_globals.get("__name__") == "__main__"
    # Frames of Cython code and of `exec` have no file to show.
    return os.path.isabs(path) and (is_script or not path.startswith(_LIBRARIES))


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the script's frames that are not a library's, from `frame` outwards."""
    while frame and frame.f_code is not run_script.__code__:
        if is_users(frame):
            yield frame
        frame = frame.f_back


def current_phase() -> str | None:
    return " / ".join(open_phases) if open_phases else None


def place_of(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0


def users_line(frame: FrameType | None) -> Place | None:
    """Return the file and line of the innermost frame that is not a library's."""
    return next(map(place_of, users_frames(frame)), None)


def main_threads_lines() -> list[Place]:
    """Return the user's lines on the main thread's stack, innermost first, from any thread."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return [place_of(users) for users in users_frames(frame)]
