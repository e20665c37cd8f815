"""The PETSc part of `scripts/gpu-check`: a program that prints its results as JSON."""

import dataclasses
import importlib.util
import json
import statistics
import sys
import time
import traceback

from petsctorch.bench._table import Table
from petsctorch.cli.petsc_options import start_petsc
from petsctorch.cli.reserved_stdout import reserved_stdout
from petsctorch.runtime.device import missing_for_cuda, usable_device


def _milliseconds(call, device, repeats):
    import torch

    from petsctorch.bench.gpu_kernels import seconds_per_call

    with torch.cuda.device(device):
        return 1e3 * seconds_per_call(call, repeats)


def race_with_pbjacobi(device, side, milliseconds=_milliseconds):
    """Time both in turn, each from values that have just changed on the device."""
    from support.gpu.petsc_checks import preconditioner, stencil_system

    method = f"aijcusparse on {side}³ points; device events after warm-up, median of 5."
    table = Table("BlockJacobi against PETSc's CUDA pbjacobi", method, [])
    for dof in (3, 5, 8):
        stencil = stencil_system(device, side, dof)
        mat = stencil.to_aij()
        x, y = mat.createVecs()
        x.set(1.0)
        pcs = {name: preconditioner(mat, name) for name in ("BlockJacobi", "pbjacobi")}
        times = {(name, stage): [] for name in pcs for stage in ("set_up", "apply")}
        for _ in range(6):
            for name, pc in pcs.items():
                stencil.to_aij(out=mat)
                times[name, "set_up"].append(milliseconds(pc.setUp, device, 1))
                times[name, "apply"].append(milliseconds(lambda: pc.apply(x, y), device, 20))  # noqa: B023
        row = {"block_size": dof}
        for stage in ("set_up", "apply"):
            ours, theirs = (statistics.median(times[name, stage][1:]) for name in pcs)
            row |= {f"{stage}_ms": ours, f"pbjacobi_{stage}_ms": theirs}
            row[f"{stage}_speed_up"] = theirs / ours
        table.rows.append(row)
    return dataclasses.asdict(table)


def _attempt(name, check, in_petsc):
    if missing := missing_for_cuda(in_petsc=in_petsc):
        return {"name": name, "outcome": "skipped", "reason": "; ".join(missing), "seconds": 0}
    start, result = time.perf_counter(), {"name": name, "outcome": "passed"}
    try:
        check(usable_device("cuda", name, in_petsc=in_petsc))
    except Exception:
        result |= {"outcome": "failed", "reason": traceback.format_exc()}
    return result | {"seconds": round(time.perf_counter() - start, 2)}


def results():
    if absent := [name for name in ("petsc4py", "mpi4py") if not importlib.util.find_spec(name)]:
        reason = f"{absent[0]} is not installed"
        skipped = {"name": "petsc", "outcome": "skipped", "reason": reason, "seconds": 0}
        return {"checks": [skipped], "benchmarks": []}
    start_petsc([])
    from support.gpu.petsc_checks import CHECKS, NEED_NO_CUDA_IN_PETSC

    checks = [
        _attempt(name, check, name not in NEED_NO_CUDA_IN_PETSC) for name, check in CHECKS.items()
    ]
    tables = []
    checks.append(_attempt("benchmark", lambda on: tables.append(race_with_pbjacobi(on, 64)), True))
    return {"checks": checks + _with_pyclaw(tables), "benchmarks": tables}


def _with_pyclaw(tables):
    if not importlib.util.find_spec("clawpack"):
        reason = "clawpack is not installed"
        return [{"name": "pyclaw", "outcome": "skipped", "reason": reason, "seconds": 0}]
    from support.gpu.claw_checks import pyclaw_matches_its_fortran, race_with_the_host

    return [
        _attempt("pyclaw", pyclaw_matches_its_fortran, False),
        _attempt("pyclaw_benchmark", lambda on: tables.append(race_with_the_host(on)), False),
    ]


if __name__ == "__main__":
    with reserved_stdout(True) as out:
        found = results()
        json.dump(found, out)
    sys.exit(any(check["outcome"] == "failed" for check in found["checks"]))
