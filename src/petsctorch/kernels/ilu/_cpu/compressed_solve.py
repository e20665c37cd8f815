"""The sweeps on compressed rows. The family's `__init__.py` states the recurrence."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.kernels.coefficients import FULL_KIND
from petsctorch.kernels.ilu._cpu.compressed_rows import Couplings
from petsctorch.kernels.small.cpu_columns import LARGEST_UNROLLED, Columns, times, transpose_times

_VECTOR_ENTRIES_AHEAD = 64


@traced
def sweep_rows(
    code: Code, dtype: str, stored: str, index: str, n: int, kind: int, transposed: bool
) -> None:
    """Sweep rows `first` to `last` of one triangle, forward or backward.

    That is out = (D + L)⁻¹ x, or out = (D + U)⁻¹ D out. If `transposed` it is
    out = Dᵀ (D + U)⁻ᵀ out, or out = (D + L)⁻ᵀ out: a stored row is then a column, so each solved
    row is taken from those to come.
    """
    code.unrolled = n <= LARGEST_UNROLLED
    first, last = code.integers(2)
    starts, columns = code.pointer(index), code.pointer(index)
    couplings = Couplings(code.pointer(stored) - starts[first] * n**kind, n, kind, dtype)
    inverses = Columns(code.pointer(stored), n, dtype).block(-first)
    x, out = (Columns(code.pointer(dtype), n) for _ in range(2))
    rest = Columns.scratch(code, n, dtype)
    # Smaller rows go by too fast for a prefetch each to pay.
    prefetches = 2 < n <= LARGEST_UNROLLED
    for backward in code.either(code.integer() > 0):
        way = -1 if backward else 1
        for row in code.loop(last - 1, first - 1, -1) if backward else code.loop(first, last):
            inverse, low, high = inverses.block(row), starts[row], starts[row + 1]
            if prefetches:
                inverse.prefetch(n, way)
                vector = out if backward or transposed else x
                vector.pointer.prefetch(row * n + way * _VECTOR_ENTRIES_AHEAD)
            if transposed:
                rest[0] = transpose_times(inverse, out[row])
            else:
                rest[0] = 0 if backward else x[row]
            # The row that was solved last comes last, so that the others need not wait for it.
            for slot in code.loop(high - 1, low - 1, -1) if backward else code.loop(low, high):
                if prefetches and kind == FULL_KIND:
                    couplings[slot].prefetch(n, way)
                if transposed:
                    out[columns[slot]] -= couplings.times(slot, rest, transposed=True)
                else:
                    rest[0] -= couplings.times(slot, out.starting_at(columns[slot]))
            if not transposed:
                out[row] = times(inverse, rest, out[row] if backward else None)
            elif backward:
                out[row] = rest[0]
