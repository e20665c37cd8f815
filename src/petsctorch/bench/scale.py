"""Time and memory per unknown, at the other benchmarks' sizes and at ten times those."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from petsc4py import PETSc

from petsctorch.bench._peak import peak_growth
from petsctorch.bench._refusal import require_real_petsc
from petsctorch.bench._scaled_jobs import JOBS, Job
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn

# Large enough to get the same kernels compiled as the full size.
_WARM_UP_FACTOR = 1 / 32


def run(quick: bool) -> list[Table]:
    require_real_petsc("this benchmark")
    torch.set_num_threads(1)
    rows = []
    for name, build in JOBS.items():
        rows.append({"job": name} | _figures(build, quick))
        PETSc.garbage_cleanup()
    method = (
        "One rank and thread. Times are medians, in turn. Memory is the rise in peak RSS while the "
        "problem is built and run once. A ratio is per unknown: ten times the size over the size."
    )
    return [Table("Ten times the size", method, rows)]


def _figures(build: Callable[[float], Job], quick: bool) -> dict[str, Any]:
    factor = 2e-4 if quick else 1
    build(factor if quick else _WARM_UP_FACTOR)[1]()
    jobs: list[Job] = []

    def build_and_run(factor: float) -> None:
        jobs.append(build(factor))
        jobs[-1][1]()

    peaks = [peak_growth(partial(build_and_run, times * factor)) for times in (1, 10)]
    (unknowns, small), (more_unknowns, large) = jobs
    seconds = time_in_turn({"small": small, "large": large}, rounds=1 if quick else 3)
    growth = more_unknowns / unknowns
    return {
        "unknowns": unknowns,
        "ns_per_unknown": 1e9 * seconds["small"] / unknowns,
        "time_ratio": seconds["large"] / seconds["small"] / growth,
        "bytes_per_unknown": peaks[0] / unknowns,
        "memory_ratio": peaks[1] / peaks[0] / growth if peaks[0] > 0 else None,
    }
