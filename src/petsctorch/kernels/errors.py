"""The error for blocks that cannot be factored."""

from typing import Any

import torch

_SHOWN = 8


class SingularBlockError(torch.linalg.LinAlgError):
    """Some blocks are singular, not positive definite or not finite.

    `indices` lists all of them, in ascending order: integers for a batch with one dimension,
    tuples otherwise.
    """

    def __init__(self, indices: list[Any], fault: str = "singular or not finite") -> None:
        super().__init__(indices, fault)
        self.indices = indices
        self._fault = fault

    def __str__(self) -> str:
        if self.indices == [()]:
            return f"the block is {self._fault}"
        shown = ", ".join(map(str, self.indices[:_SHOWN]))
        if len(self.indices) == 1:
            return f"block {shown} is {self._fault}"
        more = ", ..." if len(self.indices) > _SHOWN else ""
        return f"{len(self.indices)} blocks are {self._fault}: {shown}{more}"


def raise_for_failed(failed: torch.Tensor, fault: str = "singular or not finite") -> None:
    """Raise SingularBlockError if `failed`, which has the batch's shape, is non-zero anywhere."""
    if failed.any():
        places = failed.nonzero().tolist()
        indices = [place[0] if len(place) == 1 else tuple(place) for place in places]
        raise SingularBlockError(indices, fault)
