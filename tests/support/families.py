"""Every set of kernels that has several back ends, by name."""

from petsctorch.kernels.block_diagonal._protocol import SPARSE_BLOCKS, TILES
from petsctorch.kernels.dense._protocol import CHOLESKY, INVERSE, LU, PRODUCT, TRIANGULAR
from petsctorch.kernels.ilu._protocol import ILU
from petsctorch.kernels.lines._protocol import LINES
from petsctorch.kernels.low_rank._protocol import LOW_RANK
from petsctorch.kernels.stencil._protocol import STENCIL

FAMILIES = {
    "tiles": TILES,
    "sparse_blocks": SPARSE_BLOCKS,
    "low_rank": LOW_RANK,
    "lines": LINES,
    "ilu": ILU,
    "stencil": STENCIL,
    "cholesky": CHOLESKY,
    "inverse": INVERSE,
    "lu": LU,
    "product": PRODUCT,
    "triangular": TRIANGULAR,
}
