"""What each back end of this family provides."""

from typing import Any

from petsctorch.kernels.dispatch import ANY_SIZE, Implementations

SWEEPS: Implementations[Any] = Implementations(
    f"{__package__}._{{}}.sweeps", cpu=ANY_SIZE, triton=32
)
