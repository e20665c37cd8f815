"""The block-diagonal and low-rank operators beside batched torch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from petsctorch.bench._table import Table
from petsctorch.bench._timing import copy_rate, time_in_turn
from petsctorch.kernels.block_diagonal import BlockDiagonal
from petsctorch.kernels.low_rank import LowRankBlockDiagonal
from petsctorch.kernels.pages import allocate

# A name, our call, the bytes it moves, and torch's calls by name.
Case = tuple[str, Callable[[], object], int, dict[str, Callable[[], object]]]


def _random(*shape: int) -> torch.Tensor:
    """Both sides read huge pages, which torch would not ask for."""
    return allocate(shape, torch.float64, torch.device("cpu")).uniform_(-1, 1)


def _block_cases(size: int, nbytes: int) -> Iterator[Case]:
    count = nbytes // (8 * size**2)
    blocks = _random(count, size, size).add_(size * torch.eye(size))
    x, out = _random(2, count, size, 1)
    lu, moved = BlockDiagonal(blocks), blocks.nbytes + 2 * x.nbytes
    bmm: dict[str, Callable[[], object]] = {"bmm": lambda: torch.bmm(blocks, x, out=out)}
    yield f"multiply, n = {size}", lambda: lu.multiply(x, out=out), moved, bmm
    factors = torch.linalg.lu_factor(blocks)
    lu_solve = {"lu_solve": lambda: torch.linalg.lu_solve(*factors, x, out=out)}
    yield f"LU solve, n = {size}", lambda: lu.solve(x, out=out), moved, lu_solve
    half = BlockDiagonal(blocks, factor="inverse", precision="half", keep_blocks=False)
    moved = half.nbytes + 2 * x.nbytes
    yield f"16-bit inverse, n = {size}", lambda: half.solve(x, out=out), moved, bmm


def _low_rank_cases(nbytes: int, size: int = 50, rank: int = 5) -> Iterator[Case]:
    count = nbytes // (16 * size * rank)
    # Rows of length n are the layout in which torch's two products are fastest.
    ut, vt = _random(2, count, rank, size)
    x, out = _random(2, count, size, 1)
    ones, small = torch.ones(count, rank, dtype=x.dtype), _random(count, rank, 1)
    dense = torch.bmm(ut.mT, vt, out=_random(count, size, size))
    rivals: dict[str, Callable[[], object]] = {
        "dense bmm": lambda: torch.bmm(dense, x, out=out),
        "two bmms": lambda: torch.bmm(ut.mT, torch.bmm(vt, x, out=small), out=out),
    }
    bare = LowRankBlockDiagonal(ut.mT, ones, vt.mT)
    label, vectors = f"n = {size}, rank {rank}", 2 * x.nbytes
    yield (
        f"low-rank multiply, {label}",
        lambda: bare.multiply(x, out=out),
        bare.nbytes + vectors,
        rivals,
    )
    shifted = LowRankBlockDiagonal(ut.mT, ones, vt.mT, diagonal=30.0)
    moved, inverse = bare.nbytes + x.nbytes + vectors, {"dense bmm": rivals["dense bmm"]}
    yield f"Woodbury solve, {label}", lambda: shifted.solve(x, out=out), moved, inverse


def _rows(cases: Iterator[Case], rates: dict[int, float]) -> Iterator[dict[str, Any]]:
    for name, ours, moved, rivals in cases:
        rows: dict[str, dict[str, Any]] = {
            rival: {"case": name, "baseline": rival} for rival in rivals
        }
        for threads, rate in rates.items():
            torch.set_num_threads(threads)
            seconds = time_in_turn({"ours": ours, **rivals}, rounds=7)
            for rival, row in rows.items():
                row[f"speed-up_({threads})"] = seconds[rival] / seconds["ours"]
                row[f"share_of_copy_({threads})"] = moved / seconds["ours"] / rate
        yield from rows.values()


def run(quick: bool) -> list[Table]:
    nbytes, rates = 1 << (17 if quick else 27), {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        rates[threads] = copy_rate(nbytes)
    rows = [
        row
        for size in ([5] if quick else [3, 5, 16, 64])
        for row in _rows(_block_cases(size, nbytes), rates)
    ]
    rows += _rows(_low_rank_cases(nbytes), rates)
    method = (
        f"{nbytes / 2**20:g} MiB of float64 blocks or factors, one vector, into preallocated "
        f"output, on (1) and (2) threads. A copy runs at {rates[1] / 1e9:.1f} and "
        f"{rates[2] / 1e9:.1f} GB/s."
    )
    return [Table("Block-diagonal and low-rank operators", method, rows)]
