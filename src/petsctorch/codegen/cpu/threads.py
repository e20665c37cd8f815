"""Share a kernel's batch among torch's threads.

A second pool would fight for the cores with torch's workers, which spin for a
while after each operation. So the shares run on torch's own OpenMP team.
"""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# Below this a second thread costs more to wake than it saves.
_MIN_WORK_PER_THREAD = 1 << 19

_TeamBody = ctypes.CFUNCTYPE(None, ctypes.py_object)


def shares_for(work: int) -> int:
    """Return the threads among which `run_split` shares so much work."""
    return max(min(torch.get_num_threads(), work // _MIN_WORK_PER_THREAD), 1)


def run_split(kernel: Callable[..., Any], count: int, work: int, *arguments: Any) -> None:
    """Call `kernel(start, stop, *arguments)` on shares of `range(count)`, and wait for all.

    `work` is about the number of bytes the whole call moves, or more if arithmetic dominates.
    """
    shares = min(count, shares_for(work))
    if shares <= 1:
        kernel(0, count, *arguments)
        return
    waiting = iter(range(shares))
    errors: list[BaseException] = []

    def take_shares() -> None:
        try:
            for share in waiting:
                kernel(count * share // shares, count * (share + 1) // shares, *arguments)
        except BaseException as error:  # It cannot cross the OpenMP runtime.
            errors.append(error)

    _team_runner()(take_shares, torch.get_num_threads())
    if errors:
        raise errors[0]


@_TeamBody
def _call(body: Callable[[], None]) -> None:
    body()


def _run_on_new_threads(body: Callable[[], None], threads: int) -> None:
    with ThreadPoolExecutor(threads - 1) as pool:
        for _ in range(threads - 1):
            pool.submit(body)
        body()


@functools.cache
def _team_runner() -> Callable[[Callable[[], None], int], None]:
    try:
        # GNU's entry point, which LLVM's and Intel's runtimes export too.
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return _run_on_new_threads
    parallel.argtypes = [_TeamBody, ctypes.py_object, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return lambda body, threads: parallel(_call, body, threads, 0)
