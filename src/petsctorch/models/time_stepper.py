"""Set up PETSc's TS for a model's equations, as the options ask."""

import contextlib
from collections.abc import Iterator
from typing import Any

from petsc4py import PETSc

from petsctorch.bridge.streams import one_stream
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.grid.field import Field
from petsctorch.models.equations import Equations
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.database import needs_entries, with_defaults
from petsctorch.solvers.leased_dm import dm_if_needed

_DEFAULTS = {
    "ts_type": "arkimex",
    "ts_arkimex_type": "4",
    "ts_exact_final_time": "matchstep",
    "ts_max_snes_failures": "unlimited",
    "ksp_type": "bcgs",
    "pc_type": "python",
    "pc_python_type": "petsctorch.BlockJacobi",
}
_EXPLICIT_METHODS = {"euler", "rk", "ssp", "glee"}  # These ignore an implicit function.
# These need a linear problem in a KAIJ matrix, or a system split in parts.
_UNFIT_METHODS = {"irk", "mprk", "basicsymplectic"}


def _defaults_under(database: PETSc.Options) -> dict[str, Any]:
    defaults: dict[str, Any] = dict(_DEFAULTS)
    if database.hasName("snes_mf"):
        defaults["pc_type"] = "none"  # There is no matrix to factor.
    if not database.getString("snes_type", "newton").startswith("newton"):
        defaults["snes_stol"] = 0  # Only for Newton does a short step mean convergence.
    return defaults


@contextlib.contextmanager
def time_stepper(
    equations: Equations, state: Field, prefix: str, options: dict[str, Any]
) -> Iterator[tuple[PETSc.TS, PETSc.Vec]]:
    """Yield a TS, yet to read its options, and a copy of `state`; then destroy all. Collective."""
    database = PETSc.Options(prefix)
    with contextlib.ExitStack() as stack:
        stack.callback(free_dropped_objects, state.grid.comm)
        stack.enter_context(one_stream(equations.device))
        stack.callback(equations.destroy)
        stack.enter_context(with_defaults(prefix, options))
        stack.enter_context(with_defaults(prefix, _defaults_under(database)))
        method = database.getString("ts_type")
        with failing_together(state.grid.comm):
            if method in _UNFIT_METHODS:
                raise ValueError(f"-ts_type {method} does not apply to reaction and diffusion")
        dmda = stack.enter_context(dm_if_needed(state.grid, state.dof, prefix, equations.device))
        ts = PETSc.TS().create(state.grid.comm)
        stack.callback(ts.destroy)
        u = state.to_vec(equations.new_vec())
        stack.callback(u.destroy)
        ts.setOptionsPrefix(prefix or None)
        ts.setErrorIfStepFails(False)
        if dmda is not None:
            ts.setDM(dmda)
        if method in _EXPLICIT_METHODS:
            equations.attach_explicitly(ts)
        else:
            matrix_free = any(map(database.hasName, ("snes_mf", "snes_mf_operator")))
            equations.attach_implicitly(
                ts, assembled=needs_entries(prefix), matrix_free=matrix_free
            )
        yield ts, u
