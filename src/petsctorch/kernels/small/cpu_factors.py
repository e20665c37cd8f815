"""Eliminations on small n by n blocks in the CPU's language, with one block in each lane.

All work in place on Tiles of any real kind, scalars included. `n` is a Value, which gives loops,
or a Python integer. Then they unroll wholly if `code.unrolled`, and otherwise into at most about
n² operations. Each can be written in line or passed to `code.call`; a result is of the block's
kind. `pivots` is a vector Tile of the block's width and any dtype. `cholesky` and `substitute`
reach entries only as `a[i, j]`, so a Tile with its own `offset` may pack them.
"""

from collections.abc import Callable, Iterator
from typing import Literal

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Index, Value, where
from petsctorch.kernels.small.cpu_pivoting import exchange_for_largest, permute, spelt_out

# How a triangle holds its diagonal: as it is, not at all because it is 1, or as reciprocals.
Diagonal = Literal["stored", "unit", "reciprocal"]


def lu(code: Code, a: Tile, n: Index, pivots: Tile, weights: Tile | None = None) -> Value:
    """Overwrite A with the L and U of P A = L U, as LAPACK's getrf does if there are no `weights`.

    Step k exchanges row k with row `pivots[k]`, counted from 0. The result is `eliminate`'s.
    """
    return eliminate(code, a, n, lambda k: exchange_for_largest(code, a, n, k, pivots, weights))


def eliminate(code: Code, a: Tile, n: Index, before_step: Callable[[Index], None]) -> Value:
    """Overwrite A with L and U. `before_step(k)` may exchange rows, and then for i, j > k

        l[i, k] = a[i, k] / a[k, k],    a[i, j] -= l[i, k] a[k, j].

    Returns 0, or k + 1 for the first zero pivot, or -1 if a pivot is not finite. Any NaN or
    infinity in A reaches a pivot. Equal rows cancel exactly.
    """
    info, poison = code.variable(0, a.kind), code.variable(0, a.kind)
    for k in code.span(0, n):
        before_step(k)
        pivot = a[k, k]
        info.value = where(pivot.equals(0) & info.value.equals(0), k + 1, info.value)
        poison.value += pivot * 0
        # Under a zero pivot all is zero, and stays so.
        divisor = where(pivot.equals(0), 1, pivot)
        for i in code.span(k + 1, n):
            a[i, k] = multiplier = a[i, k] / divisor
            for j in code.span(k + 1, n):
                a[i, j] -= multiplier * a[k, j]
    return where(poison.value.equals(0), info.value, -1)


def cholesky(code: Code, a: Tile, n: Index) -> Value:
    """Overwrite A's lower triangle with the L of A = L Lᵀ, and never touch the rest.

        l[j, j] = √(a[j, j] - Σ l[j, k]²),    l[i, j] = (a[i, j] - Σ l[i, k] l[j, k]) / l[j, j],

    with sums over k < j. Returns 0, or j + 1 for the first l[j, j] that isn't positive and finite.
    """

    def remainder(i: Index, j: Index) -> Value:
        rest = code.variable(a[i, j])
        for k in spelt_out(code, 0, j):
            rest.value -= a[i, k] * a[j, k]
        return rest.value

    info = code.variable(0, a.kind)
    for j in spelt_out(code, 0, n):
        a[j, j] = root = remainder(j, j).sqrt()
        failed = ~((root > 0) & root.is_finite())
        info.value = where(failed & info.value.equals(0), j + 1, info.value)
        reciprocal = 1 / root
        for i in code.span(j + 1, n):
            a[i, j] = remainder(i, j) * reciprocal
    return info.value


def substitute(
    code: Code,
    a: Tile,
    n: Index,
    x: Tile,
    upper: bool,
    diagonal: Diagonal = "stored",
    transposed: bool = False,
) -> None:
    """Overwrite the vector x with T⁻¹ x, or T⁻ᵀ x, where T is A's upper or lower triangle.

    x[i] = (x[i] - Σ t[i, j] x[j]) / t[i, i], over the x[j] that are known. The newest comes last.
    """
    first, stop, step = (n - 1, -1, -1) if upper != transposed else (0, n, 1)
    for i in code.span(first, stop, step):
        rest = code.variable(x[i])
        for j in code.span(first, i, step):
            rest.value -= (a[j, i] if transposed else a[i, j]) * x[j]
        if diagonal == "unit":
            x[i] = rest.value
        else:
            x[i] = rest.value / a[i, i] if diagonal == "stored" else rest.value * a[i, i]


def lu_solve(
    code: Code, a: Tile, n: Index, pivots: Tile, x: Tile, transposed: bool = False
) -> None:
    """Overwrite the vector x with A⁻¹ x = U⁻¹ L⁻¹ P x, or A⁻ᵀ x, given what `lu` left."""
    if transposed:
        substitute(code, a, n, x, True, transposed=True)
        substitute(code, a, n, x, False, "unit", transposed=True)
        permute(code, x, n, pivots, undo=True)
    else:
        permute(code, x, n, pivots)
        substitute(code, a, n, x, False, "unit")
        substitute(code, a, n, x, True)


def invert(code: Code, a: Tile, n: Index, before_step: Callable[[Index], None]) -> Value:
    """Overwrite A with its inverse, by Gauss-Jordan elimination.

    `before_step(k)` may exchange rows, and then with p = a[k, k], for i, j ≠ k

        a[i, j] -= (a[i, k] / p) a[k, j],    a[i, k] /= -p,    a[k, j] /= p,    a[k, k] = 1 / p.

    The caller must undo the exchanges on the columns. Multipliers come from a division, so that
    equal rows cancel exactly. Returns 0, or NaN where a pivot or its reciprocal is not finite.
    """
    trouble = code.variable(0, a.kind)
    for k in code.span(0, n):
        before_step(k)
        pivot = a[k, k]
        for i in _all_but(code, n, k):
            multiplier = a[i, k] / pivot
            for j in code.span(0, n):
                a[i, j] -= multiplier * a[k, j]
            a[i, k] = -multiplier
        reciprocal = 1 / pivot
        for j in code.span(0, n):
            a[k, j] *= reciprocal
        a[k, k] = reciprocal
        trouble.value += pivot * reciprocal * 0
    return trouble.value


def _all_but(code: Code, n: Index, k: Index) -> Iterator[Index]:
    yield from code.span(0, k)
    yield from code.span(k + 1, n)
