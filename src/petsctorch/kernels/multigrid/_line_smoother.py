"""Gauss-Seidel by lines, in colours, so that the result does not depend on ranks or threads.

A line is replaced by T⁻¹ (b − O x), with T its own matrix and O its links to other lines. The
residual needs no product with T either: it is the change in b − O x since the line was solved. So
a cycle cancels nothing large, and factors and links may be narrow.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Literal

import torch

from petsctorch.kernels.multigrid._formulas import Reader, Results, bind, bind_each, copied
from petsctorch.kernels.multigrid._lines import Grouping, Lines, Pins, has_plain_rows
from petsctorch.kernels.multigrid._operator import Entries, Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import (
    HERE,
    Points,
    Source,
    Step,
    Triple,
    every,
    one_ghost,
    shape_of,
)
from petsctorch.kernels.pages import allocate

_Colour = tuple[int, ...]
_Result = Literal["right side", "right side, kept", "residual", "residual, of kept"]


class LineSmoother:
    """The vectors of a level, and the steps that relax `x`. Those are collective.

    Args:
        refined: The axes that were halved on the way here.
        coarsened: The axes that the next level halves. Their odd lines come last, which leaves
            them no residual.

    Attributes:
        x, b, residual: Each has a plane for each unknown.
        periods: Of the colours, along the second and third axes.
    """

    def __init__(self, operator: Operator, refined: Triple, coarsened: Triple) -> None:
        self._operator, space, pattern = operator, operator.space, operator.pattern
        across = [key.offset for key in pattern.links if any(key.offset[1:])]
        beside = one_ghost(refined)
        widths = tuple(max([beside[a], *(abs(offset[a]) for offset in across)]) for a in range(3))
        self.x = space.planes(pattern.size, widths, torch.float64)
        self.b = space.planes(pattern.size, (0, 0, 0), torch.float64)
        self.residual = space.planes(
            pattern.size if coarsened else 0, one_ghost(coarsened), torch.float64
        )

        self.periods = [reach + 1 for reach in pattern.reach[1:]]
        # Round such an axis a colour meets itself, and its lines there take a Jacobi step.
        self._has_seam = any(
            periodic and size % period
            for size, periodic, period in zip(
                space.sizes[1:], space.periodic[1:], self.periods, strict=True
            )
        )
        self._order = sorted(
            itertools.product(*map(range, self.periods)),
            key=functools.partial(_turn, coarsened, not any(all(o[1:]) for o in across)),
        )
        own = {colour: self._points(colour) for colour in self._order}
        own = {colour: points for colour, points in own.items() if all(points)}
        # A line's right side may take its place in x, unless its own colour reads that.
        self._is_in_place = has_plain_rows(operator) and not self._has_seam
        block = Grouping.of(operator).length, pattern.size
        shapes = {colour: (*shape_of(points)[:2], *block) for colour, points in own.items()}
        most = 0 if self._is_in_place else max(map(math.prod, shapes.values()), default=0)
        self._scratch = allocate((most,), torch.float64, space.device)
        self._lines = {
            colour: Lines(
                operator,
                own[colour],
                self.x.at(own[colour])(0, HERE)[..., None]
                if self._is_in_place
                else self._scratch[: math.prod(shape)].view(shape),
            )
            for colour, shape in shapes.items()
        }

    @property
    def nbytes(self) -> int:
        held = self.x.data, self.b.data, self.residual.data, self._scratch
        return sum(each.nbytes for each in held) + sum(c.nbytes for c in self._lines.values())

    @property
    def methods(self) -> list[bool]:
        """This rank's steps hold for as long as it stays the same."""
        return [lines.is_by_rows for lines in self._lines.values()]

    def factor(self, pins: Pins | None, *, keep: bool) -> Triple | None:
        """Do `Lines.factor` for this rank's lines. Not collective."""
        failures = (lines.factor(pins, keep=keep) for lines in self._lines.values())
        return next(filter(None, failures), None)

    def is_settled(self, point: Triple) -> bool:
        """Say whether a line ends a forward sweep with no residual, and so starts one backwards."""
        colour = tuple(at % period for at, period in zip(point[1:], self.periods, strict=True))
        later = self._order[self._order.index(colour) + 1 :]
        return not (self._has_seam or any(self._links(colour, t, later) for t in (False, True)))

    def solving(self, transpose: bool) -> list[Step]:
        """Return the steps that solve a level of one line."""
        return self._sweep(self._order, "right side", transpose, from_zero=True)

    def before(self, sweeps: int, transpose: bool, *, from_zero: bool) -> list[Step]:
        """Return the steps that sweep forwards and leave the residual."""
        steps: list[Step] = []
        if from_zero and self._has_seam:
            steps, from_zero = [self.x.data.zero_], False
        for _ in range(sweeps - 1):
            steps += self._sweep(self._order, "right side", transpose, from_zero=from_zero)
            from_zero = False
        result: _Result = "right side" if from_zero else "right side, kept"
        steps += self._sweep(self._order, result, transpose, from_zero=from_zero)
        steps += self.x.exchanges
        result = "residual" if from_zero else "residual, of kept"
        for turn, colour in enumerate(self._order):
            if colour in self._lines and not self.is_settled((0, *colour)):
                links = self._links(colour, transpose, self._order[from_zero * (turn + 1) :])
                out = self.residual.at(self._lines[colour].points)
                steps.append(self._kernel(colour, links, transpose, result, out))
        return steps

    def after(self, sweeps: int, transpose: bool) -> list[Step]:
        """Return the steps that sweep backwards."""
        return self._sweep(self._order[::-1], "right side", transpose, from_zero=False) * sweeps

    def _sweep(
        self, order: list[_Colour], result: _Result, transpose: bool, *, from_zero: bool
    ) -> list[Step]:
        steps: list[Step] = []
        stale = set() if from_zero else set(order)  # the colours whose ghosts are out of date
        for turn, colour in enumerate(order):
            if self._has_seam or self._links(colour, transpose, stale):
                steps += self.x.exchanges
                stale = set()
            stale.add(colour)
            if lines := self._lines.get(colour):
                # A settled line's residual is never written, and so stays zero.
                wanted = "right side" if self.is_settled((0, *colour)) else result
                links = self._links(colour, transpose, order[:turn] if from_zero else order)
                steps += [
                    self._kernel(colour, links, transpose, wanted, lines.source),
                    lines.solving(transpose),
                ]
                if not self._is_in_place:
                    size, out = self._operator.pattern.size, self.x.at(lines.points)
                    steps.append(bind(copied, size, source=lines.source, out=out))
        return steps

    def _points(self, colour: _Colour) -> Points:
        line, *others = self._operator.space.box
        return line, *map(every, self.periods, colour, others)

    def _links(self, colour: _Colour, transpose: bool, to: Iterable[_Colour]) -> tuple[Key, ...]:
        return _links_between(
            self._operator.pattern, transpose, tuple(self.periods), colour, frozenset(to)
        )

    def _kernel(
        self, colour: _Colour, links: tuple[Key, ...], transpose: bool, result: _Result, out: Source
    ) -> Step:
        points = self._lines[colour].points
        pattern, kept = self._operator.pattern, self.residual.at(points)
        sources = self._operator.at(points) | {"out": out}
        sources |= {"kept": kept, "keep": kept, "x": self.x.at(points), "b": self.b.at(points)}
        kernels = bind_each(pattern.size, _remainder, pattern, links, transpose, result, **sources)
        if not self._is_in_place:  # The colours share their scratch.
            return kernels
        return self._operator.space.layered(kernels, points, pattern.reach)


