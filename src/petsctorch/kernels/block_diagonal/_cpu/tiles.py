"""Fill and apply packed tiles on the CPU. `_torch/tiles.py` documents the functions."""

import torch
from torch import Tensor

from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.arguments import TYPE_NAMES, address, unrolled_size, vector_layout
from petsctorch.kernels.block_diagonal._cpu.apply import apply_tiles
from petsctorch.kernels.block_diagonal._cpu.factor import DOUBTFUL, factor_tiles, measure_tiles
from petsctorch.kernels.block_diagonal._tiles import LANES, Tiles
from petsctorch.kernels.block_diagonal._torch import tiles as plain
from petsctorch.kernels.pivots import limits_for


def pack(blocks: Tensor, tiles: Tiles) -> None:
    if tiles.lanes == LANES:
        _fill("copy", blocks, tiles)
    else:
        plain.pack(blocks, tiles)


def factor(blocks: Tensor, tiles: Tiles) -> Tensor:
    if tiles.lanes != LANES:
        return plain.factor(blocks, tiles)
    verdicts = _fill(tiles.form, blocks, tiles)
    if tiles.form != "product" and DOUBTFUL in verdicts.numpy():
        places = (verdicts == DOUBTFUL).nonzero()[:, 0]
        chosen = plain.as_read(blocks[places], tiles.form)
        inverses = Tiles.empty(
            "product", tiles.size, len(chosen), LANES, blocks.dtype, blocks.device
        )
        verdicts[places] = _fill("product", chosen, inverses)
    return verdicts.view(torch.bool)


def _fill(job: str, blocks: Tensor, tiles: Tiles) -> Tensor:
    verdicts = torch.empty(len(tiles.values) * LANES, dtype=torch.uint8, device="cpu")
    run_split(
        factor_tiles(job, TYPE_NAMES[blocks.dtype], unrolled_size(tiles.size, tiles.count)),
        len(tiles.values),
        blocks.nbytes * tiles.size,
        tiles.size,
        tiles.count,
        *map(address, (blocks, tiles.values, tiles.pivots, verdicts)),
        *limits_for(blocks.dtype),
    )
    return verdicts[: tiles.count]


def measure(blocks: Tensor) -> tuple[Tensor, Tensor]:
    count, size, _, lanes = blocks.shape
    peak, norm = blocks.new_empty(2, count, lanes)
    kernel = measure_tiles(TYPE_NAMES[blocks.dtype], lanes)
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
        "int32" if starts is None else TYPE_NAMES[starts.dtype],
        "uint8" if pivots is None else TYPE_NAMES[pivots.dtype],
        lanes,
    )
    addresses = map(address, (values, tiles.scales, pivots, starts, x, out))
    arguments = (tiles.size, tiles.count, *addresses, *layout)
    unrolled = unrolled_size(tiles.size, tiles.count, largest=16)
    plain_vectors = unrolled > 0 and starts is None and columns == x_stride == out_stride == 1
    if plain_vectors and tiles.count % lanes:
        count -= 1
        apply_tiles(*variant, 0, False)(count, count + 1, *arguments)
    kernel = apply_tiles(*variant, unrolled, plain_vectors)
    run_split(kernel, count, values.nbytes * columns, *arguments)
