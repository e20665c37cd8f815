"""Measure the memory that importing and compiling take, so that reports can set it apart."""

import contextlib
import importlib._bootstrap
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from petsctorch.memory import probes


def levels() -> dict[str, int]:
    """Return the kinds of memory that both imports and later work add to."""
    status = probes.proc_figures("status")
    return {
        "rss": status.get("VmRSS") or probes.rss(),
        "files": status.get("RssFile", 0),
        "shared": status.get("RssShmem", 0),
        "free_heap": probes.free_heap() or 0,
        "python_blocks": sys.getallocatedblocks(),
        "mapped": probes.mapped_and_rss()[0],
        "allocated": probes.allocated(),
    }


class ImportAccount:
    """Growth during library imports and compilation, from this process's start on."""

    def __init__(self, script_folder: str) -> None:
        self.script_folder = script_folder
        self.taken = Counter(levels())
        self.rss_of = Counter(imports=self.taken["rss"], compiler=0)
        self.after_import: dict[str, Callable[[ModuleType], None]] = {
            "petsctorch.codegen.cpu.machine": self._watch_compiler,
            "numba.core.event": self._watch_numba,
        }
        self.seconds = self._began = 0.0
        self._depth = 0
        self._before: dict[str, int] = {}

    @property
    def busy(self) -> bool:
        """Whether an import or a compilation is under way, and not yet charged."""
        return self._depth > 0

    def _begin(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._depth += 1
            if self._depth == 1:
                self._before, self._began = levels(), time.monotonic()

    def _end(self, owner: str) -> None:
        if threading.current_thread() is threading.main_thread():
            if self._depth == 1:
                growth = {kind: level - self._before[kind] for kind, level in levels().items()}
                self.taken.update(growth)
                self.rss_of[owner] += growth["rss"]
                self.seconds += time.monotonic() - self._began
            self._depth -= 1

    @contextlib.contextmanager
    def charging(self, owner: str) -> Iterator[None]:
        """Charge the block's growth to "imports" or to the "compiler"."""
        self._begin()
        try:
            yield
        finally:
            self._end(owner)

    def watch(self) -> None:
        """Charge every later import of a module that is not the user's own."""
        # The interpreter looks this up by name, and only for a module not yet imported. Replacing
        # `__import__` instead would slow every import statement in a loop.
        bootstrap: Any = importlib._bootstrap
        find_and_load = getattr(bootstrap, "_find_and_load", None)
        if find_and_load is None:
            return

        def charged(name: str, *arguments: Any) -> ModuleType:
            own = not self.busy and self._is_users(name)
            with contextlib.nullcontext() if own else self.charging("imports"):
                module = find_and_load(name, *arguments)
            if name in self.after_import:
                self.after_import.pop(name)(module)
            return module

        # Tracebacks and warnings skip frames that seem to come from the import system.
        charged.__code__ = charged.__code__.replace(co_filename=find_and_load.__code__.co_filename)
        bootstrap._find_and_load = charged

    def _is_users(self, name: str) -> bool:
        path = os.path.join(self.script_folder, name.partition(".")[0])
        return os.path.isdir(path) or os.path.exists(f"{path}.py")

    def _watch_compiler(self, machine: Any) -> None:
        machine.around_compiler = lambda: self.charging("compiler")

    def _watch_numba(self, events: Any) -> None:
        # Numba holds this lock to compile, and also to load a kernel from its cache.
        methods = {
            "on_start": lambda *_: self._begin(),
            "on_end": lambda *_: self._end("compiler"),
        }
        events.register("numba:compiler_lock", type("Listener", (events.Listener,), methods)())
