"""Solve one system under a set of PETSc options, and measure what that took. All collective."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.runtime import libpetsc
from petsctorch.runtime.device import cuda_option, usable_device
from petsctorch.solvers.refusals import abandoned_on_error, refusals_as_one_line
from petsctorch.solvers.row_scaling import RowScaling
from petsctorch.solvers.true_residual import Equations, checked_solve

Options = Mapping[str, str]


@dataclass(frozen=True)
class Outcome:
    """A finished solve. The residuals are |b - Ax| / |b|, with the rows as given and at one size.

    One that is not finite is None.
    """

    converged: bool
    reason: str
    iterations: int
    relative_residual: float | None
    scaled_residual: float | None
    tolerance: float
    rows_scaled: bool
    ksp_type: str
    pc_type: str
    setup_seconds: float
    solve_seconds: float


def krylov_defaults(*, even_rows: bool = True) -> dict[str, str]:
    """Return the Krylov options that the user has left open.

    Unless the solver's rows are of one size, only a preconditioned norm weighs them alike.
    """
    database = PETSc.Options()
    defaults = {"ksp_rtol": "1e-8"}
    # GMRES then stops on the true residual. Not every other method can take the right side.
    if even_rows and not any(map(database.hasName, ("ksp_type", "ksp_norm_type"))):
        defaults["ksp_pc_side"] = "right"
    return {name: value for name, value in defaults.items() if not database.hasName(name)}


def python_pc(name: str) -> dict[str, str]:
    """Return the options that select one of petsctorch's preconditioners."""
    return {"pc_type": "python", "pc_python_type": f"petsctorch.{name}"}


def default_options(*, even_rows: bool = True) -> dict[str, str]:
    """Return the options that `petsctorch solve` uses unless the user gives others."""
    database = PETSc.Options()
    chosen = database.getString("pc_type", "python")
    pc = python_pc("BlockJacobi") if chosen == "python" else {}
    left_open = {name: pc[name] for name in pc if not database.hasName(name)}
    return krylov_defaults(even_rows=even_rows) | left_open


@contextlib.contextmanager
def setting(options: Options) -> Iterator[None]:
    """Put options in the database for a while; some are read only during set-up."""
    database = PETSc.Options()
    before = {name: database.getString(name, "") for name in options if database.hasName(name)}
    for name, value in options.items():
        database[name] = value
    try:
        yield
    finally:
        for name in options:
            del database[name]
        for name, value in before.items():
            database[name] = value


def wants_cuda(device: str | None) -> bool:
    """Say whether `--device`, or else a type option, asks for CUDA; raise if it cannot be had."""
    asker = "--device cuda" if device else cuda_option()
    if device == "cpu" or asker is None:
        return False
    usable_device("cuda", asker, in_petsc=True)
    return True


def converted(matrix: PETSc.Mat) -> PETSc.Mat:
    """Return the matrix in the format that `-mat_type` names: a copy, or else itself."""
    wanted = PETSc.Options().getString("mat_type", "aij")
    if wanted in ("aij", matrix.getType(), matrix.getType()[3:]):
        return matrix
    with refusals_as_one_line(matrix.comm.tompi4py()):
        return matrix.convert(wanted, PETSc.Mat())


@contextlib.contextmanager
def solver_for(matrix: PETSc.Mat) -> Iterator[PETSc.KSP]:
    """Yield a KSP configured from the options database, and destroy it afterwards."""
    ksp = PETSc.KSP().create(matrix.comm)
    try:
        with refusals_as_one_line(matrix.comm.tompi4py()):
            ksp.setOperators(matrix)
            # Or -ksp_diagonal_scale would change the matrix that the answer is checked against.
            with setting({"ksp_diagonal_scale_fix": "true"}):
                ksp.setFromOptions()
            yield ksp
    except ValueError:  # On every rank, unlike any other error.
        ksp.destroy()
        raise
    ksp.destroy()


def row_scaling_of(matrix: PETSc.Mat) -> RowScaling:
    """Return the scaling that makes the largest entry in each row of an AIJ matrix 1."""
    sizes = matrix.createVecLeft()
    libpetsc.call("MatGetRowMaxAbs", matrix, sizes, None)
    return RowScaling(matrix, sizes)


@contextlib.contextmanager
def operator_for(equations: Equations) -> Iterator[PETSc.Mat]:
    """Yield the matrix for a solver: scaled as `equations` say, in the format of `-mat_type`."""
    with contextlib.ExitStack() as copies:
        matrix = equations.matrix
        if equations.is_scaled:
            matrix = copies.enter_context(_freed(matrix.copy()))
            matrix.diagonalScale(equations.row_factors)
            matrix.setOption(PETSc.Mat.Option.SYMMETRIC, False)
        if (operator := converted(matrix)) is not matrix:
            copies.close()
            copies.enter_context(_freed(operator))
        yield operator


@contextlib.contextmanager
def _freed(matrix: PETSc.Mat) -> Iterator[PETSc.Mat]:
    try:
        yield matrix
    except ValueError:  # On every rank, unlike any other error.
        matrix.destroy()
        raise
    matrix.destroy()


def solve(matrix: PETSc.Mat, rhs: PETSc.Vec, solution: PETSc.Vec) -> Outcome:
    """Solve under the options database and the command's defaults, with scaled rows if it helps."""
    scaling, outcomes = row_scaling_of(matrix), []
    for is_scaled in scaling.attempts():
        equations = Equations(matrix, scaling.factors, is_scaled)
        with (
            setting(default_options(even_rows=is_scaled or scaling.is_even)),
            operator_for(equations) as operator,
            solver_for(operator) as ksp,
        ):
            outcomes.append(timed_solve(ksp, rhs, solution, equations))
        if outcomes[-1].converged:
            break
    scaling.destroy()
    return outcomes[-1] if outcomes[-1].converged else outcomes[0]


def timed_solve(
    ksp: PETSc.KSP, rhs: PETSc.Vec, solution: PETSc.Vec, equations: Equations | None = None
) -> Outcome:
    """Set up, and solve into `solution`. By default the equations are the KSP's own."""
    comm, matrix = ksp.comm.tompi4py(), ksp.getOperators()[0]
    equations = equations or Equations(matrix, row_scaling_of(matrix).factors, is_scaled=False)
    comm.Barrier()
    start = time.perf_counter()
    ksp.setUp()
    ksp.getPC().setUpOnBlocks()
    set_up = time.perf_counter()
    with abandoned_on_error(ksp):
        verdict = checked_solve(ksp, equations, rhs, solution)
    end = time.perf_counter()

    pc = ksp.getPC()
    return Outcome(
        converged=verdict.converged,
        reason=verdict.reason,
        iterations=verdict.iterations,
        relative_residual=verdict.plain if math.isfinite(verdict.plain) else None,
        scaled_residual=verdict.scaled if math.isfinite(verdict.scaled) else None,
        tolerance=verdict.tolerance,
        rows_scaled=equations.is_scaled,
        ksp_type=ksp.getType(),
        pc_type=pc.getPythonType() if pc.getType() == "python" else pc.getType(),
        setup_seconds=comm.allreduce(set_up - start, MPI.MAX),
        solve_seconds=comm.allreduce(end - set_up, MPI.MAX),
    )
