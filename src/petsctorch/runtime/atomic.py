"""Write a file so that a reader, or a crash, sees either the old one or all of the new one."""

import contextlib
import errno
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
    """Raise OSError now if `replacing(path)` would fail later, after long work. Not collective.

    It writes a byte beside `path` and removes it, since permissions alone say too little.
    """
    target = _target(path)
    if target is None:
        return
    _remove_abandoned(target.parent)  # They may be what fills the disk.
    trial = _partial_name(target)
    with naming_output(path):
        try:
            trial.write_bytes(b"\0")
        finally:
            with contextlib.suppress(OSError):
                trial.unlink()
        with contextlib.suppress(FileNotFoundError):
            _require_replaceable(target)


@contextlib.contextmanager
def naming_output(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make the system's errors name `path`, rather than its partial file or none."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None


def _target(path: str | os.PathLike[str]) -> Path | None:
    """Return the file that `path` leads to, or None for a device or pipe."""
    target, mode = Path(os.path.realpath(path)), stat.S_IFREG
    with naming_output(path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        mode = os.stat(os.fspath(path) or ".").st_mode
    if stat.S_ISDIR(mode) or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if not stat.S_ISREG(mode):
        if stat.S_ISSOCK(mode) or not os.access(path, os.W_OK):
            raise PermissionError(f"cannot write {path}: it is no file, and takes no output")
        return None
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only")
    return target


def _require_replaceable(target: Path) -> None:
    folder = target.parent.stat()
    # In a folder such as /tmp, only an owner may replace a file.
    owners = (0, folder.st_uid, target.stat().st_uid)
    if folder.st_mode & stat.S_ISVTX and os.geteuid() not in owners:
        raise PermissionError(errno.EPERM, "it is another user's file")
    try:
        os.close(os.open(target, os.O_WRONLY))
    except OSError as error:
        # A file that is merely read-only can be replaced; an immutable one cannot.
        if error.errno == errno.EPERM:
            raise


def _partial_name(target: Path) -> Path:
    writer = f"{_HOST}-{os.getpid()}-{os.urandom(4).hex()}"
    # MPI-IO gives a colon a meaning of its own.
    return target.with_name(f".{target.name[:48].replace(':', '_')}.{writer}.partial")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a name to write to; that file replaces `path` if the block ends without error.

    A link is followed, and a device or pipe is written directly. Not collective.
    """
    target = _target(path)
    if target is None:
        yield Path(path)
        return
    _remove_abandoned(target.parent)
    partial = _partial_name(target)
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
