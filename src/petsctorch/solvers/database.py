"""Defaults in PETSc's options database, and what the solver chosen there needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from petsc4py import PETSc

_STENCIL_READERS = {"none", "jacobi", "python"}
_DM_READERS = {"mg", "exotic", "telescope", "fieldsplit"}
# These write or read the entries of the matrix.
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
def with_defaults(prefix: str, defaults: Mapping[str, Any]) -> Iterator[None]:
    """Fill the database's gaps from `defaults`, and take them out afterwards.

    They stay for a whole solve, because nested solvers read their options late.
    """
    database = PETSc.Options(prefix)
    added = [name for name in defaults if not database.hasName(name)]
    try:
        for name in added:
            database[name] = defaults[name]
        yield
    finally:
        for name in added:
            database.delValue(name)


def needs_entries(prefix: str) -> bool:
    """Say whether the solver needs an assembled matrix, and cannot read a stencil."""
    database = PETSc.Options(prefix)
    kind = database.getString("pc_type", "python")
    name = database.getString("pc_python_type", "petsctorch.")
    ours = kind != "python" or name.startswith("petsctorch.")
    return kind not in _STENCIL_READERS or not ours or any(map(database.hasName, _ENTRY_OPTIONS))


def needs_dm(prefix: str) -> bool:
    """Say whether a preconditioner at any depth takes its levels or fields from a DM."""
    options = PETSc.Options(prefix).getAll()
    return any(name.endswith("pc_type") and options[name] in _DM_READERS for name in options)


def reason_name(reasons: type, code: int) -> str:
    """Return the name of a converged reason, such as DIVERGED_ITS."""
    names = (name for name, value in vars(reasons).items() if value == code and name.isupper())
    return max(names, key=len, default=str(code))
