"""Replay a long series of launches as one CUDA graph."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from petsctorch.codegen.backends import backend_for


class Replayer:
    """Runs launches as they are at first, and from a graph once the same key comes again.

    The key must cover every address that they use. They must not wait for the device, nor depend
    on anything else on the host, nor keep what they allocate: all graphs share that memory, and so
    must not run at once. If a capture fails, they run as they are from then on.
    """

    _can_capture = True

    def __init__(self) -> None:
        self._key: Hashable = None
        self._graph: Any = None

    def run(self, launches: Callable[[], None], key: Hashable, device: torch.device) -> None:
        if device.type != "cuda" or not Replayer._can_capture:
            launches()
            return
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():  # The caller's own graph takes them.
                launches()
            elif key != self._key:
                # This also compiles and loads the kernels, which a capture must not do.
                launches()
                self._key, self._graph = key, None
            elif self._has_graph(launches):
                self._graph.replay()
            else:
                launches()

    def _has_graph(self, launches: Callable[[], None]) -> bool:
        try:
            self._graph = self._graph or _captured(launches)
        except RuntimeError as error:  # A capture runs nothing, so nothing is half done.
            Replayer._can_capture = False
            message = f"petsctorch launches kernels one by one, since a CUDA graph failed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._graph is not None


def replayed(
    steps: list[Callable[[], object]], key: Callable[[], Hashable], like: torch.Tensor
) -> list[Callable[[], object]]:
    """Return steps with the same effect: one that a Replayer runs, if `like` is Triton's."""
    if not like.is_cuda or backend_for(like) != "triton":
        return steps
    replayer = Replayer()

    def launches() -> None:
        for step in steps:
            step()

    return [lambda: replayer.run(launches, key(), like.device)]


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


@functools.cache
def _side_stream(device: int) -> Any:
    """One serves all captures, since cuBLAS keeps a work space for each stream that it meets."""
    return torch.cuda.Stream(device)


# Each device's first graph keeps alive the pool from which all allocate. Pools of their own would
# pile up until the cache is emptied; and as a graph ends, torch frees the work space of cuBLAS, to
# which the other graphs still write.
_first_graphs: dict[int, Any] = {}


def _captured(launches: Callable[[], None]) -> Any:
    # torch.cuda.graph would wait for the device and empty the allocator's cache. A capture runs
    # nothing, so its stream needs no ordering; but it cannot be the default stream.
    graph, device = torch.cuda.CUDAGraph(), torch.cuda.current_device()
    pool = _first_graphs[device].pool() if device in _first_graphs else None
    with _no_collection(), torch.cuda.stream(_side_stream(device)):
        # Threads of MPI may call CUDA meanwhile.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    _first_graphs.setdefault(device, graph)
    return graph
