"""Seeded damage to files, and a cap on the memory that reading them may take."""

import contextlib
import random
import re
import resource

import psutil

_LIES = (b"0", b"-1", b"1.5", b"999", b"9999999", b"2147483647", b"1" + b"0" * 30, b"1e999", b"NaN")
_WORDS = (
    b"\0\0\0\0",
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"r\0\0\0\x70",
)


def damaged(content, count, seed=0):
    """Yield copies that are cut, flipped, zeroed, shortened, padded, or have a number changed."""
    draw = random.Random(seed)
    numbers = [found.span() for found in re.finditer(rb"[0-9]+", content)] or [(0, 1)]
    for _ in range(count):
        at, length = draw.randrange(len(content)), draw.randint(1, 40)
        word = draw.choice(_WORDS)
        start, stop, new = draw.choice(
            [
                (at, len(content), b""),
                (at, at + 1, bytes([content[at] ^ 1 << draw.randrange(8)])),
                (at, at + 1, draw.randbytes(1)),
                (at, at + length, bytes(length)),
                (at, at + length, b""),
                (at, at, content[at : at + length]),
                (at, at + len(word), word),
                (*draw.choice(numbers), draw.choice(_LIES)),
            ]
        )
        yield content[:start] + new + content[stop:]


@contextlib.contextmanager
def memory_capped(spare=1 << 29):
    """Make a large allocation a MemoryError, where it would pass unseen or swamp the machine."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
