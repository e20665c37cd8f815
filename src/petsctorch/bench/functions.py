"""Batched solves, factorisations and products of small blocks, beside torch's."""

from functools import partial
from typing import Any

import torch

from petsctorch.bench._dense import contest, on_threads
from petsctorch.bench._table import Table
from petsctorch.bench._timing import copy_rate, time_in_turn

_SIZES = {
    "solve_triangular": (2, 3, 5, 8, 16),
    "lu_factor": (2, 3, 5, 8),
    "lu_solve": (2, 3, 5, 8),
    "inverse": (2, 3, 5, 8),
    "cholesky": (3, 8),
    "cholesky_solve": (3, 8),
    "bmm, vector": (2, 3, 5),
    "bmm, matrix": (2, 3, 5),
    "bmm, transposed, vector": (2, 3, 5),
    "bmm, transposed, matrix": (2, 3, 5),
}


def run(quick: bool) -> list[Table]:
    return [table(threads, quick) for threads in (1, 2)]


def table(threads: int, quick: bool) -> Table:
    nbytes = 1 << (16 if quick else 26)
    with on_threads(threads):
        rate = copy_rate(2 * nbytes)
        rows = [
            _row(name, n, nbytes, rate)
            for name, sizes in _SIZES.items()
            for n in ((3,) if quick else sizes)
        ]
    return Table(
        f"Functions on {nbytes / 2**20:g} MiB of float64 blocks, {threads} thread(s)",
        "Nanoseconds per block, with a new result for each call, and again with out= on both "
        "sides. Bandwidth is the bytes of the inputs and results per second with out=, as a "
        f"percentage of what a copy reads and writes: {rate / 1e9:.1f} GB/s.",
        rows,
    )


def _row(name: str, n: int, nbytes: int, rate: float) -> dict[str, Any]:
    count = -(-nbytes // (8 * n * n))
    match = contest(name, count, n)
    rivals = match.rivals()
    out, expected = rivals["ours"](), rivals["torch"]()
    results = out if isinstance(out, tuple) else (out,)
    first = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(results[0][-999:], first[-999:], rtol=1e-6, atol=1e-6)
    rivals |= {f"{side} out": partial(rival, out=out) for side, rival in rivals.items()}
    seconds = time_in_turn(rivals, rounds=3)
    moved = sum(tensor.nbytes for tensor in (*match.tensors, *results))
    return {
        "kernel": name,
        "n": n,
        "torch_ns": seconds["torch"] / count * 1e9,
        "ours_ns": seconds["ours"] / count * 1e9,
        "speedup": seconds["torch"] / seconds["ours"],
        "speedup_with_out": seconds["torch out"] / seconds["ours out"],
        "bandwidth_%": 100 * moved / seconds["ours out"] / rate,
    }
