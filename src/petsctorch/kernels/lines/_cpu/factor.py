"""The elimination of the block Thomas algorithm, with one line in each lane.

    S[k] = D[k] − L[k] W[k − 1] U[k − 1],    W[k] = S[k]⁻¹,

with S[0] = D[0]. Rows are exchanged inside a block, but never between blocks.
"""

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Tile
from petsctorch.codegen.cpu.values import Value, maximum
from petsctorch.kernels.coefficients import FULL_KIND
from petsctorch.kernels.lines._cpu.blocks import Block
from petsctorch.kernels.lines._cpu.corners import Corners
from petsctorch.kernels.lines._cpu.pack import Format, PackView
from petsctorch.kernels.lines._cpu.report import Report
from petsctorch.kernels.narrow import FIXED_POINT_ONE, SMALLEST_SCALE
from petsctorch.kernels.small.cpu_pivot_order import Workspace, invert_keeping_symmetry
from petsctorch.kernels.small.cpu_products import copy, flat
from petsctorch.kernels.small.cpu_runs import Runs

# Points of a line can lie pages apart, where the processor's own prefetcher does not follow.
_POINTS_AHEAD = 2


@traced
def factor_lines(code: Code, form: Format, finds_corners: bool) -> None:
    first, last = code.integers(2)
    pack = PackView(code, form)
    lowers, diagonals, uppers = (_Coefficient(code, pack) for _ in range(3))
    report, corners = Report(code, pack), Corners(code, pack)
    lower, upper = (Block(code, pack, pack.full) for _ in range(2))
    diagonal, carried, taken, inverse = (Block(code, pack) for _ in range(4))
    work = Workspace.of(code, pack.kind, pack.n)

    for tile in code.loop(first, last):
        starts = pack.first_points(tile)
        report.begin(pack.lines(tile))
        for k in code.loop(0, pack.length):
            here = k * pack.step
            lowers.read(starts, here, lower)
            diagonals.read(starts, here, diagonal)
            for inside in code.either(k > 0):
                if inside:  # `inverse` and `upper` are still those of point k − 1.
                    carried.set_product(inverse, upper)
                    taken.set_product(lower, carried)
                    report.note_couplings(lower, upper)
                else:
                    taken.clear()
            inverse.set_difference(diagonal, taken)
            report.note_pivot(inverse)
            trouble = invert_keeping_symmetry(code, inverse.tile, pack.n, work)
            report.note_inverse(k, inverse, diagonal, taken, trouble)
            uppers.read(starts, here, upper)
            _store(code, pack, tile * pack.length + k, lower, inverse, upper)
            if finds_corners:
                corners.advance(k, lower, carried, inverse)
        report.write(pack.lines(tile))
        if finds_corners:
            corners.write(pack.lines(tile), inverse)


class _Coefficient:
    """A kernel's next three arguments: a coefficient's address, its stride and its kind."""

    def __init__(self, code: Code, pack: PackView) -> None:
        self._code, self._values = code, code.pointer(pack.kind.dtype)
        self._stride, self._kind = code.integers(2)
        self._ahead = _POINTS_AHEAD * pack.step

    def read(self, starts: list[Value], offset: Value, block: Block) -> None:
        """Copy the points `offset` after `starts` into a block, which may be of a fuller kind."""
        code, n, runs = self._code, block.n, self._runs(starts, offset)
        self._runs(starts, offset + self._ahead).prefetch(self._stride)
        for full in code.either(self._kind.equals(FULL_KIND)) if block.full else [False]:
            if full:
                runs.read(flat(block.tile), n * n)
                continue
            if block.full:
                block.clear()
            for i in code.span(0, n):  # A multiple of the identity is of kind 0.
                block.diagonal[i] = runs[i * self._kind]

    def _runs(self, starts: list[Value], offset: Value) -> Runs:
        return Runs(self._values + offset * self._stride, [at * self._stride for at in starts])


def _store(
    code: Code, pack: PackView, place: Value, lower: Block, inverse: Block, upper: Block
) -> None:
    """Keep one point's factors. A store to float32 rounds by itself."""
    for block, kept in ((lower, pack.lower(place)), (upper, pack.upper(place))):
        copy(code, flat(block.tile), flat(kept) if pack.full else kept, block.entries)
    values, kept = flat(inverse.tile), flat(pack.inverse(place))
    if pack.is_fixed_point:
        pack.scale(place)[0] = _round_to_fixed_point(code, values, kept, inverse)
    else:
        copy(code, values, kept, inverse.entries)


def _round_to_fixed_point(code: Code, values: Tile, kept: Tile, block: Block) -> Value:
    """Store the block in the 16-bit format of `kernels/narrow.py`, and return its scale."""
    peak = code.variable(0, values.kind)
    for entry in code.span(0, block.entries):
        peak.value = maximum(peak.value, abs(values[entry]))
    scale = maximum((peak.value / FIXED_POINT_ONE).to("float32"), SMALLEST_SCALE).to(values.kind)
    steps = 1 / scale
    for entry in code.span(0, block.entries):
        kept[entry] = (values[entry] * steps).intrinsic("rint")
    return scale
