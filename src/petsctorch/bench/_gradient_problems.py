"""The problems of `bench gradients`, for torch and JAX alike, and how a solver is timed on them.

The loss is the mean square of the last state. Its gradient is by the parameters `k`.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# From a solver's setting, such as its tolerance, to the gradient.
Solver = Callable[[float], np.ndarray]

_SECONDS_OF_TIMING, _MOST_RUNS, _MOST_TRIES = 3.0, 5, 6
_QUICK_POINTS = 16


@dataclass(frozen=True)
class Problem:
    """On a periodic square, or with no `diffusion` in cells that are independent.

    `initial` is (species, n, n) and `k` is (parameters, n, n). `reaction` takes a sequence of each.
    """

    reaction: Callable[[Any, Any], Sequence[Any]]
    initial: np.ndarray
    k: np.ndarray
    duration: float
    diffusion: tuple[float, ...] = ()
    length: float = 1.0

    @property
    def couplings(self) -> np.ndarray:
        return np.reshape(self.diffusion, (-1, 1, 1)) * (self.k.shape[-1] / self.length) ** 2


def _gray_scott(y: Any, k: Any) -> Sequence[Any]:
    growth = y[0] * y[1] * y[1]
    return k[0] * (1 - y[0]) - growth, growth - (k[0] + 0.06) * y[1]


def _brusselator(y: Any, k: Any) -> Sequence[Any]:
    exchange = y[0] * y[0] * y[1] - k[0] * y[0]
    return 1 + exchange - y[0], -exchange


def _robertson(y: Any, k: Any) -> Sequence[Any]:
    first, second = 0.04 * k[0] * y[0] - 1e4 * k[1] * y[1] * y[2], 3e7 * k[2] * y[1] * y[1]
    return -first, first - second, second


def problem(name: str, n: int) -> Problem:
    x, y = np.meshgrid(*[np.arange(n) / n] * 2)
    wave = np.sin(2 * math.pi * x) * np.cos(2 * math.pi * y)
    if name == "Gray-Scott":
        inside = (abs(x - 0.5) <= 0.1) & (abs(y - 0.5) <= 0.1)
        v = inside * (np.sin(10 * math.pi * x) * np.sin(10 * math.pi * y)) ** 2 / 4
        feed = 0.024 * (1 + 0.1 * wave[None])
        duration = 200.0 if n > _QUICK_POINTS else 10.0
        return Problem(_gray_scott, np.stack([1 - 2 * v, v]), feed, duration, (8e-5, 4e-5), 2.5)
    if name == "Brusselator":
        initial = np.stack([22 * y * (1 - y) ** 1.5, 27 * x * (1 - x) ** 1.5])
        return Problem(_brusselator, initial, 3.4 * (1 + 0.1 * wave[None]), 1.5, (0.1, 0.1))
    initial = np.stack([np.ones_like(x), 0 * x, 0 * x])
    return Problem(_robertson, initial, 2.0 ** np.stack([wave, 2 * x - 1, 2 * y - 1]), 40.0)


def measured(solver: Solver, setting: float, reference: str, target: float) -> dict[str, Any]:
    """Halve `setting` until the gradient's relative error meets `target`; time that in CPU seconds.

    `reference` is the path of the right gradient.
    """
    expected = np.load(reference)

    def timed() -> tuple[float, float]:
        start = time.process_time()
        found = solver(setting)
        seconds = time.process_time() - start
        return seconds, float(np.linalg.norm(found - expected) / np.linalg.norm(expected))

    for _ in range(_MOST_TRIES):
        first, error = timed()
        if error <= target:
            break
        setting /= 2
    else:
        return {"note": f"its error stayed at {error:.2g}"}
    # A first call is slower, which only a long one makes up for.
    runs = [first if first > _SECONDS_OF_TIMING else timed()[0]]
    while len(runs) < _MOST_RUNS and sum(runs) < _SECONDS_OF_TIMING:
        runs.append(timed()[0])
    return {"setting": setting, "error": error, "seconds": statistics.median(runs)}
