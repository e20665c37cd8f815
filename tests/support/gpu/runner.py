"""List the checks, and run one: on a GPU, in Triton's interpreter, or only through the compiler."""

import contextlib
import dataclasses
import importlib
import re
import time
import traceback
import warnings
from unittest import mock

import torch

from petsctorch.cli.petsc_options import start_petsc
from petsctorch.codegen.backends import forced
from petsctorch.runtime.device import missing_for_cuda, usable_device
from support.gpu import claw_sweeps, functions, operators, programs, recording, sparse, streams
from support.gpu.jobs import FIRST, REST, TIMED, Job
from support.gpu.trial import Trial

_MODULES = (operators, sparse, functions)
_OPTIONAL = ("llvmlite", "scipy", "threadpoolctl", "clawpack")


def _timings(*names):
    return [Job("cuda", f"{name}_benchmark", TIMED, "timing", (name,)) for name in names]


def kernel_jobs(mode, sizes=None, recorded=None):
    """List what needs no PETSc. Given `sizes`, blocks have all of them, in both precisions."""
    if sizes:
        shapes = [(dtype, n) for n in sizes for dtype in ("float64", "float32")]
    elif mode == "cuda":
        shapes = [("float64", n) for n in (5, 1, 32, 8, 2, 13)] + [("float32", 3), ("float32", 8)]
    else:
        # The compiler gets the size that needs most registers, and the interpreter padded ones.
        shapes = [("float64", 3), ("float32", 2)] if mode == "interpret" else [("float64", 8)]

    def job(name, stage, check, *details):
        return Job(mode, name, stage, "kernel", (check.__module__, check.__name__, *details))

    def of(checks, stage=FIRST, dtype="float64", n=3):
        return [job(f"{c.__name__}-{dtype}-{n}", stage, c, dtype, n) for c in checks]

    at_each_size = [check for module in _MODULES for check in module.CHECKS]
    listed = of(programs.CHECKS_IN_FLOAT64) + of(at_each_size, FIRST, *shapes[0])
    listed += of([*claw_sweeps.CHECKS_IN_FLOAT64, *sparse.CHECKS_IN_FLOAT64])
    if mode in ("cuda", "interpret"):
        listed += of([check for m in (*_MODULES, claw_sweeps) for check in m.CHECKS_AT_ONE_SIZE])
    if mode == "cuda":
        listed += of(streams.CHECKS_ON_A_GPU, FIRST, "float32", 8)
        listed += _timings("kernels", "sweeps")
    for name in recording.solves_in(recorded) if recorded else ():
        listed.append(
            job(f"recorded_{name}", FIRST, recording.replay, "float64", 3, recorded, name)
        )
    for name in claw_sweeps.RIEMANN_SOLVERS:
        listed.append(job(f"riemann_{name}", REST, claw_sweeps.riemann_solver, "float64", 3, name))
    for shape in shapes[1:]:
        listed += of(at_each_size, REST, *shape)
    if mode == "interpret" and not sizes:  # Above 8 rows, loops and layouts change.
        listed += of((operators.block_factors, sparse.sweeps), REST, "float64", 9)
    return listed


def _solves():
    """Return each whole solve's stage and function. This starts MPI."""
    start_petsc([])
    from support.gpu.rare_solves import RARE_SOLVES
    from support.gpu.solves import SOLVES

    by_stage = (FIRST, SOLVES), (REST, RARE_SOLVES)
    return {name: (stage, solve) for stage, some in by_stage for name, solve in some.items()}


def petsc_jobs(mode):
    """List the whole solves, and for a GPU the checks of PETSc's side."""
    listed = [Job(mode, name, stage, "solve", (name,)) for name, (stage, _) in _solves().items()]
    if mode != "cuda":
        return listed
    from support.gpu.petsc_checks import CHECKS

    listed = [Job(mode, name, FIRST, "petsc", (name,)) for name in CHECKS] + listed
    listed.append(Job(mode, "pyclaw_matches_its_fortran", REST, "pyclaw", ()))
    return listed + _timings("petsc", "pyclaw")


