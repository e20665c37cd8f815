"""HIRES, the stiff test problem of Schäfer: eight species of a plant's response to light."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

START = (1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0057)
DURATION = 321.8122
# No rate depends on a species that is further from its own than this.
REACH = 2


def rates(y: Sequence[Any] | np.ndarray) -> list[Any]:
    """Return the eight rates, for floats or for tensors."""
    y1, y2, y3, y4, y5, y6, y7, y8 = y
    binding = 280.0 * y6 * y8
    return [
        -1.71 * y1 + 0.43 * y2 + 8.32 * y3 + 0.0007,
        1.71 * y1 - 8.75 * y2,
        -10.03 * y3 + 0.43 * y4 + 0.035 * y5,
        8.32 * y2 + 1.71 * y3 - 1.12 * y4,
        -1.745 * y5 + 0.43 * y6 + 0.43 * y7,
        -binding + 0.69 * y4 + 1.71 * y5 - 0.43 * y6 + 0.69 * y7,
        binding - 1.81 * y7,
        -binding + 1.81 * y7,
    ]


_LINEAR_PART = np.array([np.subtract(rates(unit), rates([0] * 8)) for unit in np.eye(8).tolist()]).T


def jacobian(_: float, y: np.ndarray) -> np.ndarray:
    matrix = _LINEAR_PART.copy()
    for row, sign in ((5, -280.0), (6, 280.0), (7, -280.0)):
        matrix[row, 5] += sign * y[7]
        matrix[row, 7] += sign * y[5]
    return matrix


def rhs(y: torch.Tensor) -> torch.Tensor:
    return torch.stack(rates(y.unbind(-1)), dim=-1)
