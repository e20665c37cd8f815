"""Each rank's record of a run: lines of JSON, written at once, so that they outlive a SIGKILL."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from petsctorch.memory import holding_gil

VERSION = 2
Record = dict[str, Any]
_KINDS = (
    *("start", "sample", "shares", "at", "census", "phase", "line", "level", "kept", "note"),
    *("end", "exit", "abandoned"),
)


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
        holding_gil.write(self._file, f"{line}\n".encode())


def read_journal(path: Path) -> list[Record]:
    """Return a journal's records, and a note of any that are damaged. The last may be cut."""
    records: list[Record] = []
    damaged = 0
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            if record := _record(line):
                records.append(record)
            elif line.strip() and line.endswith(b"\n"):
                damaged += 1
    if damaged and records:
        text = f"{damaged} damaged record(s) in {path.name} were left out"
        records.append({"kind": "note", "seconds": records[-1]["seconds"], "text": text})
    return records


def _record(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_whole = isinstance(record, dict) and "seconds" in record and record.get("kind") in _KINDS
    return record if is_whole else None
