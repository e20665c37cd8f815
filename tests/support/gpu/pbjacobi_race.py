"""Time BlockJacobi beside PETSc's own, on a GPU."""

import statistics

import torch

from petsctorch.bench._table import Table
from petsctorch.bench.gpu_kernels import seconds_per_call
from support.gpu.petsc_checks import preconditioner, stencil_system


def _milliseconds(call, device, repeats):
    with torch.cuda.device(device):
        return 1e3 * seconds_per_call(call, repeats)


def race_with_pbjacobi(device, side, milliseconds=_milliseconds):
    """Time both in turn, each from values that have just changed on the device."""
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
    return table
