"""What each back end of this family provides."""

from typing import Any

from petsctorch.kernels.dispatch import ANY_SIZE, Implementations

LOW_RANK: Implementations[Any] = Implementations(
    f"{__package__}._{{}}", cpu=ANY_SIZE, triton=ANY_SIZE
)
