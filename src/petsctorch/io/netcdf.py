"""The header of a classic netCDF file, which says at what byte each variable lies.

The netCDF library hides those places, and all ranks need them to write at once. The layout is that
of Unidata's "NetCDF File Format Specifications": CDF-2, and CDF-5 for the largest frames.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import BinaryIO, Self, TypeVar

import numpy as np

DOUBLE = np.dtype(">f8")
# The count of records follows the four bytes that name the format.
COUNT_PLACE = 4
_MAGIC_OF_WIDTH = {4: b"CDF\2", 8: b"CDF\5"}
_MOST_NARROW_BYTES = 2**31 - 1
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_CHAR, _INT, _DOUBLE = 2, 4, 6
_TYPES = dict(enumerate(["i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"], 1))
# Room in which a user's tools can add attributes without moving the values.
_HEADER_ALIGNMENT = 4096

Attributes = Mapping[str, object]
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Variable:
    """Doubles along named dimensions, from byte `place`; in each record, if along the records."""

    dimensions: tuple[str, ...]
    attributes: Attributes = dataclasses.field(default_factory=dict, compare=False)
    place: int = 0


@dataclass(frozen=True)
class Header:
    """The dimension of size 0 runs along the records. Counts and sizes take `width` bytes."""

    sizes: Mapping[str, int]
    variables: Mapping[str, Variable]
    attributes: Attributes = dataclasses.field(compare=False)
    width: int = 4
    records: int = 0

    def in_records(self) -> list[str]:
        return [name for name in self.variables if 0 in self._shape(name)]

    def nbytes(self, name: str) -> int:
        """Return the size of a variable, or of its share of one record."""
        return DOUBLE.itemsize * math.prod(size or 1 for size in self._shape(name))

    def place(self, name: str, record: int = 0) -> int:
        return self.variables[name].place + record * sum(map(self.nbytes, self.in_records()))

    def file_size(self) -> int:
        return min(self.place(name, self.records) for name in self.in_records())

    def _shape(self, name: str) -> list[int]:
        return [self.sizes[dimension] for dimension in self.variables[name].dimensions]

    def laid_out(self) -> Self:
        """Return it with a place for each variable. Those in records must be listed last."""
        is_wide = max(map(self.nbytes, self.variables)) > _MOST_NARROW_BYTES
        header, variables = dataclasses.replace(self, width=8 if is_wide else 4), {}
        place = (len(header.encoded()) // _HEADER_ALIGNMENT + 1) * _HEADER_ALIGNMENT
        for name, variable in self.variables.items():
            variables[name] = dataclasses.replace(variable, place=place)
            place += self.nbytes(name)
        return dataclasses.replace(header, variables=variables)

    def count(self, number: int) -> bytes:
        return number.to_bytes(self.width)

    def encoded(self) -> bytes:
        def text(words: str) -> bytes:
            raw = words.encode()
            return self.count(len(raw)) + raw + bytes(-len(raw) % 4)

        def listed(tag: int, items: Mapping[str, bytes]) -> bytes:
            start = (tag if items else 0).to_bytes(4) + self.count(len(items))
            return start + b"".join(text(name) + item for name, item in items.items())

        def value(given: object) -> bytes:
            if isinstance(given, int):
                return _INT.to_bytes(4) + self.count(1) + given.to_bytes(4)
            return _CHAR.to_bytes(4) + text(str(given))

        def attributes(given: Attributes) -> bytes:
            return listed(_ATTRIBUTES, {name: value(each) for name, each in given.items()})

        def variable(name: str, given: Variable) -> bytes:
            numbers = [len(given.dimensions), *map(list(self.sizes).index, given.dimensions)]
            storage = _DOUBLE.to_bytes(4) + self.count(self.nbytes(name)) + given.place.to_bytes(8)
            return b"".join(map(self.count, numbers)) + attributes(given.attributes) + storage

        return (
            _MAGIC_OF_WIDTH[self.width]
            + self.count(self.records)
            + listed(_DIMENSIONS, {name: self.count(size) for name, size in self.sizes.items()})
            + attributes(self.attributes)
            + listed(_VARIABLES, {n: variable(n, given) for n, given in self.variables.items()})
        )


class HeaderReader:
    """Reads a file of `size` bytes from its start. What is no such header is a ValueError."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._left = file, size
        magic = file.read(COUNT_PLACE)
        self._width = next((w for w, known in _MAGIC_OF_WIDTH.items() if known == magic), 0)
        if not self._width:
            raise ValueError("it is not in netCDF's 64-bit classic format")

    def header(self) -> Header:
        records, sizes = self._number(), self._listed(self._number)
        attributes = self._listed(self._value)
        try:
            variables = self._listed(lambda: self._variable(list(sizes)))
        except IndexError:
            raise ValueError("its header is damaged") from None
        return Header(sizes, variables, attributes, self._width, records)

    def _bytes(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0 or len(found := self._file.read(count + -count % 4)) < count:
            raise ValueError("its header is damaged or cut short")
        return found[:count]

    def _number(self, width: int = 0) -> int:
        return int.from_bytes(self._bytes(width or self._width))

    def _each(self) -> Iterable[int]:
        return range(self._number())

    def _listed(self, read: Callable[[], _Item]) -> dict[str, _Item]:
        self._number(4)
        return {self._bytes(self._number()).decode(): read() for _ in self._each()}

    def _value(self) -> object:
        if (kind := self._number(4)) not in _TYPES:
            raise ValueError("its header is damaged")
        dtype = np.dtype(f">{_TYPES[kind]}")
        raw = self._bytes(self._number() * dtype.itemsize)
        if kind == _CHAR:
            return raw.decode(errors="replace")
        values = np.frombuffer(raw, dtype).tolist()
        return values[0] if len(values) == 1 else values

    def _variable(self, names: list[str]) -> Variable:
        dimensions = tuple(names[self._number()] for _ in self._each())
        attributes, kind, _ = self._listed(self._value), self._number(4), self._number()
        if kind != _DOUBLE:
            raise ValueError("it has a variable that does not hold doubles")
        return Variable(dimensions, attributes, self._number(8))