def record(path, only):
    # The sweeps have checks of their own.
    wanted = {name: solve for name, (_, solve) in _solves().items() if "pyclaw" not in name}
    return recording.record(path, {n: solve for n, solve in wanted.items() if re.search(only, n)})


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
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "petsctorch launches kernels one by one")
        yield


@contextlib.contextmanager
def _interpreting(following, launched):
    from support.gpu.libdevice import interpreting_libdevice
    from support.gpu.races import watching

    with watching(), interpreting_libdevice(), following(), _launches_into(launched):
        yield


def _gpu(name, *, in_petsc):
    if missing := missing_for_cuda(in_petsc=in_petsc):
        raise Trial.Unavailable("; ".join(missing))
    return usable_device("cuda", name, in_petsc=in_petsc)


def _kernel(mode, found, module, name, dtype, n, *more):
    check, dtype = getattr(importlib.import_module(module), name), getattr(torch, dtype)
    if mode == "cuda":
        with _launches_into(found["kernels"]):
            check(Trial("cuda", dtype, n, 1031), *more)
    elif mode == "interpret":
        from support.gpu.placement import following_devices

        with _interpreting(following_devices, found["kernels"]):
            check(Trial("cuda", dtype, n, 37 if n < 8 else 7), *more)
    else:
        from support.gpu.ahead import compiling_for

        with forced("triton"), compiling_for(mode, found["binaries"]):
            check(Trial("cpu", dtype, n, 37, compares=False), *more)
    assert found["kernels"] or mode.startswith("sm_"), "no Triton kernel ran"


def _solve(mode, found, name):
    _, solve = _solves()[name]
    from support.gpu import solves
    from support.gpu.placed_vecs import following_vecs

    if mode == "cuda":
        device = _gpu(name, in_petsc=not name.startswith("pyclaw"))
        context = _launches_into(found["kernels"])
    elif mode == "interpret":
        device, context = "cuda", _interpreting(following_vecs, found["kernels"])
    else:
        from support.gpu.ahead import compiler_for

        compile_only = compiler_for(mode, found["binaries"])
        device, context = "cuda", following_vecs(with_twins=True, on_launch=compile_only)
    solves.require_the_hosts_results(name, solve, device, context)


def _petsc(_, found, name):
    start_petsc([])
    from support.gpu.petsc_checks import CHECKS, NEED_NO_CUDA_IN_PETSC

    with _launches_into(found["kernels"]):
        CHECKS[name](_gpu(name, in_petsc=name not in NEED_NO_CUDA_IN_PETSC))


def _pyclaw(_, found):
    start_petsc([])
    from support.gpu.claw_checks import pyclaw_matches_its_fortran

    with _launches_into(found["kernels"]):
        pyclaw_matches_its_fortran(_gpu("pyclaw", in_petsc=False))


def _timing(_, found, name):
    from petsctorch.bench import gpu_kernels

    warnings.filterwarnings("error", "petsctorch runs plain torch")
    if name == "kernels":
        tables = gpu_kernels.run(quick=False)
    elif name == "sweeps":
        tables = [claw_sweeps.timings(128, "cuda", gpu_kernels.median_seconds)]
    else:
        start_petsc([])
        from support.gpu.claw_checks import race_with_the_host
        from support.gpu.pbjacobi_race import race_with_pbjacobi

        device = _gpu(name, in_petsc=name == "petsc")
        tables = [race_with_pbjacobi(device, 64) if name == "petsc" else race_with_the_host(device)]
    found["tables"] = list(map(dataclasses.asdict, tables))


_KINDS = {f.__name__[1:]: f for f in (_kernel, _solve, _petsc, _pyclaw, _timing)}


def run(job):
    """Return a check's result, ready for JSON."""
    start, found = time.perf_counter(), {"outcome": "passed", "kernels": set(), "binaries": []}
    try:
        _KINDS[job.kind](job.mode, found, *job.details)
        if job.mode == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # The other processes share the GPU.
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).startswith(_OPTIONAL)
        missing |= isinstance(error, Trial.Unavailable)
        found["outcome"] = "skipped" if missing else "failed"
        found["reason"] = str(error) if missing else traceback.format_exc()
    kernels = sorted(found["kernels"].union(binary["kernel"] for binary in found["binaries"]))
    return found | {"seconds": round(time.perf_counter() - start, 2), "kernels": kernels}
