"""Tell the user which extra installs a missing package."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRA_OF_PACKAGE = {"petsc4py": "petsc", "mpi4py": "petsc", "clawpack": "claw", "triton": "gpu"}


@contextmanager
def naming_missing_extra() -> Iterator[None]:
    """Re-raise a failed import of an optional package with the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRA_OF_PACKAGE:
            raise
        extra = _EXTRA_OF_PACKAGE[package]
        raise ModuleNotFoundError(
            f"{package} is not installed; it comes with the extra petsctorch[{extra}]: "
            f'run pip install ".[{extra}]" in a checkout of petsctorch',
            name=error.name,
        ) from None
