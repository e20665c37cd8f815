"""Read Matrix Market text a chunk at a time, as Unix, Windows and Fortran write it.

SciPy's reader is not used: it reads `1.5D-03` as 1.5 without complaint, refuses a byte-order
mark, and would put the whole matrix on every rank.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
import scipy.sparse

from petsctorch.io.stored import FilePath, Stored, require_within_limit
from petsctorch.io.text import LONGEST_LINE, open_text, with_marked_exponents, with_plain_letters

_CHUNK_CHARACTERS = 1 << 21
# Beyond what the entries need. This stops a small gzip file that unpacks without end.
_SPARE_CHARACTERS = 1 << 23
_CHARACTERS_PER_ENTRY = 256

_BANNER = "%%MatrixMarket matrix coordinate real general"
_VALUES_PER_ENTRY = {"real": 1, "double": 1, "integer": 1, "unsigned-integer": 1, "complex": 2}
_MIRROR: dict[str, Any] = {
    "general": None,
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}


@dataclass(frozen=True)
class _Header:
    coordinate: bool
    values_per_entry: int
    symmetry: str
    shape: tuple[int, int]
    entries: int
    lines: int

    @property
    def numbers_per_line(self) -> int:
        return 2 * self.coordinate + self.values_per_entry


def open_matrix_market(path: FilePath, *, vector: bool) -> Stored:
    """Read the header of a plain or gzipped file. With `vector`, a single row is a column."""
    with open_text(path) as text:
        header = _read_header(text)
    transpose = vector and header.shape[0] == 1
    return Stored(
        shape=(header.shape[1], 1) if transpose else header.shape,
        entries=header.entries * (1 if header.symmetry == "general" else 2),
        read_rows=functools.partial(_read_rows, path, transpose),
        symmetric=header.symmetry == "symmetric",
    )


def _read_header(text: TextIO) -> _Header:
    banner: list[str] = []
    characters = number = 0
    while line := text.readline(LONGEST_LINE):
        number += 1
        characters += len(line)
        if characters > _SPARE_CHARACTERS:
            raise ValueError(f"no size line within the first {_SPARE_CHARACTERS:,} characters")
        words = line.lower().split()
        if words and not banner:
            banner = line.lower().strip().lstrip("%").split()
            if banner[:1] != ["matrixmarket"] or "%" not in line:
                raise ValueError(
                    "not a Matrix Market, PETSc binary, .npz or .npy file: "
                    f"it starts with {line.strip()[:30]!a}, not with {_BANNER!r} or the like"
                )
        elif words and not words[0].startswith("%"):
            return _header(banner[1:], line, number)
    raise ValueError("the file is truncated: it has no size line" if banner else "it is empty")


def _header(banner: list[str], size_line: str, lines: int) -> _Header:
    if len(banner) != 4 or banner[0] != "matrix" or banner[1] not in ("coordinate", "array"):
        raise ValueError(f"the header says {' '.join(banner)[:60]!r}; expected {_BANNER!r}")
    _, layout, field, symmetry = banner
    if field == "pattern":
        raise ValueError("it holds only a pattern, and no values to solve with")
    if field not in _VALUES_PER_ENTRY or symmetry not in _MIRROR:
        unknown = symmetry if field in _VALUES_PER_ENTRY else field
        raise ValueError(f"the header has the unknown word {unknown[:30]!r}")

    coordinate = layout == "coordinate"
    words = size_line.partition("%")[0].replace(",", " ").split()
    if len(words) != 2 + coordinate or not all(re.fullmatch(r"\+?[0-9]{1,40}", w) for w in words):
        if not size_line.endswith("\n"):
            raise EOFError
        wanted = "rows, columns and entries" if coordinate else "rows and columns"
        raise ValueError(f"line {lines} should give the {wanted}, not {size_line.strip()[:60]!r}")
    rows, columns, *declared = map(int, words)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"it is declared {symmetry} but is not square: {rows:,} × {columns:,}")
    if coordinate:
        entries = declared[0]
    elif symmetry == "general":
        entries = rows * columns
    else:
        entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    require_within_limit(entries, "Matrix Market text")
    return _Header(coordinate, _VALUES_PER_ENTRY[field], symmetry, (rows, columns), entries, lines)


def _read_rows(path: FilePath, transpose: bool, start: int, stop: int) -> scipy.sparse.csr_array:
    kept = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    with open_text(path) as text:
        header = _read_header(text)
        for rows, columns, values in _entries(text, header):
            if transpose:
                rows, columns = columns, rows
            own = (start <= rows) & (rows < stop) & (header.coordinate | (values != 0))
            kept.append((rows[own] - start, columns[own], values[own]))
    rows, columns, values = map(np.concatenate, zip(*kept, strict=True))
    kept.clear()
    shape = (stop - start, 1 if transpose else header.shape[1])
    return scipy.sparse.csr_array((values, (rows, columns)), shape=shape)


def _entries(text: TextIO, header: _Header) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield rows, columns and values, counted from 0, with the mirrored ones."""
    count = 0
    mirror = _MIRROR[header.symmetry]
    sides: set[int] = set()
    for lines, first_line in _chunks(text, header):
        table = _parse(lines, first_line, header.numbers_per_line)
        if count + len(table) > header.entries:
            number = _line_of(lines, first_line, header.entries - count)
            raise ValueError(f"line {number}: more entries than the {header.entries:,} declared")
        _check_numbers(table, header, lines, first_line)
        if header.coordinate:
            rows, columns = table[:, :2].T.astype(np.int64) - 1
        else:
            rows, columns = _positions(np.arange(count, count + len(table)), header)
        values = table[:, -1] if header.values_per_entry == 1 else table[:, -2] + 1j * table[:, -1]
        count += len(table)
        yield rows, columns, values
        if mirror:
            off = rows != columns
            sides.update(np.unique(np.sign(rows[off] - columns[off])))
            if len(sides) > 1:
                raise ValueError(
                    f"it is declared {header.symmetry} but has entries on both sides of the "
                    "diagonal; keep one triangle, or write 'general' in the header"
                )
            yield columns[off], rows[off], mirror(values[off])
    if count < header.entries:
        raise ValueError(f"the file is truncated: it has {count:,} of {header.entries:,} entries")


