"""What each back end of this family provides."""

from typing import Any

from petsctorch.kernels.dispatch import Implementations

LINES: Implementations[Any] = Implementations(f"{__package__}._{{}}.lines", cpu=48, triton=32)
