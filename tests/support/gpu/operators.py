"""Check the block operators against dense algebra."""

import dataclasses

import numpy as np
import torch

from petsctorch import kernels


def _dense_solve(matrices, x):
    # On several threads MKL breaks torch's batched solve from n = 150.
    return torch.from_numpy(np.linalg.solve(matrices.numpy(), x.numpy()))


def _solves(t, operator, blocks, columns=1, transposes=(False, True), **options):
    x = t.random(len(blocks), t.n, columns)
    for transpose in transposes:
        expected = _dense_solve(blocks.mT if transpose else blocks, x)
        flat = (values.flatten(0, 1).squeeze(1) for values in (expected, x))
        t.applies(operator.solve, *flat, transpose=transpose, **options)


def block_inverses(t):
    blocks = t.shuffled(t.count)
    blocks[:3] = t.definite(3)
    operator = kernels.BlockDiagonal(t.put(blocks), factor="inverse")
    _solves(t, operator, blocks)
    x = t.random(t.count, t.n)
    t.applies(operator.multiply, (blocks @ x[..., None]).flatten(), x.flatten(), in_place=False)
    # Conjugate gradients need the inverse of a symmetric block to be symmetric to the last bit.
    inverses = operator.solve(t.put(torch.eye(t.n).repeat(t.count, 1, 1)))[:3]
    t.holds(torch.equal(inverses, inverses.mT))


def block_factors(t):
    blocks, definite = t.shuffled(t.count), t.definite(t.count)
    _solves(t, kernels.BlockDiagonal(t.put(blocks), factor="lu"), blocks)
    _solves(t, kernels.BlockDiagonal(t.put(definite), factor="cholesky"), definite, 2, [True])


def blocks_in_any_units(t):
    """Powers of two change no digit, so pivots that ignore units give the same solutions."""
    rows, columns = 2 ** (8 * t.random(2, t.count, t.n, 1)).round().clamp(-20, 20)
    blocks, x = t.shuffled(t.count), t.random(t.count, t.n, 1)
    blocks[::2] = t.definite(t.count)[::2].tril()
    for factor in ("lu", "inverse"):
        operator = kernels.BlockDiagonal(t.put(rows * blocks * columns.mT), factor=factor)
        found = operator.solve(t.put(rows * x).flatten()) * t.put(columns).flatten()
        t.close(found, _dense_solve(blocks, x).flatten())


def narrow_blocks(t):
    for factor, precision in [("inverse", "single"), ("inverse", "half"), ("lu", "half")]:
        blocks = t.shuffled(t.count)
        operator = kernels.BlockDiagonal(
            t.put(blocks), factor=factor, precision=precision, keep_blocks=False
        )
        t.holds(t.n == 1 or precision == "single" or operator.nbytes < t.put(blocks).nbytes * 1.2)
        _solves(t, operator, blocks, transposes=[False], stored=precision)


def mixed_sizes_and_formats(t):
    blocks = [t.shuffled(n=size) for size in [t.n, 1, t.n, 11] * 5 + [t.n]]
    blocks[0] = torch.diag(torch.logspace(0, -9, t.n, dtype=torch.float64)).to(t.dtype).double()
    operator = kernels.BlockDiagonal(list(map(t.put, blocks)), factor="inverse", precision="half")
    matrix = torch.block_diag(*blocks)
    x = t.random(len(matrix))
    t.applies(operator.solve, x, matrix @ x, stored="half")


def low_rank(t):
    """The rank is the trial's size. Many blocks share tiles, and a few long ones do not."""
    for count, size, precision in [(max(t.count, 33), 19, "half"), (2, 300, "full")]:
        u, v = (t.random(count, size, t.n) / (2 * (size * t.n) ** 0.5) for _ in range(2))
        s, d = t.random(count, t.n, t.n), 2 + t.random(count, size).abs()
        operator = kernels.LowRankBlockDiagonal(
            t.put(u), t.put(s), t.put(v), diagonal=t.put(d), precision=precision
        )
        blocks, x = torch.diag_embed(d) + u @ s @ v.mT, t.random(count, size, 1)
        t.applies(operator.solve, _dense_solve(blocks, x), x, stored=precision)
    t.applies(operator.multiply, blocks.mT @ x, x, transpose=True)


def low_rank_without_diagonal(t):
    u, s, v = t.random(3, 9, t.n), t.random(3, t.n), t.random(3, 9, t.n)
    ranks = torch.tensor([t.n, 0, t.n])
    operator = kernels.LowRankBlockDiagonal(t.put(u), t.put(s), t.put(v), ranks=ranks)
    blocks, x = (u * s[:, None] * (ranks > 0)[:, None, None]) @ v.mT, t.random(3, 9, 2)
    t.applies(operator.multiply, blocks @ x, x)


