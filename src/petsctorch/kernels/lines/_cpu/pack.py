"""A LinePack as the CPU's kernels see it."""

from typing import NamedTuple, Self

from torch import Tensor

from petsctorch.codegen.cpu.code import Code
from petsctorch.codegen.cpu.memory import Pointer, Tile
from petsctorch.codegen.cpu.values import Index, Kind, Value, where
from petsctorch.kernels.arguments import TYPE_NAMES, address, unrolled_size
from petsctorch.kernels.coefficients import FULL_KIND
from petsctorch.kernels.lines._pack import LinePack


class Format(NamedTuple):
    """What a kernel is compiled for."""

    working: str  # the dtype of the arithmetic
    stored: str  # of the inverses
    coupled: str  # of the couplings
    lanes: int
    known_size: int  # or 0 for any
    full: bool  # whether the couplings are full blocks

    @classmethod
    def of(cls, pack: LinePack, like: Tensor) -> Self:
        tiles, length, _, lanes = pack.inverses.shape
        return cls(
            TYPE_NAMES[like.dtype],
            TYPE_NAMES[pack.inverses.dtype],
            TYPE_NAMES[pack.lower.dtype],
            lanes,
            unrolled_size(pack.size, tiles * length * lanes),
            pack.kind == FULL_KIND and pack.size > 1,
        )


def arguments_of(pack: LinePack) -> tuple[int, ...]:
    """Return the arguments that a PackView takes."""
    coupling_step = 0 if pack.has_constant_couplings else pack.lower.stride(1)
    held = pack.lines, pack.starts, pack.inverses, pack.scales, pack.lower, pack.upper
    sizes = pack.size, pack.inverses.shape[1], pack.step, pack.kind, coupling_step
    return *sizes, *map(address, held)


class PackView:
    """Takes a kernel's next arguments. Point k of a tile's lines has the place tile × length + k.

    A coupling is an n × n Tile if `full`, and otherwise the vector of its diagonal.
    """

    def __init__(self, code: Code, form: Format) -> None:
        size, self.length, self.step, coupling_kind, self.coupling_step = code.integers(5)
        self._lines, self._starts = code.pointer("int64"), code.pointer("int64")
        self.inverses, self.scales = code.pointer(form.stored), code.pointer("float32")
        self.lowers, self.uppers = code.pointer(form.coupled), code.pointer(form.coupled)
        self.n: Index = form.known_size or size
        self.kind, self.full = Kind(form.working, form.lanes), form.full
        self.is_fixed_point = form.stored == "int16"
        # A multiple of the identity has one entry, which serves every row.
        self._diagonal_steps = where(coupling_kind > 0, form.lanes, 0), 0

    def lines(self, tile: Value) -> list[Value]:
        return self._per_lane(self._lines, tile)

    def first_points(self, tile: Value) -> list[Value]:
        return self._per_lane(self._starts, tile)

    def inverse(self, place: Value) -> Tile:
        """Return W, which is in units of `scale` if `is_fixed_point`."""
        return Tile(self.inverses + place * (self.n * self.n * self.kind.width), self.kind, self.n)

    def scale(self, place: Value) -> Tile:
        return Tile(self.scales + place * self.kind.width, self.kind)

    def lower(self, place: Value) -> Tile:
        return self._coupling(self.lowers, place)

    def upper(self, place: Value) -> Tile:
        return self._coupling(self.uppers, place)

    def _coupling(self, values: Pointer, place: Value) -> Tile:
        steps = None if self.full else self._diagonal_steps
        return Tile(values + place * self.coupling_step, self.kind, self.n, steps=steps)

    def _per_lane(self, values: Pointer, tile: Value) -> list[Value]:
        return [values[tile * self.kind.width + lane] for lane in range(self.kind.width)]
