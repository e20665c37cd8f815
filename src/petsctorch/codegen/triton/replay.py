"""Replay a long series of launches as one CUDA graph."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch


class Replayer:
    """Runs launches as they are at first, and from a graph once the same key comes again.

    The key must cover every address that they use. They must allocate nothing.
    """

    def __init__(self) -> None:
        self._key: Hashable = None
        self._graph: Any = None

    def run(self, launches: Callable[[], None], key: Hashable, device: torch.device) -> None:
        if device.type != "cuda":
            launches()
            return
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():  # The caller's own graph takes them.
                launches()
            elif key != self._key:
                # This also compiles and loads the kernels, which a capture must not do.
                launches()
                self._key, self._graph = key, None
            else:
                self._graph = self._graph or _captured(launches)
                self._graph.replay()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an older graph or a dropped CUDA Vec is an error within a capture, and ends it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _captured(launches: Callable[[], None]) -> Any:
    # torch.cuda.graph would wait for the device and empty the allocator's cache. A capture runs
    # nothing, so its stream needs no ordering; but it cannot be the default stream.
    graph = torch.cuda.CUDAGraph()
    with _no_collection(), torch.cuda.stream(torch.cuda.Stream()):
        # Threads of MPI may call CUDA meanwhile.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    return graph
