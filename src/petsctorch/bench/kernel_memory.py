"""The kernels' peak memory beside its estimate, and a stack ten times its budget."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from petsctorch import kernels
from petsctorch.bench._peak import peak_growth
from petsctorch.bench._table import Table
from petsctorch.memory.units import MIB


def run(quick: bool) -> list[Table]:
    mebibytes = 2 if quick else 32
    return [
        Table(
            "Memory of a call beyond its inputs, in MiB",
            "The rise in peak resident memory during a call, after a first call has compiled it.",
            estimates(mebibytes, with_torch=not quick),
        ),
        Table(
            "Inverting a .npy file of 4 by 4 blocks into another",
            "map_batches, with the files in the temporary folder. Sizes are in MiB.",
            [over_budget(1 if quick else 64)],
        ),
    ]


def _calls(mebibytes: int) -> Any:
    def blocks(n: int, columns: int = 0, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        count = mebibytes * MIB // (dtype.itemsize * n * (columns or n))
        return (torch.ones(n, 1) + torch.eye(n, columns or n)).to(dtype).repeat(count, 1, 1)

    ours = partial(kernels.solve_triangular, upper=False)
    theirs = partial(torch.linalg.solve_triangular, upper=False)
    for n in (8, 40):
        factor, b = blocks(n)[0].clone(), blocks(n, 1)
        yield f"solve_triangular, one factor of {n}", ours, theirs, (factor, b)
    lu, pivots = kernels.lu_factor(factor)
    yield "lu_solve, one factor of 40", kernels.lu_solve, torch.linalg.lu_solve, (lu, pivots, b)
    b = b[: len(b) // 4].unsqueeze(1)
    yield "bmm, 4 shared blocks of 40", kernels.bmm, torch.matmul, (blocks(40)[:4].clone(), b)
    yield "lu_factor, 2", kernels.lu_factor, torch.linalg.lu_factor, (blocks(2),)
    for n, dtype in [(5, torch.float64), (40, torch.float64), (5, torch.complex128)]:
        label = f"inverse, {n}" + ", complex" * dtype.is_complex
        yield label, kernels.inverse, torch.linalg.inv, (blocks(n, dtype=dtype),)
    tensors = (blocks(40), kernels.lu_factor(blocks(40))[1], blocks(40))
    yield "lu_solve, 40, factors by rows", kernels.lu_solve, torch.linalg.lu_solve, tensors


def estimates(mebibytes: int, with_torch: bool) -> list[dict[str, Any]]:
    rows = []
    for label, ours, theirs, tensors in _calls(mebibytes):
        estimate = kernels.estimate_memory(ours, *tensors)
        ours(*tensors)
        rows.append(
            {
                "call": label,
                "output": estimate.output / MIB,
                "estimated": (estimate.total - estimate.inputs) / MIB,
                "measured": peak_growth(partial(ours, *tensors)) / MIB,
                "torch": peak_growth(partial(theirs, *tensors)) / MIB if with_torch else None,
            }
        )
    return rows


def over_budget(mebibytes: int, fortran_order: bool = False) -> dict[str, Any]:
    budget = mebibytes * MIB
    shape = (10 * budget // 128, 4, 4)
    scales = np.arange(1.0, shape[0] + 1)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "blocks.npy"), Path(folder, "inverses.npy")
        blocks = np.lib.format.open_memmap(source, "w+", float, shape, fortran_order)
        for i in range(4):
            blocks[:, i, 3 - i] = scales
        del blocks
        np.lib.format.open_memmap(target, "w+", float, shape)
        small = np.tile(np.eye(4), (8, 1, 1))
        kernels.map_batches(kernels.inverse, small, out=small, budget=budget)
        start = time.perf_counter()
        peak = peak_growth(
            lambda: kernels.map_batches(kernels.inverse, source, out=target, budget=budget)
        )
        seconds = time.perf_counter() - start
        error = np.abs(np.load(target, mmap_mode="r")[:, 0, 3] * scales - 1).max()
    sizes = {"stack": 10 * mebibytes, "budget": mebibytes, "peak": peak / MIB}
    return {**sizes, "seconds": seconds, "error": float(error)}
