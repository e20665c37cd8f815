"""Check the stand-alone functions against torch.linalg."""

import torch

from petsctorch import kernels


def solve_triangular(t):
    a, b = t.dominant(t.count), t.random(t.count, t.n, 1)
    # Both triangles, read by rows and by columns; the other triangle must never be touched.
    for upper, unit, by_columns in [(0, 0, 0), (1, 0, 1), (1, 1, 0), (0, 1, 1)]:
        flags = {"upper": bool(upper), "unitriangular": bool(unit)}
        used = torch.ones(t.n, t.n).triu(unit) if upper else torch.ones(t.n, t.n).tril(-unit)
        given, x = t.put(a.where(used > 0, torch.nan)), t.put(b)
        given = given.mT.contiguous().mT if by_columns else given
        with t.without_waiting():
            kernels.solve_triangular(given, x, out=x, **flags)
        t.close(x, torch.linalg.solve_triangular(a, b, **flags))


def broadcast_and_strided(t):
    a, b = t.dominant(3, 1), t.random(5, 4, 2 * t.n)
    found = kernels.solve_triangular(t.put(a), t.put(b)[..., 1::2], upper=True, left=False)
    t.close(found, torch.linalg.solve_triangular(a, b[..., 1::2], upper=True, left=False))
    t.close(kernels.bmm(t.put(b)[..., ::2], t.put(a).mT), b[..., ::2] @ a.mT)


def bmm(t):
    a, b = t.random(t.count, t.n, min(t.n, 16))[:, :16], t.random(t.count, min(t.n, 16), 1)
    given = t.put(a), t.put(b)
    with t.without_waiting():
        found = kernels.bmm(*given)
    t.close(found, a @ b)


def _spoilt(blocks):
    """Return blocks of which numbers 1, 2 and the last cannot be factored, and their mask."""
    blocks = blocks.clone()
    blocks[1, -1], blocks[2, -1, 0], blocks[-1, 0, 0] = 0, torch.nan, torch.inf
    failed = torch.zeros(len(blocks), dtype=torch.bool)
    failed[[1, 2, -1]] = True
    return blocks, failed


def inverse(t):
    a, failed = _spoilt(t.shuffled(t.count))
    given, info = t.put(a), t.put(torch.zeros(t.count, dtype=torch.int32))
    with t.without_waiting():
        kernels.inverse_ex(given, out=(given, info))
    t.holds(torch.equal(info.cpu() != 0, failed))
    t.close(given.cpu()[~failed], torch.linalg.inv(a[~failed]))


def lu(t):
    a, failed = _spoilt(t.shuffled(t.count))
    b = t.random(t.count, t.n, 2)
    factors, pivots, info = kernels.lu_factor_ex(t.put(a))
    expected, expected_pivots = torch.linalg.lu_factor(a[~failed])
    t.holds(torch.equal(info.cpu() != 0, failed))
    t.holds(torch.equal(pivots.cpu()[~failed], expected_pivots))
    t.close(factors.cpu()[~failed], expected)
    pivots[1, 0] = t.n + 1
    for adjoint in (False, True):
        x = t.put(b)
        with t.without_waiting():
            kernels.lu_solve(factors, pivots, x, adjoint=adjoint, out=x)
        t.holds(bool(x[1].isnan().all()))
        t.close(x.cpu()[~failed], torch.linalg.solve((a.mT if adjoint else a)[~failed], b[~failed]))


def cholesky(t):
    a, failed = _spoilt(t.definite(t.count))
    b = t.random(t.count, t.n, 1)
    lower, info = kernels.cholesky_ex(t.put(a + torch.full_like(a, torch.nan).triu(1)))
    t.holds(torch.equal(info.cpu() != 0, failed))
    t.close(lower.cpu()[~failed], torch.linalg.cholesky(a[~failed]))
    found = kernels.cholesky_solve(t.put(b), lower)
    t.close(found.cpu()[~failed], torch.linalg.solve(a[~failed], b[~failed]))


def singular_blocks_are_named(t):
    a, _ = _spoilt(t.shuffled(t.count))
    for factor in (kernels.inverse, kernels.BlockDiagonal):
        try:
            factor(t.put(a))
        except kernels.SingularBlockError as error:
            assert error.indices == [1, 2, t.count - 1], error.indices
        else:
            raise AssertionError("no error was raised")


CHECKS = [solve_triangular, bmm, inverse, lu, cholesky]
CHECKS_AT_ONE_SIZE = [broadcast_and_strided, singular_blocks_are_named]
