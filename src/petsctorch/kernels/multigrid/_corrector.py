"""The smoother x ← x + M⁻¹ (b − A x), for any solver M⁻¹ on a rank's own points."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from petsctorch.kernels.multigrid._formulas import Reader, Results, bind, bind_each, copied
from petsctorch.kernels.multigrid._operator import Operator, residual
from petsctorch.kernels.multigrid._planes import HERE, Source, Step, Triple, in_planes, shape_of
from petsctorch.kernels.pages import allocate


class Corrector:
    """The vectors of a level, and the steps that relax `x`. Those are collective.

    Args:
        solve: Takes a flat vector with a point's unknowns side by side, a place for the result,
            which is the same, and whether to apply the transpose.
    """

    periods = (1, 1)

    def __init__(self, operator: Operator, solve: Callable[[Tensor, Tensor, bool], None]) -> None:
        self._operator, space, pattern = operator, operator.space, operator.pattern
        margins, n = pattern.margins(space), pattern.size
        self.x = space.planes(n, tuple(map(max, pattern.reach, margins)), torch.float64)
        self.b = space.planes(n, HERE, torch.float64)
        self.residual = space.planes(n, margins, torch.float64)
        self._work = allocate((*shape_of(space.box), n), torch.float64, space.device)
        self._solve = functools.partial(solve, *(self._work.view(-1),) * 2)

    @property
    def nbytes(self) -> int:
        return self._work.nbytes + sum(v.data.nbytes for v in (self.x, self.b, self.residual))

    def is_settled(self, point: Triple) -> bool:
        return False

    def before(self, sweeps: int, transpose: bool, *, from_zero: bool) -> list[Step]:
        if not all(box := self._operator.space.box):
            return []
        steps: list[Step] = []
        if from_zero:
            size, work = self._operator.pattern.size, in_planes(self._work.unbind(-1))
            steps.append(bind(copied, size, source=self.b.at(box), out=work))
            steps.append(functools.partial(self._solve, transpose))
            steps.append(bind(copied, size, source=work, out=self.x.at(box)))
        steps += self.after(sweeps - from_zero, transpose)
        return steps + self._residual_into(self.residual.at(box), transpose)

    def after(self, sweeps: int, transpose: bool) -> list[Step]:
        if not all(box := self._operator.space.box):
            return []
        size, x = self._operator.pattern.size, self.x.at(box)
        work = in_planes(self._work.unbind(-1))
        steps = self._residual_into(work, transpose)
        steps.append(functools.partial(self._solve, transpose))
        return [*steps, bind(_corrected, size, x=x, correction=work, out=x)] * sweeps

    def _residual_into(self, out: Source, transpose: bool) -> list[Step]:
        box, pattern = self._operator.space.box, self._operator.pattern
        sources = self._operator.at(box) | {"out": out}
        sources |= {"x": self.x.at(box), "b": self.b.at(box)}
        return [*self.x.exchanges, bind_each(pattern.size, residual, pattern, transpose, **sources)]


def _corrected(read: Reader, size: int) -> Results:
    return {("out", i): read("x", i) + read("correction", i) for i in range(size)}
