"""Solve one system under a set of PETSc options, and measure what that took. All collective."""

import contextlib
import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.runtime.device import cuda_option, usable_device
from petsctorch.runtime.together import failing_together
from petsctorch.solvers.database import reason_name

Options = Mapping[str, str]

_SECONDS_TO_MEET = 10


@dataclass(frozen=True)
class Outcome:
    """A finished solve. `relative_residual` is |b - Ax| / |b|, or None if that is not finite."""

    converged: bool
    reason: str
    iterations: int
    relative_residual: float | None
    tolerance: float
    ksp_type: str
    pc_type: str
    setup_seconds: float
    solve_seconds: float


def krylov_defaults() -> dict[str, str]:
    """Return the Krylov options that the user has left open."""
    database = PETSc.Options()
    defaults = {"ksp_rtol": "1e-8"}
    # GMRES then stops on the true residual. Not every other method can take the right side.
    if not any(map(database.hasName, ("ksp_type", "ksp_norm_type"))):
        defaults["ksp_pc_side"] = "right"
    return {name: value for name, value in defaults.items() if not database.hasName(name)}


def python_pc(name: str) -> dict[str, str]:
    """Return the options that select one of petsctorch's preconditioners."""
    return {"pc_type": "python", "pc_python_type": f"petsctorch.{name}"}


def default_options() -> dict[str, str]:
    """Return the options that `petsctorch solve` uses unless the user gives others."""
    database = PETSc.Options()
    chosen = database.getString("pc_type", "python")
    pc = python_pc("BlockJacobi") if chosen == "python" else {}
    return krylov_defaults() | {name: pc[name] for name in pc if not database.hasName(name)}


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


@contextlib.contextmanager
def refusals_as_one_line(comm: MPI.Intracomm) -> Iterator[None]:
    """Turn PETSc's refusal of an option into the same ValueError on every rank.

    The body is collective, so an error on some ranks alone leaves the others waiting in it. Then
    nobody comes to the meeting, and the error is raised as it is, for the caller to end the job.
    """
    meeting = comm.Dup()
    try:
        yield
    except PETSc.Error as error:
        arrived, deadline = meeting.Ibarrier(), time.monotonic() + _SECONDS_TO_MEET
        while not arrived.Test():
            if time.monotonic() > deadline:
                raise
            time.sleep(0.001)
        meeting.Free()
        with failing_together(comm):
            raise ValueError(_cause(error)) from None
    meeting.Free()


def _cause(error: PETSc.Error) -> str:
    if error.__cause__ is not None:
        return str(error.__cause__)
    lines = [re.sub(r"^\[ *\d+\] ", "", line) for line in str(error).splitlines()[1:]]
    words = [line for line in lines if not re.search(r"\(\) at |https?://", line)]
    return "PETSc: " + (" ".join(words[-1].split()) if words else f"error {error.ierr}")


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
            ksp.setFromOptions()
            yield ksp
    except ValueError:  # On every rank, unlike any other error.
        ksp.destroy()
        raise
    ksp.destroy()


def timed_solve(ksp: PETSc.KSP, rhs: PETSc.Vec, solution: PETSc.Vec) -> Outcome:
    """Set up, solve into `solution`, and check PETSc's verdict against the true residual."""
    comm = ksp.comm.tompi4py()
    solution.zeroEntries()
    comm.Barrier()
    start = time.perf_counter()
    ksp.setUp()
    ksp.getPC().setUpOnBlocks()
    set_up = time.perf_counter()
    ksp.solve(rhs, solution)
    end = time.perf_counter()

    residual = rhs.duplicate()
    ksp.getOperators()[0].mult(solution, residual)
    residual.axpy(-1.0, rhs)
    scale = rhs.norm() or 1.0
    relative = residual.norm() / scale
    residual.destroy()

    rtol, atol, _, _ = ksp.getTolerances()
    tolerance = max(rtol, atol / scale)
    code = ksp.getConvergedReason()
    reason = reason_name(PETSc.KSP.ConvergedReason, code)
    # `preonly` always reports success, and a preconditioned norm can be far from the true one.
    believable = relative <= max(tolerance, math.sqrt(tolerance))
    if code > 0 and not believable:
        reason = "DIVERGED_TRUE_RESIDUAL"
    pc = ksp.getPC()
    return Outcome(
        converged=bool(code > 0 and believable),
        reason=reason,
        iterations=ksp.getIterationNumber(),
        relative_residual=float(relative) if math.isfinite(relative) else None,
        tolerance=float(tolerance),
        ksp_type=ksp.getType(),
        pc_type=pc.getPythonType() if pc.getType() == "python" else pc.getType(),
        setup_seconds=comm.allreduce(set_up - start, MPI.MAX),
        solve_seconds=comm.allreduce(end - set_up, MPI.MAX),
    )
