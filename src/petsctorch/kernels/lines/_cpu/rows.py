"""Scalar lines that are the rows of strided (planes, rows, length) views, solved where they lie.

Packing the factors would cost three arrays, and moving a vector to and from lanes most of the time.
So only W = 1 / pivot is kept, and a sweep along one row runs as a prefix scan within each vector.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.machine import traced
from petsctorch.codegen.cpu.memory import Pointer
from petsctorch.codegen.cpu.threads import run_split
from petsctorch.codegen.cpu.values import Kind, Value, minimum
from petsctorch.kernels.arguments import TYPE_NAMES, address
from petsctorch.kernels.interleaving import LANES
from petsctorch.kernels.small.cpu_runs import Runs

_POINTS_AT_ONCE, _POINTS_AHEAD = 32, 384
# A pivot that is this small beside the sizes that it came from is left to `LineSolver`'s judgement.
_DOUBTFUL = 1e-13
_NARROW_RANGE = 1e36


def factor_rows(lower: Tensor, diagonal: Tensor, upper: Tensor, inverses: Tensor) -> bool:
    """Write `inverses`, which may be `diagonal`, and say whether all pivots are beyond doubt.

    The first of `lower` and the last of `upper` must be zero in each row.
    """
    views, doubts = (lower, diagonal, upper, inverses), []
    kernel, arguments = _factor(*(TYPE_NAMES[view.dtype] for view in views)), _arguments(*views)
    tiles = -(-diagonal.shape[0] * diagonal.shape[1] // LANES)
    run_split(lambda *share: doubts.append(kernel(*share, *arguments)), tiles, 32 * lower.numel())
    return not any(doubts)


class RowSolve:
    """Replaces the rows of `x` by their solutions, each time it is called. It keeps the views."""

    def __init__(self, lower: Tensor, inverses: Tensor, upper: Tensor, x: Tensor) -> None:
        self._views = lower, inverses, upper, x
        self._kernel = _solve(*(TYPE_NAMES[view.dtype] for view in self._views))
        self._rows = x.shape[0] * x.shape[1]
        self._arguments = self._rows, 32 * x.numel(), *_arguments(*self._views)

    def __call__(self) -> None:
        run_split(self._kernel, *self._arguments)

    # The rest lets it join a wave.

    @property
    def points(self) -> int:
        return self._views[0].numel()

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in self._views)

    def has_slices(self, count: int) -> bool:
        return self._rows % count == 0

    def slices(self, first: int, last: int, count: int) -> Callable[[], None]:
        each, (_, work, *others) = self._rows // count, self._arguments

        def run_share(start: int, stop: int, _: object = self._views) -> None:
            self._kernel(first * each + start, first * each + stop, *others)

        return partial(run_split, run_share, (last - first) * each, work * (last - first) // count)


def _arguments(*views: Tensor) -> list[int]:
    assert all(
        view.shape == views[0].shape and view.device == torch.device("cpu") for view in views
    )
    return [*views[0].shape, *(each for v in views for each in (address(v), *v.stride()[:2]))]


class _Rows:
    """A kernel's next three arguments: a view's address and two strides."""

    def __init__(self, code: Code, dtype: str, rows_in_plane: Value) -> None:
        self.pointer, self._strides, self._rows = (
            code.pointer(dtype),
            code.integers(2),
            rows_in_plane,
        )

    def start(self, row: Value) -> Value:
        return row // self._rows * self._strides[0] + row % self._rows * self._strides[1]

    def __getitem__(self, row: Value) -> Pointer:
        return self.pointer + self.start(row)


@traced
def _factor(code: Code, *dtypes: str) -> Value:
    first, last, planes, rows, length = code.integers(5)
    views, kind = [_Rows(code, dtype, rows) for dtype in dtypes], Kind("float64", LANES)
    lower, diagonal, upper = tiles = [code.tile(kind, _POINTS_AT_ONCE) for _ in range(3)]
    most = _NARROW_RANGE if dtypes[3] == "float32" else float("inf")
    is_doubtful = code.variable(False)
    for tile in code.loop(first, last):
        lines = [minimum(tile * LANES + lane, planes * rows - 1) for lane in range(LANES)]
        *given, inverses = (Runs(view.pointer, list(map(view.start, lines))) for view in views)
        inverse, behind, roundings, doubts = (code.variable(0, kind) for _ in range(4))
        for at in code.loop(0, length, _POINTS_AT_ONCE):
            count = minimum(length - at, _POINTS_AT_ONCE)
            for runs, values in zip(given, tiles, strict=True):
                (runs + at + _POINTS_AT_ONCE).prefetch(_POINTS_AT_ONCE)
                (runs + at).read(values, count)
            for k in code.loop(0, count):
                taken = lower[k] * inverse.value * behind.value
                passed_on = abs(taken * inverse.value) * roundings.value
                roundings.value = abs(diagonal[k]) + abs(taken) + passed_on
                pivot = diagonal[k] - taken
                size = abs(pivot)
                is_sure = (size > _DOUBTFUL * roundings.value) & (size < most) & (size > 1 / most)
                doubts.value += (~is_sure).to(kind)
                diagonal[k] = inverse.value = 1 / pivot
                behind.value = upper[k]
            (inverses + at).write(diagonal, count)
        is_doubtful.value |= doubts.value.differs(0).any()
    return is_doubtful.value


@traced
def _solve(code: Code, *dtypes: str) -> None:
    first, last, _, rows, length = code.integers(5)
    views, kind = [_Rows(code, dtype, rows) for dtype in dtypes], Kind.native("float64")
    width, whole = kind.width, length // kind.width * kind.width
    is_left = code.lane_numbers(width) < length - whole

    carry, rows_ahead = code.variable(0, kind), code.value(_POINTS_AHEAD) // length + 1

    def sweep(arrays: list[Pointer], at: Value, direction: int, mask: Value | None = None) -> None:
        link, w, value = (each.load(at, kind, mask) for each in arrays)
        result = _scanned(-w * link, w * value if direction > 0 else value, carry.value, direction)
        arrays[2].store(at, result, mask)
        carry.value = result.shuffled([width - 1 if direction > 0 else 0] * width)

    for row in code.loop(first, last):
        lower, inverses, upper, x = (view[row] for view in views)
        ahead = [view[row + rows_ahead] for view in views]
        carry.value = 0
        for at in code.loop(0, whole, width):
            for pointer in ahead[:2]:
                pointer.prefetch(at, soon=False)
            sweep([lower, inverses, x], at, 1)
        with code.when(whole < length):
            sweep([lower, inverses, x], whole, 1, is_left)
        carry.value = 0
        with code.when(whole < length):
            sweep([upper, inverses, x], whole, -1, is_left)
        for at in code.loop(whole - width, -1, -width):
            for pointer in ahead[2:]:
                pointer.prefetch(whole - width - at, soon=False)
            sweep([upper, inverses, x], at, -1)


def _scanned(factors: Value, terms: Value, carry: Value, direction: int) -> Value:
    """Return y[k] = terms[k] + factors[k] y[k − direction], where `carry` is the y before all."""
    width, code = terms.kind.width, terms.code
    for distance in (1 << power for power in range(width.bit_length() - 1)):
        lanes = (lane - direction * distance for lane in range(width))
        picks = [lane if 0 <= lane < width else width for lane in lanes]
        terms = terms + factors * terms.shuffled(picks, code.value(0, terms.kind))
        factors = factors * factors.shuffled(picks, code.value(1, terms.kind))
    return terms + factors * carry
