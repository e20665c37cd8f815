"""Which frame is read or written, and errors that name its file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Frame:
    """The arguments of `Solution.read` and `Solution.write`."""

    number: int
    folder: Path
    prefix: str
    with_aux: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    # What takes q's place in the file: "q", or "p" for the derived quantities.
    main: str = "q"

    def path(self, pattern: str) -> Path:
        """Return a file's path from a pattern such as "{prefix}.q{number}"."""
        return self.folder / pattern.format(prefix=self.prefix, number=f"{self.number:04}")

    def aux_paths(self, pattern: str) -> list[Path]:
        """Return the files that may hold aux: this frame's, then frame 0's, if they exist."""
        paths = dict.fromkeys([self.path(pattern), replace(self, number=0).path(pattern)])
        return [path for path in paths if self.with_aux and path.exists()]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what a damaged file makes its reader raise into an error that names the file."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"cannot read {path}: it lacks {error}") from error
    except MemoryError as error:
        raise MemoryError(f"cannot read {path}: {error or 'out of memory'}") from error
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(f"cannot read {path}: {error}") from error
    except Exception as error:  # A value of the wrong type may fail anywhere, in any way.
        raise ValueError(f"cannot read {path}: {error}") from error
