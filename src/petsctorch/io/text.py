"""Text as Unix, Windows and Fortran write it."""

import contextlib
import gzip
import io
import json
import os
import re
from collections.abc import Iterator
from typing import TextIO

GZIP_START = b"\x1f\x8b"
# A file that a crash has filled with zeros is one line.
LONGEST_LINE = 1 << 16

# Fortran writes D or Q for E, and may separate with commas. Old DOS tools end with Ctrl-Z.
_PLAIN = str.maketrans("DdQq,\x1a\xa0", "eeee   ")
# Fortran drops the letter before an exponent of three digits: 1.5-100.
_BARE_EXPONENT = re.compile(r"(?<=[0-9.])(?=[-+][0-9]{3}(?![0-9.]))")


@contextlib.contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Open a plain or gzipped file in any Unicode encoding, with any line ends."""
    with open(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == GZIP_START else raw
        # JSON's rule fits any text that starts in ASCII. Comments may be in any encoding.
        with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "replace") as text:
            yield text


def with_plain_letters(numbers: str) -> str:
    """Return the text with `e` before exponents, and spaces between numbers."""
    return numbers.translate(_PLAIN)


def with_marked_exponents(numbers: str) -> str:
    """Return the text with 1.5-100 as 1.5e-100. Much slower than `with_plain_letters`."""
    return _BARE_EXPONENT.sub("e", numbers)
