"""The last of the levels that are smoothed by points, which is small enough for a dense inverse."""

import functools
import math

import torch

from petsctorch.kernels.multigrid._lines import Pins
from petsctorch.kernels.multigrid._operator import Operator
from petsctorch.kernels.multigrid._planes import HERE, Step, Triple, one_ghost, shape_of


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

    def factor(self, pins: Pins) -> bool:
        """Say whether the matrix has an inverse, once it is pinned. Not collective."""
        if not all(self._operator.space.box):
            return True
        links = torch.stack(self._links).double()
        values = torch.cat([-links, self._operator.sums.owned, links])
        matrix = torch.zeros_like(self._inverse).index_put_(self._places, values, accumulate=True)
        if pins.always:
            diagonal = matrix.diagonal().view(len(pins.sizes), -1)
            diagonal[pins.always, links.abs().sum(0).argmax()] += pins.sizes[pins.always]
        # Rows may have any scale, which would mislead the pivoting.
        scales = 1 / matrix.abs().amax(1)
        inverse, info = torch.linalg.inv_ex(matrix * scales[:, None])
        torch.mul(inverse, scales, out=self._inverse)
        return not info and bool(self._inverse.sum().isfinite())

    def solving(self, transpose: bool) -> list[Step]:
        if not all(self._operator.space.box):
            return []
        inverse = self._inverse.T if transpose else self._inverse
        return [
            functools.partial(torch.mv, inverse, self.b.data.view(-1), out=self._solution.view(-1)),
            functools.partial(self.x.owned.copy_, self._solution),
        ]
