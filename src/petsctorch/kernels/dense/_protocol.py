"""What each back end of this family provides."""

from typing import Any

from petsctorch.kernels.dispatch import Implementations

CHOLESKY: Implementations[Any] = Implementations(f"{__package__}._{{}}.cholesky", cpu=32, triton=32)
INVERSE: Implementations[Any] = Implementations(f"{__package__}._{{}}.inverse", cpu=32, triton=32)
LU: Implementations[Any] = Implementations(f"{__package__}._{{}}.lu", cpu=32, triton=32)
PRODUCT: Implementations[Any] = Implementations(f"{__package__}._{{}}.product", cpu=16, triton=16)
TRIANGULAR: Implementations[Any] = Implementations(
    f"{__package__}._{{}}.triangular", cpu=32, triton=32
)
