"""Sizes as people read and write them."""

import re

MIB = 1 << 20

_PREFIXES = "KMGTP"


def format_size(nbytes: float | None, *, signed: bool = False) -> str:
    """Return a size in binary units; a figure that the system lacks reads `missing`."""
    if nbytes is None:
        return "missing"
    value, unit = float(nbytes), "B"
    for prefix in _PREFIXES:
        if abs(value) < 1000:
            break
        value, unit = value / 1024, f"{prefix}iB"
    digits = 0 if unit == "B" else 2 if abs(value) < 10 else 1
    return f"{value:{'+' if signed and value else ''}.{digits}f} {unit}"


def parse_size(text: str) -> int:
    """Read `2GiB` or `2G` as binary, as Slurm does, and `2GB` as decimal."""
    found = re.fullmatch(rf"(\d+\.?\d*|\.\d+) *(?:([{_PREFIXES}])(IB|B|)|B)", text.strip().upper())
    if not found:
        raise ValueError(f"{text!r} is not a size with a unit, such as 512MiB or 1.5GiB")
    number, prefix, ending = found.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return round(float(number) * (1000 if ending == "B" else 1024) ** power)


def format_duration(seconds: float) -> str:
    """Return a time in the largest unit of which it is at least two."""
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
