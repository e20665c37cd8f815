"""A model's default PETSc options, and what the chosen solver needs from the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from petsc4py import PETSc

_DEFAULTS = {
    "ts_type": "arkimex",
    "ts_arkimex_type": "4",
    "ts_exact_final_time": "matchstep",
    "ts_max_snes_failures": "unlimited",
    "ksp_type": "bcgs",
    "pc_type": "python",
    "pc_python_type": "petsctorch.BlockJacobi",
    "pc_mg_galerkin": "both",
}
_EXPLICIT_METHODS = {"euler", "rk", "ssp"}
_STENCIL_READERS = {"none", "jacobi", "python"}
_DM_READERS = {"mg", "exotic", "telescope", "fieldsplit"}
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
def with_defaults(prefix: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Fill the database's gaps from `options`, then from the defaults; take them out afterwards.

    They stay for a whole solve, because nested solvers read their options late.
    """
    database = PETSc.Options(prefix)
    chosen = _DEFAULTS | dict(options)
    if database.hasName("snes_mf") or "snes_mf" in options:
        chosen["pc_type"] = options.get("pc_type", "none")  # There is no matrix to factor.
    added = [name for name in chosen if not database.hasName(name)]
    try:
        for name in added:
            database[name] = chosen[name]
        yield
    finally:
        for name in added:
            database.delValue(name)


def is_explicit(prefix: str) -> bool:
    return PETSc.Options(prefix).getString("ts_type") in _EXPLICIT_METHODS


def is_matrix_free(prefix: str) -> bool:
    return any(map(PETSc.Options(prefix).hasName, ("snes_mf", "snes_mf_operator")))


def needs_entries(prefix: str) -> bool:
    """Say whether the solver needs an assembled matrix, and cannot read a stencil."""
    database = PETSc.Options(prefix)
    kind = database.getString("pc_type")
    foreign = kind == "python" and not database.getString("pc_python_type").startswith(
        "petsctorch."
    )
    return kind not in _STENCIL_READERS or foreign or any(map(database.hasName, _ENTRY_OPTIONS))


def needs_dm(prefix: str) -> bool:
    """Say whether a preconditioner at any depth takes its levels or fields from a DM."""
    options = PETSc.Options(prefix).getAll()
    return any(name.endswith("pc_type") and options[name] in _DM_READERS for name in options)
