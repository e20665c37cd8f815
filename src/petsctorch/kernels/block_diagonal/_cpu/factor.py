"""The kernels that invert or factor blocks into packed tiles, with one block in each lane."""

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.processor import VECTOR_REGISTERS
from petsctorch.codegen.cpu.values import Index, Kind, Value, maximum, minimum, where
from petsctorch.kernels.block_diagonal._tiles import Form
from petsctorch.kernels.interleaving import LANES
from petsctorch.kernels.small import cpu_factors, cpu_pivot_order
from petsctorch.kernels.small.cpu_pivot_order import Workspace, invert_keeping_symmetry
from petsctorch.kernels.small.cpu_pivoting import permute
from petsctorch.kernels.small.cpu_pivots import has_cancelled, is_regular
from petsctorch.kernels.small.cpu_products import copy, fill, flat, tail
from petsctorch.kernels.small.cpu_runs import Runs, read_through

# A block's verdict. Only its inverse can tell whether a doubtful block is singular.
PASSED, FAILED, DOUBTFUL = range(3)


@traced
def pack_tiles(code: Code, working: str, known_size: int) -> None:
    """Copy row-major blocks into tiles."""
    first, last, size, count = code.integers(4)
    blocks, values = code.pointer(working), code.pointer(working)
    n, kind = known_size or size, Kind(working, LANES)
    for tile in code.loop(first, last):
        stored = Tile(values + tile * LANES * n * n, kind, n)
        read_through(stored.pointer, LANES * n * n)
        _read_tile(blocks, tile, count, stored, n)


@traced
def factor_tiles(code: Code, form: Form, working: str, known_size: int) -> None:
    """Fill tiles of any form from row-major blocks, and give each block its verdict."""
    first, last, size, count = code.integers(4)
    blocks, values = code.pointer(working), code.pointer(working)
    orders, verdicts = code.pointer("uint8"), code.pointer("uint8")
    n, kind = known_size or size, Kind(working, LANES)
    entries = n * (n + 1) // 2 if form == "cholesky" else n * n
    a, pivots, order = code.tile(kind, n, n), code.tile(kind, n), code.tile(kind, n)
    work = Workspace.of(code, kind, n)

    for tile in code.loop(first, last):
        stored = Tile(values + tile * LANES * entries, kind)
        if form == "product":  # Inverted where it will lie, which saves a copy.
            inverse = Tile(stored.pointer, kind, n)
            _read_tile(blocks, tile, count, inverse, n)
            verdicts.store(tile * LANES, _invert(code, inverse, n, work))
            continue
        read_through(stored.pointer, LANES * entries)
        _read_tile(blocks, tile, count, a, n)
        if form == "lu":
            verdict = _lu(code, a, n, pivots, order, work)
            copy(code, order, Tile(orders + tile * LANES * n, kind), n)
            copy(code, flat(a), stored, entries)
        else:
            verdict = _cholesky(code, a, n)
            for i in code.span(0, n):
                copy(code, a.row(i), tail(stored, i * (i + 1) // 2), i + 1)
        verdicts.store(tile * LANES, verdict)


def _read_tile(blocks: Pointer, tile: Value, count: Value, a: Tile, n: Index) -> None:
    """Padding repeats the last block."""
    entries, final = n * n, minimum(count - 1 - tile * LANES, LANES - 1)
    own = blocks + tile * LANES * entries
    read_through(own, (final + 1) * entries)
    Runs(own, [minimum(final, lane) * entries for lane in range(LANES)]).read(flat(a), entries)


def _invert(code: Code, a: Tile, n: Index, work: Workspace) -> Value:
    if isinstance(n, int) and n * n <= VECTOR_REGISTERS:
        trouble = invert_keeping_symmetry(code, a, n, work)
    else:  # A subroutine leaves the block in memory, and spares moving it at each branch.
        trouble = code.call(invert_keeping_symmetry, a, n, work, returns=a.kind)
    return where(trouble.equals(0) & is_regular(code, a, work.given, n), PASSED, FAILED)


def _lu(code: Code, a: Tile, n: Index, pivots: Tile, order: Tile, work: Workspace) -> Value:
    """`order` receives the row of A that each row of P A is."""
    info, doubtful = cpu_pivot_order.lu(code, a, n, pivots, work)
    for i in code.span(0, n):
        order[i] = i
    permute(code, order, n, pivots)
    return where(info.equals(0), where(doubtful, DOUBTFUL, PASSED), FAILED)


def _cholesky(code: Code, a: Tile, n: Index) -> Value:
    sound = code.variable(cpu_factors.cholesky(code, a, n).equals(0))
    for i in code.span(0, n):
        for j in code.span(i + 1, n):
            sound.value &= a[i, j].is_finite()
    doubtful = has_cancelled(code, a, n, is_cholesky=True)
    return where(sound.value, where(doubtful, DOUBTFUL, PASSED), FAILED)


@traced
def measure_tiles(code: Code, working: str, lanes: int, known_size: int) -> None:
    """Find each block's largest magnitude, and the larger of its 1- and ∞-norms."""
    first, last, size = code.integers(3)
    values, peaks, norms = (code.pointer(working) for _ in range(3))
    n, kind = known_size or size, Kind(working, lanes)
    columns = code.tile(kind, n)
    for tile in code.loop(first, last):
        a = Tile(values + tile * lanes * n * n, kind, n)
        peak, norm = code.variable(0, kind), code.variable(0, kind)
        fill(code, columns, 0, n)
        for i in code.span(0, n):
            row, row_peak = code.variable(0, kind), code.variable(0, kind)
            for j in code.span(0, n):
                magnitude = abs(a[i, j])
                row_peak.value = maximum(row_peak.value, magnitude)
                row.value += magnitude
                columns[j] += magnitude
            peak.value = maximum(peak.value, row_peak.value)
            norm.value = maximum(norm.value, row.value)
        for j in code.span(0, n):
            norm.value = maximum(norm.value, columns[j])
        peaks.store(tile * lanes, peak.value)
        norms.store(tile * lanes, norm.value)
