"""The kernels that sweep through a sparse block triangle.

A block's columns are SIMD vectors; in the kernels for any size they are taken entry by entry.
"""

from typing import Any

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, inlined, specialised
from petsctorch.codegen.cpu.lanes import load, on_stack, pointer, prefetch, shifted, store, zeros
from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND

_PREFETCH_BYTES = 2048
_LINE_BYTES = 64


def column_widths(unrolled: int) -> tuple[int, int]:
    """Split a column into a vector whose width is a power of two, and a tail.

    Across a branch LLVM takes any other vector apart, and the next row then stalls on the pieces.
    """
    width = 1 << unrolled.bit_length() >> 1 or 1
    return width, max(0, unrolled - width)


@inlined
def block_times(block: Any, x: Any, n: int, top: int, zero: Any) -> Any:
    """Return the rows of `block` @ `x` from `top` on."""
    total = load(block, top, zero) * x[0]
    for j in range(1, n):
        total += load(block, j * n + top, zero) * x[j]
    return total


def coupling_operations(kind: int) -> tuple[Kernel, Kernel]:
    """Return inlined `entries(n)` of a coupling, and `times`, which is `block_times` for one."""

    def entries(n: int) -> int:
        return n * n if kind == FULL_KIND else n if kind == DIAGONAL_KIND else 1

    def diagonal_times(block: Any, x: Any, n: int, top: int, zero: Any) -> Any:
        return load(x, top, zero) * load(block, top, zero)

    def scalar_times(block: Any, x: Any, n: int, top: int, zero: Any) -> Any:
        return load(x, top, zero) * block[0]

    return inlined(entries), (inlined(scalar_times), inlined(diagonal_times), block_times)[kind]


@inlined
def _finish(own: Any, inverse: Any, rest: Any, n: int, top: int, zero: Any, add: bool) -> None:
    before = load(own, top, zero) if add else zero
    store(own, top, before + block_times(inverse, rest, n, top, zero))


@specialised
def sweep(working: str, stored: str, index_type: str, unrolled: int, kind: int) -> Kernel:
    """Build the kernel for out = (D + L)⁻¹ x and, `backward`, for out = (D + U)⁻¹ D out."""
    real, entry, index = (np.dtype(name).type for name in (working, stored, index_type))
    entries_of, times = coupling_operations(kind)
    width, tail = column_widths(unrolled)
    tail_width = tail or 1
    far, line = (nbytes // np.dtype(stored).itemsize for nbytes in (_PREFETCH_BYTES, _LINE_BYTES))
    streams = unrolled > 2  # Smaller rows go by too fast for a prefetch each to pay.

    def kernel(
        first: int,
        last: int,
        size: int,
        starts_at: int,
        columns_at: int,
        couplings_at: int,
        inverses_at: int,
        backward: bool,
        x_at: int,
        out_at: int,
    ) -> None:
        n = unrolled if unrolled else size
        entries, rest = entries_of(n), on_stack(n, real)
        zero, tail_zero = zeros(real, width), zeros(real, tail_width)
        starts, columns = pointer(starts_at, index), pointer(columns_at, index)
        couplings = shifted(pointer(couplings_at, entry), -starts[first] * entries)
        x, out = pointer(x_at, real), pointer(out_at, real)
        direction = -1 if backward else 1
        for step in range(last - first):
            row = last - 1 - step if backward else first + step
            inverse = shifted(pointer(inverses_at, entry), (row - first) * n * n)
            if streams:
                for at in range(0, n * n, line):
                    prefetch(inverse, at + direction * far)
                prefetch(out if backward else x, row * n + direction * (far >> 2))
            given, own = shifted(x, row * n), shifted(out, row * n)
            for top in range(0, n - tail, width):
                total = zero if backward else load(given, top, zero)
                tail_total = tail_zero if backward or not tail else load(given, width, tail_zero)
                # The row that was solved last comes last, so that the others need not wait for it.
                k = starts[row + 1] - 1 if backward else starts[row]
                for _ in range(starts[row + 1] - starts[row]):
                    block, known = shifted(couplings, k * entries), shifted(out, columns[k] * n)
                    if streams and kind == FULL_KIND:
                        for at in range(0, entries, line):
                            prefetch(block, at + direction * far)
                    total -= times(block, known, n, top, zero)
                    if tail:
                        tail_total -= times(block, known, n, width, tail_zero)
                    k += direction
                store(rest, top, total)
                if tail:
                    store(rest, width, tail_total)
            for top in range(0, n - tail, width):
                _finish(own, inverse, rest, n, top, zero, backward)
            if tail:
                _finish(own, inverse, rest, n, width, tail_zero, backward)

    return kernel


@specialised
def sweep_transposed(
    working: str, stored: str, index_type: str, unrolled: int, kind: int
) -> Kernel:
    """Build the kernel for out = Dᵀ (D + U)⁻ᵀ out and, `backward`, for out = (D + L)⁻ᵀ out.

    A stored row is a column of the transpose, so each solved row is taken from those to come.
    """
    real, entry, index = (np.dtype(name).type for name in (working, stored, index_type))
    entries_of, _ = coupling_operations(kind)

    def kernel(
        first: int,
        last: int,
        size: int,
        starts_at: int,
        columns_at: int,
        couplings_at: int,
        inverses_at: int,
        backward: bool,
        _: int,
        out_at: int,
    ) -> None:
        n = unrolled if unrolled else size
        entries, solved = entries_of(n), on_stack(n, real)
        starts, columns = pointer(starts_at, index), pointer(columns_at, index)
        for step in range(last - first):
            row = last - 1 - step if backward else first + step
            own = shifted(pointer(out_at, real), row * n)
            inverse = shifted(pointer(inverses_at, entry), (row - first) * n * n)
            for j in range(n):
                solved[j] = _dot(shifted(inverse, j * n), own, n)
            if backward:
                for j in range(n):
                    own[j] = solved[j]
            for k in range(starts[row], starts[row + 1]):
                block = shifted(pointer(couplings_at, entry), (k - starts[first]) * entries)
                other = shifted(pointer(out_at, real), columns[k] * n)
                for j in range(n):
                    if kind == FULL_KIND:
                        other[j] -= _dot(shifted(block, j * n), solved, n)
                    else:
                        other[j] -= block[j if kind == DIAGONAL_KIND else 0] * solved[j]

    return kernel


@inlined
def _dot(a: Any, b: Any, n: int) -> Any:
    total = a[0] * b[0]
    for i in range(1, n):
        total += a[i] * b[i]
    return total
