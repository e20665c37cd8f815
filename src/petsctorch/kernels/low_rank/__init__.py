"""Block-diagonal matrices of blocks D + U S Vᵀ: products, and solves by the Woodbury identity.

`LowRankBlockDiagonal` is the public operator. A preconditioner holds a `PackedLowRank`: either an
operator's `solving_factors`, or one that it fills with `approximated` dense blocks.
"""

from petsctorch.kernels.low_rank._approximation import approximated
from petsctorch.kernels.low_rank._operator import LowRankBlockDiagonal, solving_factors
from petsctorch.kernels.low_rank._packed import FAULT, PackedLowRank

__all__ = ["FAULT", "LowRankBlockDiagonal", "PackedLowRank", "approximated", "solving_factors"]