def _turn(coarsened: tuple[int, ...], is_star: bool, colour: _Colour) -> tuple[int, ...]:
    odd = [colour[axis - 1] % 2 for axis in coarsened]
    return sum(odd) % 2 if is_star else 0, *odd[::-1], *colour


@functools.lru_cache(maxsize=4096)
def _links_between(
    pattern: Pattern,
    transpose: bool,
    periods: tuple[int, ...],
    colour: _Colour,
    to: frozenset[_Colour],
) -> tuple[Key, ...]:
    keys = (key.mirrored for key in pattern.links) if transpose else pattern.links
    return tuple(
        key
        for key in keys
        if any(key.offset[1:])
        and tuple((c + o) % p for c, o, p in zip(colour, key.offset[1:], periods, strict=True))
        in to
    )


def _remainder(
    read: Reader, pattern: Pattern, links: tuple[Key, ...], transpose: bool, result: _Result, i: int
) -> Results:
    link = functools.partial(Entries(read, pattern).link, transpose=transpose)
    own = (key for key in links if key.row == i)
    value = -read.total(link(key) * read("x", key.column, key.offset) for key in own)
    if result != "residual":
        value += read("b", i)
    if result == "residual, of kept":
        value -= read("kept", i)
    return {("out", i): value} | ({("keep", i): value} if result == "right side, kept" else {})
