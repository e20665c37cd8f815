"""Read the numbers in Clawpack's text files, and name the line of a fault."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from petsctorch.claw.fileio.frame import reading
from petsctorch.io.text import LONGEST_LINE, open_text, with_marked_exponents, with_plain_letters

# A number that was cut short would still read as one, so the last must have its exponent.
_WHOLE_END = re.compile(r"([+-]\d\d+|[A-Za-z]{3}|binary\d\d|\s)$")


class Lines:
    """The lines of a file that are not blank."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._number = 0

    def next_words(self) -> list[str]:
        """Return the words of the next line, or none at the end."""
        while line := self._file.readline(LONGEST_LINE):
            self._number += 1
            if line[-1] != "\n":
                if len(line) == LONGEST_LINE:
                    raise ValueError(f"line {self._number} has over {LONGEST_LINE:,} characters")
                line = line.rstrip("\x1a")
                if line and not _WHOLE_END.search(line):
                    raise ValueError(f"it ends too early, within line {self._number}")
            if words := line.split():
                return words
        return []

    def _words(self) -> list[str]:
        if words := self.next_words():
            return words
        raise ValueError(f"it ends too early, after line {self._number}")

    def integer(self) -> int:
        """Return the number that begins the next line."""
        word = self._words()[0]
        try:
            return int(word)
        except ValueError:
            raise ValueError(f"line {self._number} has {word[:30]!a}, not a whole number") from None

    def real(self) -> float:
        """Return the number that begins the next line."""
        return float(self._numbers(self._words()[:1], self._number)[0])

    def cells(self, count: int, values: int) -> np.ndarray:
        """Return the values of the next cells, one cell after another."""
        first_line = self._number + 1
        words: list[str] = []
        for _ in range(count):
            cell = self._words()
            while len(cell) < values:  # Fortran wraps long lines.
                cell += self._words()
            if len(cell) > values:
                raise ValueError(f"the cell on line {self._number} does not have {values} values")
            words += cell
        return self._numbers(words, first_line)

    def _numbers(self, words: list[str], first_line: int) -> np.ndarray:
        with contextlib.suppress(ValueError):
            return np.array(words, dtype=float)
        numbers = np.empty(len(words))
        for position, word in enumerate(words):
            try:
                # A comma is left in, and refused: it may stand for a decimal point.
                plain = word if "," in word else with_marked_exponents(with_plain_letters(word))
                numbers[position] = float(plain)
            except ValueError:
                place = f"line {first_line}"
                if first_line < self._number:
                    place = f"one of the lines {first_line} to {self._number}"
                raise ValueError(f"{place} has {word[:30]!a}, not a number") from None
        return numbers

    def require_end(self) -> None:
        """Refuse a file that goes on: it belongs to some other header."""
        if self.next_words():
            raise ValueError(f"it holds more than the frame has, from line {self._number} on")


@contextlib.contextmanager
def lines_of(path: Path) -> Iterator[Lines]:
    """Open a file, and put its name before any error."""
    with reading(path), open_text(path) as file:
        yield Lines(file)
