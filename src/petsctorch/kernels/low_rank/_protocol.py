"""What each back end of this family provides."""

from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from petsctorch.kernels.dispatch import ANY_SIZE, Implementations
from petsctorch.kernels.low_rank._tiles import LowRankTiles


class LowRankKernels(Protocol):
    def apply(
        self, tiles: LowRankTiles, x: Tensor, out: Tensor, solve: bool, transpose: bool
    ) -> None:
        """Multiply by each block, or solve with it, on its own rows of `x` and `out`.

        `x` and `out` are both (N,) or both (N, k), with any strides, and may be one tensor.
        """


LOW_RANK = Implementations[LowRankKernels](f"{__package__}._{{}}", cpu=ANY_SIZE, triton=ANY_SIZE)

if TYPE_CHECKING:
    from petsctorch.kernels.low_rank import _cpu, _torch, _triton

    _BACK_ENDS: list[LowRankKernels] = [_torch, _cpu, _triton]
