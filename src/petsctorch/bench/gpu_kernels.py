"""Triton kernels on a GPU, against plain torch and the copy bandwidth."""

import functools
import statistics
from collections.abc import Callable

import torch

from petsctorch.bench._gpu_workloads import workloads
from petsctorch.bench._table import Table
from petsctorch.codegen.backends import forced

_TITLE = "Kernels on a GPU"


def seconds_per_call(call: Callable[[], object], calls: int) -> float:
    """Time some calls with events on the current stream."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / calls


def median_seconds(call: Callable[[], object]) -> float:
    """Return the median time on the device, after calls that compile and capture graphs."""
    timed = functools.partial(seconds_per_call, call)
    timed(2)
    calls = max(1, min(50, int(0.02 / timed(1))))
    return statistics.median(timed(calls) for _ in range(5))


def _copy_rate(nbytes: int) -> float:
    source, target = torch.ones(2, nbytes // 8, dtype=torch.float64, device="cuda")
    return 2 * nbytes / median_seconds(lambda: target.copy_(source))


def run(quick: bool) -> list[Table]:
    if not torch.cuda.is_available():
        return [Table(_TITLE, "Nothing was measured.", [{"result": "torch finds no CUDA GPU"}])]
    side = 16 if quick else 128
    copy_rate = _copy_rate(256 * side**3)
    table = Table(
        _TITLE,
        f"{torch.cuda.get_device_name()}, float64, {side}³ points; device events after warm-up, "
        f"median of 5. A copy moves {copy_rate / 1e9:.0f} GB/s, read plus written. "
        "The share of that counts stored values and vectors once.",
        [],
    )
    for name, build in workloads(side, torch.device("cuda")).items():
        work = build()
        ours = median_seconds(work.ours)
        with forced("torch"):
            theirs = median_seconds(work.stock or build().ours)
        table.rows.append(
            {
                "kernel": name,
                "ms": 1e3 * ours,
                "torch_ms": 1e3 * theirs,
                "speed_up": theirs / ours,
                "share_of_copy": work.nbytes / ours / copy_rate,
            }
        )
        del work
    return [table]
