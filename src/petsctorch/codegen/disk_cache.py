"""Keep compiled kernels on disk.

Ranks compile at the same time, and the files hold code that will run. So a file is named by
everything that its code depends on, appears atomically, and carries a checksum.
"""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

_SOURCE_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (petsctorch[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def cache_folder() -> Path | None:
    """Return the first usable folder, or None if kernels must be compiled in every run."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    candidates = [
        os.environ.get("PETSCTORCH_CACHE") or Path(user_cache, "petsctorch"),
        Path(tempfile.gettempdir(), f"petsctorch-{os.getuid()}"),
    ]
    for folder in map(Path, candidates):
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
            # The files hold code that will run, so nobody else may be able to put any there.
            private = status.st_uid == os.getuid() and not status.st_mode & 0o002
            if private and status.st_mode & 0o200 and os.access(folder, os.W_OK):
                return folder
    return None


@functools.cache
def source_digest(module: str) -> str:
    """Hash a module's source with that of every petsctorch module it imports, however deep."""
    sources: dict[str, str] = {}
    waiting = [module, "petsctorch.codegen.cpu.machine"]
    while waiting:
        name = waiting.pop()
        if name not in sources:
            sources[name] = _source(name)
            for package, names in _IMPORT.findall(sources[name]):
                waiting += [package, *(f"{package}.{word}" for word in re.findall(r"\w+", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


@functools.cache
def _source(module: str) -> str:
    place = _SOURCE_ROOT.joinpath(*module.split("."))
    paths = (path for path in (place.with_suffix(".py"), place / "__init__.py") if path.is_file())
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def name_for(label: str, identity: object) -> str:
    """Return an identifier that differs whenever the `repr` of `identity` does."""
    return f"{label}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


def read(name: str) -> bytes | None:
    """Return what was stored under `name`, or None if it is missing or damaged."""
    folder = cache_folder()
    try:
        stored = (folder / f"{name}.kernel").read_bytes() if folder else b""
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def write(name: str, code: bytes) -> None:
    if (folder := cache_folder()) is None:
        return
    draft = folder / f"{name}.{os.urandom(8).hex()}"
    try:
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(folder / f"{name}.kernel")
    except OSError:  # A full disk costs the next run a compilation, no more.
        with contextlib.suppress(OSError):
            draft.unlink()
