"""A model's default PETSc options, and what the chosen solver needs from the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from petsc4py import PETSc

_EXPLICIT_METHODS = {"euler", "rk", "ssp"}
_STENCIL_READERS = {"none", "jacobi", "python"}
_DM_READERS = {"mg", "exotic", "telescope"}
# These write or read the entries of the Jacobian.
_ENTRY_OPTIONS = (
    "snes_fd",
    "snes_fd_color",
    "snes_test_jacobian",
    "ksp_view_mat",
    "ksp_view_pmat",
    "mat_view",
)


def as_options(options: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """Return options given as a mapping, or as on a command line, by their names with no dash."""
    if isinstance(options, str):
        database = PETSc.Options().create()
        database.insertString(options)
        options = database.getAll()
        database.destroy()
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a mapping or a string, not {options!r}")
    return {name.lstrip("-"): value for name, value in (options or {}).items()}


@contextmanager
def with_defaults(prefix: str, *layers: Mapping[str, Any]) -> Iterator[None]:
    """Fill the database's gaps from `layers`, the first winning, and take them out afterwards.

    They stay for a whole solve, because nested solvers read their options late.
    """
    database = PETSc.Options(prefix)
    added = []
    try:
        for layer in layers:
            for name, value in layer.items():
                if not database.hasName(name):
                    database[name] = value
                    added.append(name)
        yield
    finally:
        for name in added:
            database.delValue(name)


def is_explicit(prefix: str) -> bool:
    return PETSc.Options(prefix).getString("ts_type") in _EXPLICIT_METHODS


def needs_entries(prefix: str) -> bool:
    """Say whether the solver needs an assembled matrix, and cannot read a stencil."""
    database = PETSc.Options(prefix)
    kind = database.getString("pc_type")
    foreign = kind == "python" and not database.getString("pc_python_type").startswith(
        "petsctorch."
    )
    return kind not in _STENCIL_READERS or foreign or any(map(database.hasName, _ENTRY_OPTIONS))


def needs_dm(prefix: str) -> bool:
    """Say whether a preconditioner at any depth coarsens the grid."""
    options = PETSc.Options(prefix).getAll()
    return any(name.endswith("pc_type") and options[name] in _DM_READERS for name in options)
