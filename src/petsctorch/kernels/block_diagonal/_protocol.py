"""What each back end of this family provides."""

from typing import Any

from petsctorch.kernels.dispatch import ANY_SIZE, Implementations

TILES: Implementations[Any] = Implementations(f"{__package__}._{{}}.tiles", cpu=ANY_SIZE, triton=32)
SPARSE_BLOCKS: Implementations[Any] = Implementations(
    f"{__package__}._{{}}.sparse_blocks", cpu=ANY_SIZE, triton=ANY_SIZE
)