def _chunks(text: TextIO, header: _Header) -> Iterator[tuple[list[str], int]]:
    """Yield whole lines, with the number of the first."""
    first_line, characters = header.lines + 1, 0
    while chunk := text.read(_CHUNK_CHARACTERS) + text.readline(LONGEST_LINE):
        characters += len(chunk)
        if characters > _SPARE_CHARACTERS + _CHARACTERS_PER_ENTRY * header.entries:
            raise ValueError(f"it holds far more text than {header.entries:,} entries need")
        lines = chunk.split("\n")
        if len(lines[-1]) >= LONGEST_LINE:
            number = first_line + len(lines) - 1
            raise ValueError(f"line {number} is longer than {LONGEST_LINE:,} characters")
        if _looks_cut(lines):
            raise ValueError(
                f"the file is truncated: it stops within line {first_line + len(lines) - 1}, "
                f"at {lines[-1][-40:]!r} (end that line if it is complete)"
            )
        yield lines, first_line
        first_line += len(lines) - 1


def _looks_cut(lines: list[str]) -> bool:
    """Say whether an unended last line is shorter than those before it, if they share a format."""
    *earlier, last = (line.split() for line in lines[-21:])
    earlier = [words for words in earlier if words and not words[0].startswith("%")]
    if not last or not earlier or last[0][0] in "%\x1a":
        return False
    if len(last) < len(earlier[-1]):
        return True
    formats = {_format_of(words[-1]) for words in earlier}
    # Short fractions such as 0.5 and 2 say nothing about a format.
    return len(formats) == 1 and max(_format_of(last[-1]), (False, 3)) < formats.pop()


def _format_of(number: str) -> tuple[bool, int]:
    """Return whether a number has a whole exponent, and else how many decimals it has."""
    if re.search(r"[0-9.][EeDdQq]?[-+][0-9]{2,3}$", number):
        return True, 0
    return False, len(number.partition(".")[2])


def _table(lines: list[str], width: int) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # A chunk may hold only comments.
        table = np.loadtxt(lines, comments="%", ndmin=2)
    if len(table) and table.shape[1] != width:
        raise ValueError
    return table.reshape(-1, width)


def _parse(lines: list[str], first_line: int, width: int) -> np.ndarray:
    with contextlib.suppress(ValueError):
        return _table(lines, width)
    text = with_plain_letters("\n".join(lines))
    with contextlib.suppress(ValueError):
        return _table(text.split("\n"), width)
    plain = with_marked_exponents(text).split("\n")
    with contextlib.suppress(ValueError):
        return _table(plain, width)

    good, bad = 0, len(plain)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            _table(plain[good:middle], width)
            good = middle
        except ValueError:
            bad = middle
    line = lines[good].strip()
    hint = "; write decimals with a point" if re.search("[0-9],[0-9]", line) else ""
    if good == len(lines) - 1:
        hint = hint or "; the file seems truncated"
    wanted = "1 number" if width == 1 else f"{width} numbers"
    raise ValueError(f"line {first_line + good} should hold {wanted}, not {line[:60]!r}{hint}")


def _line_of(lines: list[str], first_line: int, entry: int) -> int:
    filled = [
        n for n, line in enumerate(lines) if with_plain_letters(line).partition("%")[0].strip()
    ]
    return first_line + filled[entry]


def _check_numbers(table: np.ndarray, header: _Header, lines: list[str], first_line: int) -> None:
    faults = {"is not finite": ~np.isfinite(table)}
    if header.coordinate:
        indices, (rows, columns) = table[:, :2], header.shape
        faults["has an index that is not a whole number"] = indices != np.floor(indices)
        faults["has index 0, but Matrix Market counts from 1"] = indices == 0
        faults[f"lies outside the {rows:,} × {columns:,} matrix"] = (indices < 0) | (
            indices > [float(rows), float(columns)]
        )
        if header.symmetry == "skew-symmetric":
            on_diagonal = indices[:, :1] == indices[:, 1:]
            faults["cannot be in a skew-symmetric matrix"] = on_diagonal & (table[:, 2:] != 0)
    for cause, faulty in faults.items():
        if faulty.any():
            number = _line_of(lines, first_line, int(faulty.any(axis=1).argmax()))
            line = lines[number - first_line].strip()[:60]
            raise ValueError(f"the entry on line {number}, {line!r}, {cause}")


def _positions(entries: np.ndarray, header: _Header) -> tuple[np.ndarray, np.ndarray]:
    """Place the entries of an `array` file, which lists columns, or their lower parts."""
    size = header.shape[0]
    if header.symmetry == "general":
        return entries % max(size, 1), entries // max(size, 1)
    skipped = int(header.symmetry == "skew-symmetric")
    starts = np.concatenate([[0], np.cumsum(np.arange(size - skipped, 0, -1))])
    columns = np.searchsorted(starts, entries, side="right") - 1
    return entries - starts[columns] + columns + skipped, columns
