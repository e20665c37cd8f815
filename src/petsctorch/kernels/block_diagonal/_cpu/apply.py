"""The kernel that applies packed tiles to vectors, with one block in each lane.

For each block, with P A = L U or A = L Lᵀ,

    "product":   y = A x                 transposed:  y = Aᵀ x
    "lu":        y = U⁻¹ L⁻¹ P x                      y = Pᵀ L⁻ᵀ U⁻ᵀ x
    "cholesky":  y = L⁻ᵀ L⁻¹ x
"""

from collections.abc import Iterable

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, minimum
from petsctorch.kernels.block_diagonal._cpu.triangles import Lookahead, Triangle
from petsctorch.kernels.block_diagonal._tiles import Form
from petsctorch.kernels.narrow import FIXED_POINT_ONE
from petsctorch.kernels.small.cpu_products import add_multiple, dot, fill, scale_by
from petsctorch.kernels.small.cpu_runs import Runs, prefetch

_SHORTS_AHEAD = 1024


@traced
def apply_tiles(
    code: Code,
    form: Form,
    transpose: bool,
    working: str,
    stored: str,
    start_type: str | None,
    pivot_type: str,
    lanes: int,
    known_size: int,
    plain: bool,
) -> None:
    """`start_type` is None if the blocks follow each other.

    `plain` promises one contiguous vector, and that those blocks fill their tiles.
    """
    first, last, size, count = code.integers(4)
    values, scales, pivots = code.pointer(stored), code.pointer("float32"), code.pointer(pivot_type)
    starts, xs, outs = code.pointer(start_type or "int64"), *(code.pointer(working) for _ in "xy")
    layout: list[Index] = [*code.integers(5)]
    columns, x_stride, x_column, out_stride, out_column = (1, 1, 0, 1, 0) if plain else layout
    n, kind = known_size or size, Kind(working, lanes)
    entries = n * (n + 1) // 2 if form == "cholesky" else n * n
    x, product = code.tile(kind, n), code.tile(kind, n)
    y = product if form == "product" else x

    for tile in code.loop(first, last):
        block = tile * lanes
        a = Tile(values + block * entries, kind, n)
        scale = scales.load(block, kind) if stored == "int16" else None
        order = pivots + block * n if form == "lu" else None
        rows: list[Index]
        if start_type:
            top, rows = code.value(0), [starts[block + lane] for lane in range(lanes)]
        else:  # Padding repeats the last block.
            members = [k if plain else minimum(count - 1 - block, k) for k in range(lanes)]
            top, rows = block * n, [member * n for member in members]
        for column in code.span(0, columns):
            source = Runs(xs + column * x_column, rows, x_stride) + top
            target = Runs(outs + column * out_column, rows, out_stride) + top
            _read(code, source, x, n, None if transpose else order)
            if form == "product":
                (_multiply_transposed if transpose else _multiply)(code, a, scale, x, y, n)
            else:
                _solve(form, transpose, a, scale, x, n, Lookahead(a, entries, n))
            _write(code, y, target, n, order if transpose else None)


def _multiply(code: Code, a: Tile, scale: Value | None, x: Tile, y: Tile, n: Index) -> None:
    for i in _in_order(code, n):
        _fetch_shorts_ahead(a.row(i), n)
        total = dot(code, a.row(i), x, n)
        y[i] = total if scale is None else total * scale


def _multiply_transposed(
    code: Code, a: Tile, scale: Value | None, x: Tile, y: Tile, n: Index
) -> None:
    fill(code, y, 0, n)
    for i in _in_order(code, n):
        _fetch_shorts_ahead(a.row(i), n)
        add_multiple(code, y, x[i], a.row(i), n)
    if scale is not None:
        scale_by(code, y, scale, n)


def _solve(
    form: Form, transpose: bool, a: Tile, scale: Value | None, x: Tile, n: Index, ahead: Lookahead
) -> None:
    if form == "cholesky":
        lower = Triangle(a, n, scale, packed=True)
        sweeps = [(lower, False), (lower, True)]
    else:
        lower = Triangle(a, n, None if scale is None else 1 / FIXED_POINT_ONE, unit=True)
        upper = Triangle(a, n, scale, upper=True)
        sweeps = [(upper, True), (lower, True)] if transpose else [(lower, False), (upper, False)]
    for triangle, transposed in sweeps:
        triangle.solve(x, transposed, ahead)


def _in_order(code: Code, n: Index) -> Iterable[Index]:
    """Count rows by a loop: unrolled, LLVM mixes their reads, and the prefetcher loses track."""
    return range(n) if isinstance(n, int) and n <= 2 else code.loop(0, n)


def _fetch_shorts_ahead(row: Tile, n: Index) -> None:
    """A product reads in order, and software would only disturb the processor's own prefetcher.
    But 16-bit entries take so long to convert that it falls behind."""
    if row.pointer.dtype == "int16":
        prefetch(row.pointer + _SHORTS_AHEAD, n * row.kind.width)


def _read(code: Code, runs: Runs, x: Tile, n: Index, order: Pointer | None) -> None:
    if order is None:
        runs.read(x, n)
        return
    for i in code.span(0, n):
        x[i] = _permuted(runs, order, i)[0]


def _write(code: Code, y: Tile, runs: Runs, n: Index, order: Pointer | None) -> None:
    if order is None:
        runs.write(y, n)
        return
    for i in code.span(0, n):
        _permuted(runs, order, i)[0] = y[i]


def _permuted(runs: Runs, order: Pointer, i: Index) -> Runs:
    """Return each lane's run from the row that is row i of P A."""
    rows = order + i * len(runs.starts)
    return Runs(runs.pointer, [at + rows[lane] for lane, at in enumerate(runs.starts)], runs.stride)
