"""A star stencil as the kernels see it.

Direction 2 axis + side leads down or up one of the axes (z, y, x), so `d ^ 1` is its opposite.
"""

from collections.abc import Iterator, Sequence

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer
from petsctorch.codegen.cpu.values import Index, Value, where
from petsctorch.kernels.ilu._protocol import Beyond
from petsctorch.kernels.small.cpu_columns import Columns

WEST = 4

Place = tuple[Value, ...]  # (z, y, x)


def offset(pointer: Pointer, steps: Sequence[Value], place: Place) -> Pointer:
    """Return a place's entry, by sums whose first part does not change along a line."""
    (z, y, x), (z_step, y_step, x_step) = place, steps
    return pointer + (z * z_step + y * y_step) + x * x_step


class StarGrid:
    """Takes the shape, and for each direction its couplings, their steps and what lies beyond."""

    def __init__(self, code: Code, dtype: str, n: int) -> None:
        self._code, self._n, self.shape = code, n, code.integers(3)
        self._directions = [
            (code.pointer(dtype), code.integers(3), code.integer()) for _ in range(6)
        ]

    def points(self, backward: bool = False, split: bool = False) -> Iterator[tuple[Place, bool]]:
        """Loop over the points in their order, or against it, and say which are known as inner.

        An inner point ends no line and meets no point round a periodic axis. If `split`, those get
        a loop of their own, which is faster where the body is short.
        """
        code, (nz, ny, nx) = self._code, self.shape

        def along(start: Index, stop: Value) -> Iterator[Value]:
            return code.loop(stop - 1, start - 1, -1) if backward else code.loop(start, stop)

        for z in along(0, nz):
            for y in along(0, ny):
                wraps = [self.meets(Beyond.OWN_OTHER_END, d - backward, (z, y)) for d in (1, 3)]
                done = code.variable(0)
                with code.repeat() as line:
                    line.break_if(done.value >= nx)
                    yield (z, y, nx - 1 - done.value if backward else done.value), False
                    done.value += 1
                    if split:
                        line.continue_if(wraps[0] | wraps[1] | (done.value >= nx - 1))
                        for x in along(1, nx - 1):
                            yield (z, y, x), True
                        done.value = nx - 1

    def number(self, place: Place) -> Value:
        (z, y, x), (_, ny, nx) = place, self.shape
        return (z * ny + y) * nx + x

    def coupling(self, d: int, place: Place) -> Columns:
        """Return the diagonal that couples a point to its neighbour, as a first column."""
        pointer, steps, _ = self._directions[d]
        return Columns(offset(pointer, steps, place), self._n)

    def meets(self, beyond: Beyond, d: int, place: Place) -> Value:
        """Say whether a point is the last in a direction, and this lies beyond it."""
        return place[d // 2].equals(where(self._directions[d][2].equals(beyond), self._end(d), -1))

    def _end(self, d: int) -> Value:
        return self.shape[d // 2] - 1 if d & 1 else self._code.value(0)

    def neighbours(
        self, place: Place, *, later: bool, inner: bool = False
    ) -> Iterator[tuple[int, Place]]:
        """Write the body for each neighbour on this rank that comes earlier, or later.

        Gives its direction and its place. The one that is next in memory comes last.
        """
        code = self._code

        def moved(d: int, to: Value) -> tuple[int, Place]:
            return d, tuple(to if axis == d // 2 else at for axis, at in enumerate(place))

        wrapping = {d: self.meets(Beyond.OWN_OTHER_END, d, place) for d in range(1 - later, 6, 2)}
        for d, wraps in () if inner else wrapping.items():
            with code.when(wraps, likely=False):
                yield moved(d, self._end(d ^ 1))
        for d in range(later, 6, 2):
            exists = (inner and d >= WEST) or place[d // 2].differs(self._end(d))
            with code.when(exists, likely=True):
                yield moved(d, place[d // 2] + (1 if later else -1))
