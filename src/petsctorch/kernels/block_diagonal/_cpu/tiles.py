"""Fill and apply packed tiles on the CPU. `_torch/tiles.py` documents the functions."""

import torch
from torch import Tensor

from petsctorch.codegen.cpu.threads import run_split
from petsctorch.kernels.block_diagonal._cpu.apply import apply_tiles
from petsctorch.kernels.block_diagonal._cpu.factor import DOUBTFUL, factor_tiles, measure_tiles
from petsctorch.kernels.block_diagonal._tiles import LANES, Tiles
from petsctorch.kernels.block_diagonal._torch import tiles as plain
from petsctorch.kernels.pivots import limits_for

TYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in (torch.float64, torch.float32, torch.int64, torch.int32, torch.int16, torch.uint8)
}


def address(tensor: Tensor | None) -> int:
    """Return where a tensor's first element lies, or 0 for None."""
    return 0 if tensor is None else tensor.data_ptr()


def vector_layout(x: Tensor, out: Tensor) -> tuple[int, int, int, int, int]:
    """Return the columns of two (N,) or (N, k) tensors, and each one's row and column strides."""
    if x.ndim == 1:
        return 1, x.stride(0), 0, out.stride(0), 0
    return x.shape[1], x.stride(0), x.stride(1), out.stride(0), out.stride(1)


def unrolled_size(size: int, count: int, largest: int = 8) -> int:
    """Return the size to compile for, or 0 for the kernel that takes any size."""
    return size if size <= largest and count >= 1024 else 0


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
