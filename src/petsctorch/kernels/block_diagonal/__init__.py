"""Block-diagonal matrices: multiply by the blocks, or solve with their inverses or factors.

`BlockDiagonal` is the public operator. A preconditioner holds only `PackedBlocks`, which it fills
a chunk at a time from `SparseBlocks` or from an operator's `kept_blocks`.
"""

from petsctorch.kernels.block_diagonal._operator import BlockDiagonal, kept_blocks
from petsctorch.kernels.block_diagonal._packed import FACTORS, PackedBlocks, fault_of
from petsctorch.kernels.block_diagonal._sparse import SparseBlocks

__all__ = ["FACTORS", "BlockDiagonal", "PackedBlocks", "SparseBlocks", "fault_of", "kept_blocks"]
