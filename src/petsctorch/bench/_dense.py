"""The kernel library's functions beside torch's, on the same blocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from petsctorch import kernels

_DISTINCT_BLOCKS = 1009


class Contest(NamedTuple):
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    tensors: tuple[Tensor, ...]

    def rivals(self) -> dict[str, Callable[..., Any]]:
        return {
            "ours": partial(self.ours, *self.tensors),
            "torch": partial(self.theirs, *self.tensors),
        }


def contest(name: str, count: int, n: int, columns: int = 1) -> Contest:
    """Set up one kernel on float64 blocks. The general ones are random, so each needs pivots."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    general = random(min(count, _DISTINCT_BLOCKS), n, n)
    definite = general @ general.mT + n * torch.eye(n)
    repeats = torch.arange(count) % len(general)
    b = random(len(general), n, n if "matrix" in name else columns)[repeats]
    match name:
        case "solve_triangular":
            ours, theirs = kernels.solve_triangular, torch.linalg.solve_triangular
            tensors = (definite[repeats], b)
            return Contest(partial(ours, upper=False), partial(theirs, upper=False), tensors)
        case "lu_factor":
            return Contest(kernels.lu_factor, torch.linalg.lu_factor, (general[repeats],))
        case "lu_solve":
            lu, pivots = kernels.lu_factor(general)
            factors = (lu.mT.contiguous()[repeats].mT, pivots[repeats])
            return Contest(kernels.lu_solve, torch.linalg.lu_solve, (*factors, b))
        case "inverse":
            return Contest(kernels.inverse, torch.linalg.inv, (general[repeats],))
        case "cholesky":
            return Contest(kernels.cholesky, torch.linalg.cholesky, (definite[repeats],))
        case "cholesky_solve":
            upper = torch.linalg.cholesky(definite).mT.contiguous()[repeats]
            return Contest(kernels.cholesky_solve, torch.cholesky_solve, (b, upper.mT))
    a = general[repeats]
    return Contest(kernels.bmm, torch.bmm, (a.mT, b) if "transposed" in name else (a, b))


@contextmanager
def on_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
