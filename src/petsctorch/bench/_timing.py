"""Time rivals in turn, so that a noisy machine slows all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np


def time_in_turn(
    rivals: Mapping[str, Callable[[], object]], *, rounds: int = 9, calls: int = 1
) -> dict[str, float]:
    """Return each rival's median seconds per call, after one untimed call that compiles."""
    for rival in rivals.values():
        rival()
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            start = time.perf_counter()
            for _ in range(calls):
                rival()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in seconds.items()}


def copy_rate(nbytes: int = 1 << 27) -> float:
    """Return the bytes read plus written per second by a copy on torch's current threads."""
    import torch

    source = torch.from_numpy(np.ones(nbytes // 8))
    target = torch.from_numpy(np.empty(nbytes // 8))
    return 2 * nbytes / time_in_turn({"copy": lambda: target.copy_(source)})["copy"]
