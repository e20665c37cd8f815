"""The result of a benchmark."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Table:
    """Rows of figures under a title. A benchmark's `run(quick)` returns a list of these."""

    title: str
    method: str
    rows: list[dict[str, Any]]