def _dense_lines(lower, diagonal, upper, periodic):
    """Return a matrix for each line, from full blocks shaped (lines, length, n, n)."""
    lines, length, n, _ = diagonal.shape
    matrix = diagonal.new_zeros(lines, length, n, length, n)
    for k in range(length):
        for shift, blocks in ((-1, lower), (0, diagonal), (1, upper)):
            if periodic or 0 <= k + shift < length:
                matrix[:, k, :, (k + shift) % length] += blocks[:, k]
    return matrix.view(lines, length * n, -1)


def _lines(t, lower, upper, *, transposes, columns=1, periodic=False, precision="full"):
    """Check lines along the first axis of a grid of shape (3, lines)."""
    lines = _line_count(t)
    diagonal = t.shuffled(3, lines)
    given = (t.put(part) for part in (lower, diagonal, upper))
    operator = kernels.BlockTridiagonal(*given, axis=0, periodic=periodic, precision=precision)
    full = [
        c if c.ndim == 4 else torch.diag_embed(c.view(*c.shape[:2], -1).expand(3, lines, t.n))
        for c in (lower, diagonal, upper)
    ]
    matrix = _dense_lines(*(c.transpose(0, 1) for c in full), periodic)
    x = t.random(lines, 3 * t.n, columns)

    def on_grid(vectors):
        return vectors.unflatten(1, (3, t.n)).transpose(0, 1).flatten(0, 2).squeeze(1)

    for transpose in transposes:
        solution = on_grid(_dense_solve(matrix.mT if transpose else matrix, x))
        t.applies(operator.solve, solution, on_grid(x), transpose=transpose, stored=precision)


def _line_count(t):
    return t.count // 4 + 1


def lines(t):
    lower, upper = (t.random(3, _line_count(t), t.n, t.n) / (8 * t.n) for _ in range(2))
    lower[0] = upper[-1] = torch.nan
    _lines(t, lower, upper, transposes=[False, True])


def narrow_lines(t):
    lower, upper = torch.full((1, 1), -0.25).double(), t.random(1, 1, t.n) / 8
    _lines(t, lower, upper, transposes=[False], precision="half")


def periodic_lines(t):
    t = dataclasses.replace(t, count=t.count // 5)  # The interpreter is slow on their joins.
    lower, upper = (t.random(3, _line_count(t)) / 8 for _ in range(2))
    _lines(t, lower, upper, transposes=[True], columns=2, periodic=True)


def singular_line_is_named(t):
    diagonal = t.shuffled(2, 3)
    diagonal[1, 2] = 0
    try:
        kernels.BlockTridiagonal(0.0, t.put(diagonal), 0.0)
    except kernels.SingularBlockError as error:
        assert error.indices == [(1, 2)], error.indices
    else:
        raise AssertionError("no error was raised")


def _failures(build, *arguments, **options):
    try:
        build(*arguments, **options)
    except kernels.SingularBlockError as error:
        return error.indices
    return []


def rounded_pivots_fail(t):
    """Of two blocks, and of two lines, the first loses nothing and the second a little."""
    rates = 0.1 + t.random(2, 4, t.n, t.n).abs()
    rates = rates + rates.mT
    shifts = torch.tensor([0, 0.1], dtype=torch.float64)[:, None, None, None]
    blocks = rates.sum(2).diag_embed() - rates + shifts * torch.eye(t.n)
    for factor in ("inverse", "lu", "cholesky"):
        t.holds(_failures(kernels.BlockDiagonal, t.put(blocks[:, 0]), factor=factor) == [0])
    faces = 0.1 + t.random(2, 4).abs()
    for periodic in (True, False):
        faces[:, -1] *= periodic
        diagonal = blocks + (faces + faces.roll(1, 1))[..., None, None] * torch.eye(t.n)
        given = map(t.put, (-faces.roll(1, 1), diagonal, -faces))
        failed = _failures(kernels.BlockTridiagonal, *given, periodic=periodic)
        t.holds([line for line, _ in failed] == [0])


CHECKS = [block_inverses, block_factors, narrow_blocks, low_rank, lines, narrow_lines]
CHECKS += [periodic_lines]
CHECKS_AT_ONE_SIZE = [mixed_sizes_and_formats, low_rank_without_diagonal, singular_line_is_named]
CHECKS_AT_ONE_SIZE += [rounded_pivots_fail, blocks_in_any_units]
