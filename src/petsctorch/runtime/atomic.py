"""Write a file so that a reader, or a crash, sees either the old one or all of the new one."""

import contextlib
import os
import re
import shutil
import stat
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

# A partial file's name says which host and process is writing it.
_HOST = f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
_PARTIAL = re.compile(r"\..+\.([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}\.partial")
_ABANDONED_SECONDS = 3600
_SWEEP_SECONDS = 60
_last_swept: dict[Path, float] = {}


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise OSError now if `path` could not be written later, after long work."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if _is_special(path):
        return
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a name to write to; that file replaces `path` if the block ends without error.

    A link is followed, and a device or pipe is written directly. Not collective.
    """
    require_writable(path)
    if _is_special(path):
        yield Path(path)
        return
    target = Path(os.path.realpath(path))
    _remove_abandoned(target.parent)
    writer = f"{_HOST}-{os.getpid()}-{os.urandom(4).hex()}"
    partial = target.with_name(f".{target.name[:48]}.{writer}.partial")
    try:
        yield partial
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """Remove the partial files of killed writers, which may be as large as a checkpoint."""
    now = time.time()
    if now - _last_swept.get(folder, 0) < _SWEEP_SECONDS:  # It may hold thousands of frames.
        return
    _last_swept[folder] = now
    with contextlib.suppress(OSError):
        for found in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            partial = folder / found[0]
            with contextlib.suppress(OSError):
                is_old = now - partial.stat().st_mtime > _ABANDONED_SECONDS
                if _has_ended(int(found[2])) if found[1] == _HOST else is_old:
                    partial.unlink()


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


def _is_special(path: str | os.PathLike[str]) -> bool:
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except OSError:
        return False
