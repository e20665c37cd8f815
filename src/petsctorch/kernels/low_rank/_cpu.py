"""Apply packed low-rank blocks on the CPU, in one pass over the factors.

With the cores S and K of `_packed.py`, and one block in each lane,

    multiply:  y = D x + U S Vᵀ x            solve:  y = D⁻¹ (x + U K Vᵀ D⁻¹ x).

The transpose exchanges U with V, and transposes the core.
"""

from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Kind
from petsctorch.kernels.arguments import TYPE_NAMES, address, unrolled_size, vector_layout
from petsctorch.kernels.low_rank import _torch as plain
from petsctorch.kernels.low_rank._tiles import LowRankTiles
from petsctorch.kernels.small.cpu_products import add_multiple, dot, entrywise
from petsctorch.kernels.small.cpu_runs import Runs

# Longer blocks are few, and BLAS can share one of them among threads.
_LARGEST_SIZE = 1 << 14


def apply(tiles: LowRankTiles, x: Tensor, out: Tensor, solve: bool, transpose: bool) -> None:
    count, rank, size, lanes = tiles.u.shape
    if max(size, rank) > _LARGEST_SIZE:
        plain.apply(tiles, x, out, solve, transpose)
        return
    left, right = (tiles.v, tiles.u) if transpose else (tiles.u, tiles.v)
    core = tiles.solve_core if solve else tiles.core
    layout = columns, x_stride, _, out_stride, _ = vector_layout(x, out)
    dtypes = TYPE_NAMES[x.dtype], TYPE_NAMES[left.dtype], TYPE_NAMES[tiles.starts.dtype]
    known_size = unrolled_size(size, count * lanes, largest=size)
    kernel = _apply_low_rank(*dtypes, lanes, known_size, solve, x_stride == out_stride == 1)
    core_steps = (1, rank) if transpose else (rank, 1)
    held = left.data_ptr(), right.data_ptr(), address(core), address(tiles.diagonal)
    vectors = x.data_ptr(), out.data_ptr(), tiles.starts.data_ptr()
    work = 2 * left.nbytes * columns
    run_split(kernel, count, work, size, rank, *core_steps, *held, *vectors, *layout)


@traced
def _apply_low_rank(
    code: Code,
    working: str,
    stored: str,
    start_type: str,
    lanes: int,
    known_size: int,
    solve: bool,
    contiguous: bool,
) -> None:
    first, last, n, rank, core_row, core_column = code.integers(6)
    n = code.value(known_size) if known_size else n
    lefts, rights = code.pointer(stored), code.pointer(stored)
    cores, diagonals, xs, outs = (code.pointer(working) for _ in range(4))
    starts = code.pointer(start_type)
    columns, x_stride, x_column, out_stride, out_column = code.integers(5)
    kind = Kind(working, lanes)
    x, y, projected = code.tile(kind, n), code.tile(kind, n), code.tile(kind, rank)

    for tile in code.loop(first, last):
        block = tile * lanes
        # Row k of these is column k of U or V.
        u, v = (Tile(side + block * rank * n, kind, n) for side in (lefts, rights))
        core = Tile(
            cores + block * rank * rank, kind, steps=(core_row * lanes, core_column * lanes)
        )
        d = Tile(diagonals + block * n, kind)
        rows = [starts[block + lane] for lane in range(lanes)]
        for column in code.loop(0, columns):
            source = Runs(xs + column * x_column, rows, 1 if contiguous else x_stride)
            target = Runs(outs + column * out_column, rows, 1 if contiguous else out_stride)
            source.read_through(n)
            source.read(y if solve else x, n)
            if solve:
                for i, (quotient, own, divisor) in entrywise(code, n, x, y, d):
                    quotient[i] = own[i] / divisor[i]
            else:
                for has_diagonal in code.either(diagonals.address.differs(0)):
                    for i, (product, own, factor) in entrywise(code, n, y, x, d):
                        product[i] = own[i] * factor[i] if has_diagonal else 0
            for k in code.loop(0, rank):
                projected[k] = dot(code, v.row(k), x, n, sums=2)
            for k in code.loop(0, rank):
                add_multiple(code, y, dot(code, core.row(k), projected, rank), u.row(k), n)
            if solve:
                for i, (own, divisor) in entrywise(code, n, y, d):
                    own[i] /= divisor[i]
            target.read_through(n)
            target.write(y, n)
