"""Say what to try after a linear solve has failed."""

from collections.abc import Sequence

from petsc4py import PETSc


def what_to_try(reason: str, tried: Sequence[tuple[str, str]], *, has_grid: bool) -> str:
    """Return a sentence or two, given the KSP's reason and each Krylov method and PC tried."""
    methods, preconditioners = zip(*tried, strict=True)
    if "NANORINF" in reason:
        return "Look for values that are not finite in the matrix and the right-hand side."
    if "PC_FAILED" in reason or "PCSETUP" in reason:
        return (
            "The preconditioner met a zero pivot, or a value that is not finite. If the diagonal "
            "has zeros, try larger blocks, -pc_type fieldsplit, or -pc_type lu on one rank."
        )
    if methods[-1] == "preonly":
        return "preonly needs an exact preconditioner; try -ksp_type gmres."
    options = []
    if "gmres" not in methods and (
        "INDEFINITE" in reason or "BREAKDOWN" in reason or "cg" in methods
    ):
        options.append("-ksp_type gmres")
    if "petsctorch.Multigrid" not in preconditioners:
        grid = "" if has_grid else " -pc_torch_grid NX,NY,NZ if it comes from a grid"
        options.append(f"-pc_type python -pc_python_type petsctorch.Multigrid{grid}")
    algebraic = "hypre" if PETSc.Sys.hasExternalPackage("hypre") else "gamg"
    if algebraic not in preconditioners:
        options.append(f"-pc_type {algebraic}")
    if "gmres" in methods:
        options.append("-ksp_gmres_restart 200")
    if "MAX_IT" in reason or reason.endswith("_ITS"):
        options.append("a larger -ksp_max_it")
    return f"Try {'; '.join([*options, 'or, if it is small, -pc_type lu on one rank'])}."
