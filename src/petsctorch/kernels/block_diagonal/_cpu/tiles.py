"""Fill and apply packed tiles on the CPU."""

import torch
from torch import Tensor

from petsctorch.codegen.cpu.machine import Kernel
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.arguments import TYPE_NAMES, address, unrolled_size, vector_layout
from petsctorch.kernels.block_diagonal._cpu.apply import apply_tiles
from petsctorch.kernels.block_diagonal._cpu.factor import (
    DOUBTFUL,
    factor_tiles,
    measure_tiles,
    pack_tiles,
)
from petsctorch.kernels.block_diagonal._tiles import Tiles
from petsctorch.kernels.block_diagonal._torch import tiles as plain
from petsctorch.kernels.interleaving import LANES


def pack(blocks: Tensor, tiles: Tiles) -> None:
    if tiles.lanes == LANES:
        _fill(pack_tiles(*_constants(blocks)), blocks, tiles)
    else:
        plain.pack(blocks, tiles)


def factor(blocks: Tensor, tiles: Tiles) -> Tensor:
    if tiles.lanes != LANES:
        return plain.factor(blocks, tiles)
    verdicts = _verdicts(blocks, tiles)
    if tiles.form != "product" and DOUBTFUL in verdicts.numpy():
        places = (verdicts == DOUBTFUL).nonzero()[:, 0]
        chosen = plain.as_read(blocks[places], tiles.form)
        inverses = Tiles.empty(
            "product", tiles.size, len(chosen), LANES, blocks.dtype, blocks.device
        )
        verdicts[places] = _verdicts(chosen, inverses)
    return verdicts.view(torch.bool)


def _verdicts(blocks: Tensor, tiles: Tiles) -> Tensor:
    verdicts = torch.empty(len(tiles.values) * LANES, dtype=torch.uint8, device="cpu")
    _fill(factor_tiles(tiles.form, *_constants(blocks)), blocks, tiles, tiles.pivots, verdicts)
    return verdicts[: tiles.count]


def _constants(blocks: Tensor) -> tuple[str, int]:
    return TYPE_NAMES[blocks.dtype], unrolled_size(blocks.shape[1], len(blocks))


def _fill(kernel: Kernel, blocks: Tensor, tiles: Tiles, *more: Tensor | None) -> None:
    arguments = tiles.size, tiles.count, *map(address, (blocks, tiles.values, *more))
    run_split(kernel, len(tiles.values), blocks.nbytes * tiles.size, *arguments)


def measure(blocks: Tensor) -> tuple[Tensor, Tensor]:
    count, size, _, lanes = blocks.shape
    peak, norm = blocks.new_empty(2, count, lanes)
    kernel = measure_tiles(TYPE_NAMES[blocks.dtype], lanes, unrolled_size(size, count * lanes))
    run_split(kernel, count, blocks.nbytes, size, *map(address, (blocks, peak, norm)))
    return peak, norm


def apply(tiles: Tiles, x: Tensor, out: Tensor, transpose: bool) -> None:
    values, starts, pivots = tiles.values, tiles.starts, tiles.pivots
    count, _, lanes = values.shape
    layout = columns, x_stride, _, out_stride, _ = vector_layout(x, out)
    if lanes == 1 and columns > 4 and values.dtype == x.dtype:
        plain.apply(tiles, x, out, transpose)  # Matrix-matrix BLAS.
        return
    variant = (
        tiles.form,
        transpose and tiles.form != "cholesky",
        TYPE_NAMES[x.dtype],
        TYPE_NAMES[values.dtype],
        None if starts is None else TYPE_NAMES[starts.dtype],
        "uint8" if pivots is None else TYPE_NAMES[pivots.dtype],
        lanes,
    )
    held = values.data_ptr(), address(tiles.scales), address(pivots), address(starts)
    arguments = (tiles.size, tiles.count, *held, x.data_ptr(), out.data_ptr(), *layout)
    known_size = unrolled_size(tiles.size, tiles.count, largest=16)
    is_plain = known_size > 0 and columns == x_stride == out_stride == 1
    if is_plain and starts is None and tiles.count % lanes:
        count -= 1
        apply_tiles(*variant, 0, False)(count, count + 1, *arguments)
    run_split(
        apply_tiles(*variant, known_size, is_plain), count, values.nbytes * columns, *arguments
    )
