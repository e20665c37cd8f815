"""Set up PETSc's TS for a model's equations, as the options ask."""

import contextlib
import ctypes
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from petsc4py import PETSc

from petsctorch.bridge.streams import one_stream
from petsctorch.grid.communicators import free_dropped_objects
from petsctorch.grid.grid import Grid
from petsctorch.models.stepping.system import System
from petsctorch.models.stepping.thrift import KRYLOV_METHOD_IS_OPEN
from petsctorch.runtime import libpetsc
from petsctorch.runtime.together import failing_together
from petsctorch.solvers import choice
from petsctorch.solvers.database import needs_entries, with_defaults
from petsctorch.solvers.leased_dm import dm_if_needed
from petsctorch.solvers.pc.block_jacobi import BlockJacobi

_DEFAULTS = {
    "ts_type": "arkimex",
    "ts_arkimex_type": "4",
    "ts_exact_final_time": "matchstep",
    "ts_max_snes_failures": "unlimited",
    # PETSc's limits are 1e-20 and 1e20 in any unit, and it accepts any error at the lower one.
    "ts_adapt_dt_min": 0,
    "ts_adapt_dt_max": 1e300,
}
EXPLICIT_METHODS = {"euler", "rk", "ssp", "glee"}  # These ignore an implicit function.
# These need a linear problem in a KAIJ matrix, a system split in parts, or one of another form.
_UNFIT_METHODS = {"irk", "mprk", "basicsymplectic", "alpha2", "mimex", "discgrad"}
_SOLVER_OPTIONS = ("snes_", "ksp_", "pc_", "sub_", "mg_", "fieldsplit_", "npc_")
# PETSc reads these, but they need an exact solution, an adjoint or particles.
_IDLE_OPTIONS = (
    *("ts_monitor_error", "ts_monitor_lg_error", "ts_monitor_draw_error"),
    *("ts_monitor_draw_solution_function", "ts_rhs_jacobian_test", "ts_use_splitrhsfunction"),
    *("ts_adjoint_", "ts_dmswarm_", "ts_monitor_sp_swarm", "ts_monitor_hg_swarm"),
)


def _defaults_under(database: PETSc.Options) -> dict[str, Any]:
    defaults: dict[str, Any] = _DEFAULTS | choice.defaults(
        database.prefix or "", "bcgs", BlockJacobi
    )
    if database.hasName("snes_mf"):
        defaults["pc_type"] = "none"  # There is no matrix to factor.
    if not database.getString("snes_type", "newton").startswith("newton"):
        defaults["snes_stol"] = 0  # Only for Newton does a short step mean convergence.
    return defaults


def _was_read(name: str) -> bool:
    found = ctypes.c_int()
    libpetsc.call("PetscOptionsUsed", None, name.encode(), ctypes.byref(found))
    return bool(found.value)


def _report_idle_options(ts: PETSc.TS, prefix: str, names: list[str]) -> None:
    is_explicit = ts.getType() in EXPLICIT_METHODS
    # A preconditioner reads some options only when it is first applied.
    is_sure = is_explicit or ts.getKSPIterations() > 0
    idle = [
        f"-{prefix}{name}"
        for name in names
        if name.startswith(_IDLE_OPTIONS)
        or (is_explicit and name.startswith(_SOLVER_OPTIONS))
        or (not _was_read(prefix + name) and (is_sure or not name.startswith(_SOLVER_OPTIONS)))
    ]
    if idle:
        warnings.warn(
            f"{', '.join(idle)} had no effect on this solve with -ts_type {ts.getType()}",
            stacklevel=5,
        )


@contextlib.contextmanager
def time_stepper(
    system: System,
    grid: Grid,
    species: int,
    prefix: str,
    options: dict[str, Any],
    defaults: Mapping[str, Any],
) -> Iterator[PETSc.TS]:
    """Yield a TS that is yet to read its options; then destroy all. Collective.

    The database overrides the user's `options`, and those the caller's `defaults`.
    """
    database = PETSc.Options(prefix)
    # A model's own options may be overridden on purpose, as by another type of solver.
    given = [name for name in database.getAll() if name.startswith(("ts_", *_SOLVER_OPTIONS))]
    is_overridden = any(name.endswith("_type") for name in given)
    given += [name for name in options if not (is_overridden or name.endswith("vec_type"))]
    with contextlib.ExitStack() as stack:
        stack.callback(free_dropped_objects, grid.comm)
        stack.enter_context(one_stream(system.device))
        stack.callback(system.destroy)
        stack.enter_context(with_defaults(prefix, options))
        stack.enter_context(with_defaults(prefix, defaults))
        is_open = not any(name.startswith(("ksp_type", "ksp_bcgs")) for name in database.getAll())
        stack.enter_context(with_defaults(prefix, _defaults_under(database)))
        method = database.getString("ts_type")
        with failing_together(grid.comm):
            if method in _UNFIT_METHODS:
                raise ValueError(f"-ts_type {method} does not apply to a model")
            if method in EXPLICIT_METHODS and system.inertia is not None:
                raise ValueError(f"-ts_type {method} is explicit, and cannot meet a capacity of 0")
        dmda = stack.enter_context(dm_if_needed(grid, species, prefix, system.device))
        ts = PETSc.TS().create(grid.comm)
        stack.callback(ts.destroy)
        ts.setOptionsPrefix(prefix or None)
        ts.setAttr(KRYLOV_METHOD_IS_OPEN, is_open)
        if dmda is not None:
            ts.setDM(dmda)
        if method in EXPLICIT_METHODS:
            system.attach_explicitly(ts)
        else:
            matrix_free = any(map(database.hasName, ("snes_mf", "snes_mf_operator")))
            system.attach_implicitly(ts, assembled=needs_entries(prefix), matrix_free=matrix_free)
        yield ts
        if ts.getStepNumber():
            _report_idle_options(ts, prefix, list(dict.fromkeys(given)))
