"""Each function of the kernel library beside its twin in torch, with well-conditioned inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from petsctorch import kernels


def random(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def definite(batch, n, dtype=torch.float64):
    root = random(*batch, n, n, dtype=dtype)
    return root @ root.mH / max(n, 1) + 3 * torch.eye(n, dtype=dtype)


def shuffled(batch, n, dtype=torch.float64):
    """Well-conditioned blocks, each of which needs pivots of its own."""
    order = random(*batch, n, 1, seed=1).argsort(-2)
    skew = random(*batch, n, n, dtype=dtype, seed=2) / (4 * max(n, 1))
    return (definite(batch, n, dtype) + skew).take_along_dim(order, -2)


def _lu(batch, n, dtype):
    return torch.linalg.lu_factor(shuffled(batch, n, dtype))


def _one(make):
    return lambda *arguments: (make(*arguments),)


class Case(NamedTuple):
    name: str
    theirs: Callable
    blocks: Callable
    options: dict
    applies: bool = True

    def __str__(self):
        return "-".join([self.name, *(f"{key}={value}" for key, value in self.options.items())])

    def inputs(self, batch, n, dtype=torch.float64, *, columns=2, b_batch=None):
        blocks = tuple(self.blocks(batch, n, dtype))
        if not self.applies:
            return blocks
        core = (n, columns) if self.options.get("left", True) else (columns, n)
        b = random(*(batch if b_batch is None else b_batch), *core, dtype=dtype, seed=3)
        return (b, *blocks) if self.name == "cholesky_solve" else (*blocks, b)

    def ours(self, *tensors, **more):
        return getattr(kernels, self.name)(*tensors, **self.options, **more)

    def expected(self, *tensors):
        return self.theirs(*tensors, **self.options)


def _triangular(**options):
    return Case("solve_triangular", torch.linalg.solve_triangular, _one(definite), options)


def _lu_solve(**options):
    return Case("lu_solve", torch.linalg.lu_solve, _lu, options)


def _cholesky_solve(upper):
    factor = _one(lambda *arguments: torch.linalg.cholesky(definite(*arguments), upper=upper))
    return Case("cholesky_solve", torch.cholesky_solve, factor, {"upper": upper})


MAIN = [
    _triangular(upper=False),
    Case("lu_factor", torch.linalg.lu_factor, _one(shuffled), {}, applies=False),
    _lu_solve(),
    Case("inverse", torch.linalg.inv, _one(shuffled), {}, applies=False),
    Case("cholesky", torch.linalg.cholesky, _one(definite), {}, applies=False),
    _cholesky_solve(upper=False),
    Case("bmm", torch.matmul, _one(shuffled), {}),
]
EVERY = [
    *MAIN,
    _triangular(upper=True),
    _triangular(upper=True, unitriangular=True),
    _triangular(upper=False, left=False),
    _triangular(upper=True, left=False, unitriangular=True),
    _lu_solve(adjoint=True),
    _lu_solve(left=False),
    _lu_solve(left=False, adjoint=True),
    Case("cholesky", torch.linalg.cholesky, _one(definite), {"upper": True}, applies=False),
    _cholesky_solve(upper=True),
]
APPLIES = [case for case in MAIN if case.applies]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple) else (results,)


def assert_same(found, expected):
    found, expected = as_tuple(found), as_tuple(expected)
    tolerance = 300 * torch.finfo(expected[0].dtype).eps
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
