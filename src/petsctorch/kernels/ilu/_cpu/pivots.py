"""The test of `_pivots.py` for one block of an incomplete factorisation, stored by columns."""

from typing import Any

from petsctorch.codegen.cpu.compiler import subroutine
from petsctorch.kernels.pivots import MOST_TRACE_ERROR, SLACK


@subroutine
def add_source(sources: Any, n: int, i: int, taken: float, carried: float) -> None:
    """Note that an earlier pivot, with `carried` roundings, took this from diagonal entry i."""
    sources[i] += abs(taken)
    sources[n + i] += abs(taken) * carried


@subroutine
def passes(
    inverse: Any, given: Any, taken: Any, sources: Any, carried: Any, n: int, limits: Any
) -> bool:
    """Judge the pivot `given` − `taken`, write what it carries on, and clear `sources`."""
    most, most_carried, kept = limits
    total = trace = 0.0
    for i in range(n):
        own = growth = 0.0
        for j in range(n):
            own += abs(inverse[j * n + i]) * (abs(given[i * n + j]) + abs(taken[i * n + j]))
            trace += inverse[j * n + i] * (given[i * n + j] - taken[i * n + j])
            growth += inverse[j * n + i] * taken[i * n + j]
        growth = abs(growth)
        weight = max(sources[i], abs(taken[i * n + i]))
        earlier = sources[n + i] / weight if weight else 0.0
        total += own + growth * earlier
        passed_on = growth if n == 1 else min(SLACK * n * growth, kept)
        carried[i] = min(own + passed_on * earlier, most_carried)
        sources[i] = sources[n + i] = 0
    return total < most and abs(trace - n) < MOST_TRACE_ERROR
