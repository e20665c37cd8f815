"""Torch's routines that factor a stack by LU, made safe on several threads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

# From this size MKL starts threads inside torch's own, and then hangs or returns wrong pivots.
_NESTED_THREADS_SIZE = 150


def _safely(
    routine: Callable[..., Any], a: Tensor, out: tuple[Tensor, ...] | None = None
) -> tuple[Tensor, ...]:
    if a.size(-1) < _NESTED_THREADS_SIZE or not a.is_cpu or torch.get_num_threads() == 1:
        return routine(a, out=out)
    batch = a.shape[:-2]
    if out is not None:
        for i in np.ndindex(*batch):
            routine(a[i], out=tuple(result[i] for result in out))
        return out
    if batch.numel() < 2:
        return routine(a)
    results = zip(*map(routine, a.flatten(0, -3)), strict=True)
    return tuple(torch.stack(result).unflatten(0, batch) for result in results)


inv_ex = partial(_safely, torch.linalg.inv_ex)
lu_factor_ex = partial(_safely, torch.linalg.lu_factor_ex)
