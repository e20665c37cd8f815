"""The kernels that turn compressed rows into diagonal blocks and two triangles of couplings."""

import numpy as np

from petsctorch.codegen.cpu.compiler import Kernel, specialised
from petsctorch.codegen.cpu.lanes import pointer, prefetch, shifted
from petsctorch.kernels.coefficients import DIAGONAL_KIND, FULL_KIND

_PREFETCH_ENTRIES = 256


@specialised
def find_pattern(index_type: str, unrolled_group: int) -> Kernel:
    """Build the kernel that lists each block row's block columns, below and above, ascending."""
    index = np.dtype(index_type).type

    def kernel(
        count: int,
        any_group: int,
        room: int,
        starts_at: int,
        columns_at: int,
        counts_at: int,
        found_at: int,
        last_seen_at: int,
    ) -> None:
        group = unrolled_group if unrolled_group else any_group
        starts, columns = pointer(starts_at, index), pointer(columns_at, index)
        counts, found = pointer(counts_at, index), pointer(found_at, index)
        last_seen_in = pointer(last_seen_at, np.int64)
        below, above = 0, room
        for row in range(count):
            first_below, first_above = below, above
            last_seen_in[row] = row
            for k in range(starts[row * group], starts[row * group + group]):
                column = np.int64(np.uint64(columns[k]) // np.uint64(group))
                if last_seen_in[column] == row:
                    continue
                last_seen_in[column] = row
                if column < row:
                    first, place = first_below, below
                    below += 1
                else:
                    first, place = first_above, above
                    above += 1
                while place > first and found[place - 1] > column:
                    found[place] = found[place - 1]
                    place -= 1
                found[place] = column
            counts[row], counts[count + row] = below - first_below, above - first_above

    return kernel


@specialised
def copy_values(
    working: str, source_type: str, index_type: str, unrolled: int, unrolled_inner: int
) -> Kernel:
    """Build the kernel, which returns False as soon as a coupling is not of `kind`."""
    real, source, index = (np.dtype(name).type for name in (working, source_type, index_type))

    def kernel(
        count: int,
        size: int,
        any_inner: int,
        kind: int,
        source_starts_at: int,
        source_columns_at: int,
        values_at: int,
        starts_at: int,
        columns_at: int,
        couplings_at: int,
        diagonal_at: int,
        slots_at: int,
    ) -> bool:
        n, inner = (unrolled, unrolled_inner) if unrolled else (size, any_inner)
        group = n // inner
        entries = n * n if kind == FULL_KIND else n if kind == DIAGONAL_KIND else 1
        source_starts = pointer(source_starts_at, source)
        source_columns = pointer(source_columns_at, source)
        starts, columns = pointer(starts_at, index), pointer(columns_at, index)
        couplings, slots = pointer(couplings_at, real), pointer(slots_at, index)
        for row in range(count):
            diagonal = shifted(pointer(diagonal_at, real), row * n * n)
            for entry in range(n * n):
                diagonal[entry] = 0
            for place in range(row, 2 * count + 2, count + 1):
                for k in range(starts[place], starts[place + 1]):
                    slots[columns[k]] = k
                    for entry in range(entries):
                        couplings[k * entries + entry] = 0
            # A multiple of the identity has all n of its diagonal entries, or none.
            strays = missing = 0
            for part in range(group):
                top = part * inner
                for k in range(
                    source_starts[row * group + part], source_starts[row * group + part + 1]
                ):
                    column = np.int64(np.uint64(source_columns[k]) // np.uint64(group))
                    left = (source_columns[k] - column * group) * inner
                    values = shifted(pointer(values_at, real), k * inner * inner)
                    for entry in range(0, inner * inner, 8):
                        prefetch(values, entry + _PREFETCH_ENTRIES)
                    target = (
                        diagonal if column == row else shifted(couplings, slots[column] * entries)
                    )
                    if kind == FULL_KIND or column == row:
                        for j in range(inner):
                            for i in range(inner):
                                target[(left + j) * n + top + i] = values[j * inner + i]
                        continue
                    for entry in range(inner * inner):
                        strays += values[entry] != 0
                    if left != top:
                        continue
                    for i in range(inner):
                        value = values[i * inner + i]
                        strays -= value != 0
                        if kind == DIAGONAL_KIND:
                            target[top + i] = value
                        elif top + i == 0:
                            target[0] = value
                            missing += (n - 1) * (value != 0)
                        else:
                            strays += value != target[0]
                            missing -= value != 0
            if strays or missing:
                return False
        return True

    return kernel
