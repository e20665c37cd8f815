"""Check the results of a factorisation, in plain torch."""

import cmath

from torch import Tensor

from petsctorch.kernels.dense._protocol import Part


def flag_non_finite(blocks: Tensor, part: Part, info: Tensor) -> None:
    values = blocks
    if part != "all":
        values = blocks.diagonal(0, -2, -1) if part == "diagonal" else blocks.select(-2, 0)
    # One sum clears the usual case, but would make a device wait.
    if not values.is_cpu or not cmath.isfinite(values.sum().item()):
        poisoned = (values * 0).flatten(info.dim()).sum(-1).isnan()
        info.masked_fill_(poisoned & (info == 0), -1)


def any_failed(info: Tensor) -> bool:
    return bool(info.any())
