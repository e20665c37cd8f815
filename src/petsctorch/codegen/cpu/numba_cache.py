"""Keep compiled kernels on disk.

Numba's own cache numbers its files through a shared index, so ranks that compile different
kernels at once can swap them, and it runs damaged machine code unchecked. Here a file is named
by everything its code depends on, appears atomically, and carries a checksum.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize

_SOURCE_ROOT = Path(__file__).parents[3]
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
def _source_digest(module: str) -> str:
    """Hash a module's source with that of every petsctorch module it imports, however deep."""
    sources: dict[str, str] = {}
    waiting = [module, "petsctorch.codegen.cpu.compiler"]
    while waiting:
        name = waiting.pop()
        path = _SOURCE_ROOT.joinpath(*name.split(".")).with_suffix(".py")
        if name not in sources and path.is_file():
            sources[name] = path.read_text(encoding="utf-8")
            for package, names in _IMPORT.findall(sources[name]):
                waiting += [package, *(f"{package}.{word}" for word in re.findall(r"\w+", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


class DiskCache(caching.NullCache):
    """The cache of one specialised kernel, with a file for each combination of argument types."""

    def __init__(self, build: Callable[..., Any], constants: tuple[Any, ...]) -> None:
        self._name = build.__name__
        self._identity = (
            build.__module__,
            constants,
            _source_digest(build.__module__),
            numba.__version__,
            sys.version_info[:2],
        )

    def _path(self, argument_types: Any, context: Any) -> Path | None:
        folder = cache_folder()
        if folder is None:
            return None
        # The processor is part of the key, since a cluster's nodes share home folders.
        key = repr((self._identity, str(argument_types), context.codegen().magic_tuple()))
        return folder / f"{self._name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        path = self._path(sig, target_context)
        try:
            stored = path.read_bytes() if path else b""
        except OSError:
            return None
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() != checksum:
            return None
        target_context.refresh()
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(code))

    def save_overload(self, sig: Any, cres: Any) -> None:
        path = self._path(sig, cres.target_context)
        if path is None or cres.library.has_dynamic_globals:
            return
        code = serialize.dumps(cres._reduce())
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
        except OSError:  # A full disk costs the next run a compilation, no more.
            with contextlib.suppress(OSError):
                draft.unlink()
