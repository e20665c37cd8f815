"""Choose checks and run them on a GPU, in Triton's interpreter, or only through the compiler."""

import contextlib
import time
import traceback
from typing import NamedTuple
from unittest import mock

import torch

from petsctorch.codegen.backends import forced
from support.gpu import claw_sweeps, functions, operators, programs, sparse, streams
from support.gpu.trial import Trial

_MODULES = (functions, operators, sparse)
_OPTIONAL = ("llvmlite", "scipy")


class Job(NamedTuple):
    mode: str  # "cuda", "interpret", or an architecture such as "sm_90"
    check: str
    dtype: str
    n: int

    @property
    def name(self):
        return f"{self.check}-{self.dtype}-{self.n}"


def jobs(mode, sizes=None):
    """List the checks. Given `sizes`, each runs at all of them, in both precisions."""
    if sizes:
        shapes = [(dtype, n) for n in sizes for dtype in ("float64", "float32")]
    elif mode == "cuda":
        shapes = [("float64", n) for n in (1, 2, 5, 8, 13, 32)] + [("float32", 3), ("float32", 8)]
    else:
        # The compiler gets the size that needs most registers, and the interpreter padded ones.
        shapes = [("float64", 3), ("float32", 2)] if mode == "interpret" else [("float64", 8)]
    listed = [
        Job(mode, check.__name__, *shape)
        for shape in shapes
        for module in _MODULES
        for check in module.CHECKS
    ]
    in_float64 = (*programs.CHECKS_IN_FLOAT64, *claw_sweeps.CHECKS_IN_FLOAT64)
    listed += [Job(mode, check.__name__, "float64", 3) for check in in_float64]
    if mode in ("cuda", "interpret"):
        others = [check for m in (*_MODULES, claw_sweeps) for check in m.CHECKS_AT_ONE_SIZE]
        listed += [Job(mode, check.__name__, "float64", 3) for check in others]
    if mode == "interpret" and not sizes:  # Above 8 rows, loops and layouts change.
        listed += [Job(mode, name, "float64", 9) for name in ("block_factors", "sweeps")]
    if mode == "cuda":
        listed += [Job(mode, check.__name__, "float32", 8) for check in streams.CHECKS_ON_A_GPU]
    return listed


@contextlib.contextmanager
def _launches_into(launched):
    """Note the kernels that run, and turn a fall back on plain torch into a failure."""
    from petsctorch.codegen.triton import launch

    run = launch.Kernel.run

    def noted(kernel, *arguments):
        launched.add(kernel.name)
        run(kernel, *arguments)

    def refuse(reason):
        raise AssertionError(reason)

    with (
        mock.patch.object(launch.Kernel, "run", noted),
        mock.patch.object(launch, "warn_without_triton", refuse),
    ):
        yield


def _attempt(job, launched, binaries):
    modules = (*_MODULES, programs, streams, claw_sweeps)
    check = next(getattr(m, job.check) for m in modules if hasattr(m, job.check))
    dtype = getattr(torch, job.dtype)
    if job.mode == "cuda":
        with _launches_into(launched):
            check(Trial("cuda", dtype, job.n, 1031))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The other processes share the GPU.
    elif job.mode == "interpret":
        from support.gpu.libdevice import interpreting_libdevice
        from support.gpu.placement import following_devices
        from support.gpu.races import watching

        with watching(), interpreting_libdevice(), following_devices(), _launches_into(launched):
            check(Trial("cuda", dtype, job.n, 37 if job.n < 8 else 7))
    else:
        from support.gpu.ahead import compiling_for

        with forced("triton"), compiling_for(job.mode, binaries):
            check(Trial("cpu", dtype, job.n, 37, compares=False))
        launched.update(binary["kernel"] for binary in binaries)


def run(job):
    """Return a check's result, ready for JSON, or None if it needs another process."""
    if job.mode == "cuda" and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # After one check's stray access, every CUDA call fails.
            return None
    start, launched, binaries = time.perf_counter(), set(), []
    result = {"name": job.name, "mode": job.mode, "outcome": "passed"}
    try:
        _attempt(job, launched, binaries)
        assert launched or job.mode.startswith("sm_"), "no Triton kernel ran"
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).startswith(_OPTIONAL)
        missing |= isinstance(error, Trial.Unavailable)
        result["outcome"] = "skipped" if missing else "failed"
        result["reason"] = str(error) if missing else traceback.format_exc()
    seconds = round(time.perf_counter() - start, 2)
    return result | {"seconds": seconds, "kernels": sorted(launched), "binaries": binaries}
