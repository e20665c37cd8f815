"""Each rank's record of a run: lines of JSON, written at once, so that they outlive a SIGKILL."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

VERSION = 1
Record = dict[str, Any]


def journal_path(folder: Path, rank: int) -> Path:
    """Return where a rank keeps its journal."""
    return folder / f"rank-{rank}.jsonl"


class Journal:
    """An unbuffered file to which a rank and its monitor both append."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
        self._start = time.monotonic()

    def seconds(self) -> float:
        """Return the time since the rank started."""
        return time.monotonic() - self._start

    def write(self, kind: str, **figures: Any) -> None:
        """Append one record. A full disk loses the record, not the user's run."""
        line = json.dumps({"kind": kind, "seconds": round(self.seconds(), 4), **figures})
        with contextlib.suppress(OSError):
            os.write(self._file, f"{line}\n".encode())


def read_journal(path: Path) -> list[Record]:
    """Return a journal's records, without any that a crash cut short."""
    records = []
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "kind" in record]
