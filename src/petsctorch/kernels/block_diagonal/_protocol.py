"""What each back end of this family provides."""

from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from petsctorch.kernels.block_diagonal._tiles import Tiles
from petsctorch.kernels.dispatch import ANY_SIZE, Implementations


class TileKernels(Protocol):
    def pack(self, blocks: Tensor, tiles: Tiles) -> None:
        """Copy contiguous (count, n, n) blocks into full-precision "product" tiles."""

    def factor(self, blocks: Tensor, tiles: Tiles) -> Tensor:
        """Invert or factor contiguous (count, n, n) blocks into full-precision tiles of any form.

        Returns the (count,) mask of blocks that failed, as `kernels/pivots.py` judges by their
        inverses. Of other forms, only the blocks with a small pivot need be inverted for that.
        A symmetric block's inverse is symmetric.
        """

    def measure(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the largest magnitude in each block, and the larger of its 1- and ∞-norms.

        `blocks` is contiguous and (tiles, n, n, lanes); both results are (tiles, lanes).
        """

    def apply(self, tiles: Tiles, x: Tensor, out: Tensor, transpose: bool) -> None:
        """Multiply by each block, or solve with its factors, on its own rows of `x` and `out`.

        `x` and `out` are both (N,) or both (N, k), with any strides, and may be one tensor.
        """


class SparseBlockKernels(Protocol):
    def read(
        self, starts: Tensor, columns: Tensor, values: Tensor, rows: Tensor | int, out: Tensor
    ) -> None:
        """Fill the contiguous (count, n, n) `out`, with zeros where the matrix stores nothing.

        `values` is (stored, b, b), each by columns as in BAIJ, and `columns` ascends within a row;
        n need not be a multiple of b. `rows` holds each block's first row, ascending; one integer
        gives the first row of consecutive blocks.
        """


TILES = Implementations[TileKernels](f"{__package__}._{{}}.tiles", cpu=ANY_SIZE, triton=32)
SPARSE_BLOCKS = Implementations[SparseBlockKernels](
    f"{__package__}._{{}}.sparse_blocks", cpu=ANY_SIZE, triton=ANY_SIZE
)

if TYPE_CHECKING:
    from petsctorch.kernels.block_diagonal._cpu import sparse_blocks as cpu_sparse
    from petsctorch.kernels.block_diagonal._cpu import tiles as cpu_tiles
    from petsctorch.kernels.block_diagonal._torch import sparse_blocks as torch_sparse
    from petsctorch.kernels.block_diagonal._torch import tiles as torch_tiles
    from petsctorch.kernels.block_diagonal._triton import sparse_blocks as triton_sparse
    from petsctorch.kernels.block_diagonal._triton import tiles as triton_tiles

    _TILES: list[TileKernels] = [torch_tiles, cpu_tiles, triton_tiles]
    _SPARSE_BLOCKS: list[SparseBlockKernels] = [torch_sparse, cpu_sparse, triton_sparse]
