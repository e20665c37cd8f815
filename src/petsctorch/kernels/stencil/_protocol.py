"""What each back end of this family provides."""

from typing import Any

from petsctorch.kernels.dispatch import Implementations

# The CPU's kernel keeps 108 points' weights on the stack.
STENCIL: Implementations[Any] = Implementations(f"{__package__}._{{}}", cpu=1024, triton=32)
