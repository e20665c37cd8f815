"""The default linear solver for a stencil matrix, where the options leave it open.

The Krylov method follows the matrix's symmetry, and `pc/automatic.py` picks the preconditioner.
Each caller also has a plain solver. An option that is meant for that one brings it back.
"""

from petsc4py import PETSc

from petsctorch.solvers.database import needs_entries
from petsctorch.solvers.pc.automatic import Automatic
from petsctorch.solvers.pc.base import Preconditioner

AUTOMATIC = f"{Automatic.__module__}.{Automatic.__name__}"

# These mean the same under every Krylov method.
_NEUTRAL = {
    *("rtol", "atol", "divtol", "max_it", "min_it", "view", "view_pre", "view_rhs"),
    *("view_solution", "view_final_residual", "converged_reason", "converged_rate"),
    *("monitor", "monitor_short", "monitor_true_residual", "error_if_not_converged"),
}
# Under these the preconditioner decides the answer, or whether there is one.
_STATIONARY = {"preonly", "none", "richardson", "chebyshev"}


def options_for(method: str, preconditioner: type[Preconditioner]) -> dict[str, str]:
    name = f"petsctorch.{preconditioner.__name__}"
    return {"ksp_type": method, "pc_type": "python", "pc_python_type": name}


def defaults(
    prefix: str, method: str, preconditioner: type[Preconditioner], *, is_symmetric: bool = False
) -> dict[str, str]:
    """Return the options to fill the database's gaps with, given the caller's plain solver."""
    database, plain = PETSc.Options(prefix), options_for(method, preconditioner)
    with_plain = [f"pc_torch_{option.name}" for option in preconditioner._options]
    if (
        any(map(database.hasName, ("pc_python_type", *with_plain)))
        or database.getString("ksp_type", method) in _STATIONARY
        or database.getString("pc_type", "python") != "python"
        or needs_entries(prefix)
    ):
        return plain
    given = {name.removeprefix("ksp_") for name in database.getAll() if name.startswith("ksp_")}
    if given <= _NEUTRAL:
        method = "cg" if is_symmetric else "bcgs"
    return plain | {"ksp_type": method, "pc_python_type": AUTOMATIC}


def name_of(pc: PETSc.PC) -> str:
    """Return the type of a PC, or of the one that it has chosen."""
    if pc.getType() != "python":
        return pc.getType()
    context = pc.getPythonContext()
    return str(context) if isinstance(context, Automatic) else pc.getPythonType()


def is_multigrid(pc: PETSc.PC) -> bool:
    return name_of(pc) == "petsctorch.Multigrid"
