"""The last of the levels that are smoothed by points, which is small enough for a dense inverse."""

import functools
import math

import torch

from petsctorch.kernels.multigrid._lines import Pins
from petsctorch.kernels.multigrid._operator import Operator
from petsctorch.kernels.multigrid._planes import HERE, Step, Triple, one_ghost, shape_of
from petsctorch.kernels.pivot_order import invert

# A point floats if it yields so many times more than its links would allow,
_MOST_GAIN = 1e11
# or if an error of this share in each of the finest rows could be all that holds it.
_ROUNDING = 1e-15
# A point's links count as at least this share of the mean.
_LEAST_SHARE = 1e-3


class DirectSolver:
    """The vectors of a level that lies on one rank, whose `refined` axes were halved last."""

    def __init__(self, operator: Operator, refined: Triple) -> None:
        self._operator, space, pattern = operator, operator.space, operator.pattern
        self.x = space.planes(pattern.size, one_ghost(refined), torch.float64)
        self.b = space.planes(pattern.size, HERE, torch.float64)
        self._inverse = self.b.data.new_empty((self.b.data.numel(),) * 2)
        self._solution = torch.empty_like(self.b.data)
        if not all(space.box):
            return
        shape = shape_of(space.box)
        numbers = torch.arange(pattern.size * math.prod(shape), device=space.device)
        numbers = numbers.view(-1, *shape)
        links = operator.links.at(space.box)
        self._links = [links(*pattern.place_of(key, False)) for key in pattern.links]  # type: ignore[misc]
        self._rows_of_links = numbers.new_tensor([key.row for key in pattern.links])
        self._is_own_kind = numbers.new_tensor([key.row == key.column for key in pattern.links])
        # A link is also taken from its own point's entry, which is stored as the sum of all.
        pairs = [*(key[1:] for key in pattern.links), *pattern.pairs]
        places = [(numbers[i], numbers[j]) for i, j in pairs]
        places += [
            (numbers[i], numbers[j].roll([-steps for steps in offset[::-1]], (0, 1, 2)))
            for offset, i, j in pattern.links
        ]
        self._places = tuple(torch.stack(each) for each in zip(*places, strict=True))

    @property
    def nbytes(self) -> int:
        return self.x.data.nbytes + 2 * self.b.data.nbytes + self._inverse.nbytes

    def factor(self, pins: Pins, depth: int) -> bool:
        """Say whether the level at `depth` has an inverse, once it is pinned. Not collective."""
        if not all(self._operator.space.box):
            return True
        links = torch.stack(self._links).double()
        values = torch.cat([-links, self._operator.sums.owned, links])
        matrix = torch.zeros_like(self._inverse).index_put_(self._places, values, accumulate=True)
        diagonal, strengths = matrix.diagonal(), links.abs().flatten(1)
        if pins.always:
            by_unknown = diagonal.view(len(pins.sizes), -1)
            by_unknown[pins.always, strengths.sum(0).argmax()] += pins.sizes[pins.always]
        own = strengths.new_zeros(len(pins.sizes), strengths.shape[1])
        own.index_add_(0, self._rows_of_links, strengths * self._is_own_kind[:, None])
        own = own.maximum(_LEAST_SHARE * own.mean(1, keepdim=True))
        sizes = pins.sizes[:, None]
        own, springs = own.flatten(), own.copysign(sizes).where(own > 0, sizes).flatten()
        # Each halving makes a row's sum four times larger beside its links.
        most = min(_MOST_GAIN, 1 / (_ROUNDING * strengths.shape[1] * 4**depth))
        # A sealed region may have shrunk to one point.
        diagonal += springs * (matrix.abs().amax(1) * most <= own)
        # Each round pins one null vector where it is largest, be it of a region or of a reaction.
        for _ in range(len(matrix)):
            inverse, is_singular = _inverted(matrix)
            if is_singular:
                inverse, _ = _inverted(matrix + springs.diag() / (100 * _MOST_GAIN))
            gains = (inverse.diagonal() * own).abs()
            if not inverse.sum().isfinite():
                break
            if not is_singular and gains.max() < most:
                self._inverse.copy_(inverse)
                return True
            diagonal[gains.argmax()] += springs[gains.argmax()]
        return False

    def solving(self, transpose: bool) -> list[Step]:
        if not all(self._operator.space.box):
            return []
        inverse = self._inverse.T if transpose else self._inverse
        return [
            functools.partial(torch.mv, inverse, self.b.data.view(-1), out=self._solution.view(-1)),
            functools.partial(self.x.owned.copy_, self._solution),
        ]


def _inverted(matrix: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """Return the inverse, and whether a pivot is zero."""
    inverse, info = invert(matrix[None])
    return inverse[0], bool(info)
