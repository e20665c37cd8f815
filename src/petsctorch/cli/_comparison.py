"""Try petsctorch's preconditioners and PETSc's own on one system. All collective."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from petsc4py import PETSc

from petsctorch.cli import _trial as trial
from petsctorch.memory import probes
from petsctorch.solvers.true_residual import Equations

# A candidate is stopped once it has taken this many times the best time so far.
_PATIENCE = 10
_LEAST_SECONDS = 1.0
# One pause of a busy machine during the warm-up must not cut a good candidate short.
_LEAST_ITERATIONS = 200
_WARM_UP_ITERATIONS = 3
_SMALLEST_LOW_RANK_BLOCK = 8


@dataclass(frozen=True)
class Candidate:
    """One preconditioner's result, or the `error` that kept it from running."""

    name: str
    options: dict[str, str]
    outcome: trial.Outcome | None = None
    memory: int | None = None
    error: str | None = None

    @property
    def seconds(self) -> float:
        """Set-up plus solve; infinite without convergence."""
        if self.outcome is None or not self.outcome.converged:
            return math.inf
        return self.outcome.setup_seconds + self.outcome.solve_seconds


def _candidates(matrix: PETSc.Mat) -> dict[str, dict[str, str]]:
    """List the likely winners first, so that they set the time limit for the rest."""
    block_size = matrix.getBlockSize()
    ilu = {"pc_type": "ilu" if matrix.comm.size == 1 else "bjacobi"}
    found = {"Multigrid": trial.python_pc("Multigrid"), "ilu": ilu}
    if block_size > 1:
        found["ilu on BAIJ"] = ilu | {"mat_type": "baij"}
    found["gamg"] = {"pc_type": "gamg"}
    if PETSc.Sys.hasExternalPackage("hypre"):
        found["hypre"] = {"pc_type": "hypre"}
    for name in ("BlockILU", "BlockJacobi"):
        found[name] = trial.python_pc(name)
        found[f"{name}, adaptive"] = found[name] | {"pc_torch_precision": "adaptive"}
    found["Line"] = trial.python_pc("Line")
    if block_size >= _SMALLEST_LOW_RANK_BLOCK:
        found["LowRank"] = trial.python_pc("LowRank")
    for name in ("sor", *["pbjacobi"] * (block_size > 1), "jacobi"):
        found[name] = {"pc_type": name}

    database = PETSc.Options()
    if database.hasName("pc_type") or database.hasName("pc_python_type"):
        return {"as given": trial.default_options(even_rows=False)} | found
    return found


def compare(matrix: PETSc.Mat, rhs: PETSc.Vec, best_solution: PETSc.Vec) -> Iterator[Candidate]:
    """Yield each candidate as it finishes, and leave the fastest one's answer in the last Vec."""
    scaling, solution = trial.row_scaling_of(matrix), rhs.duplicate()
    best = math.inf
    for name, own in _candidates(matrix).items():
        with trial.setting(own):
            equations = Equations(matrix, scaling.factors, scaling.attempts()[0])
        options = own | _krylov_options(even_rows=equations.is_scaled or scaling.is_even)
        try:
            with trial.setting(options), trial.operator_for(equations) as operator:
                outcome, memory = _measure(operator, equations, rhs, solution, best)
            candidate = Candidate(name, options, outcome, memory)
        except ValueError as error:
            candidate = Candidate(name, options, error=str(error))
        if candidate.seconds < best:
            best = candidate.seconds
            solution.copy(best_solution)
        yield candidate
    solution.destroy()
    scaling.destroy()


def _krylov_options(*, even_rows: bool) -> dict[str, str]:
    options, database = trial.krylov_defaults(even_rows=even_rows), PETSc.Options()
    # One Krylov method may stop on a norm that each preconditioner scales differently.
    takes_true_norm = database.getString("ksp_type", "") in ("cg", "gmres", "bcgs", "richardson")
    is_open = not any(map(database.hasName, ("ksp_norm_type", "ksp_pc_side")))
    if takes_true_norm and is_open and even_rows:
        options["ksp_norm_type"] = "unpreconditioned"
    return options


def _measure(
    matrix: PETSc.Mat,
    equations: Equations,
    rhs: PETSc.Vec,
    solution: PETSc.Vec,
    best_seconds: float,
) -> tuple[trial.Outcome, int | None]:
    comm = matrix.comm.tompi4py()
    # Untimed, since the first use of a preconditioner imports and compiles.
    with trial.solver_for(matrix) as ksp:
        allowed = ksp.max_it
        ksp.setTolerances(max_it=min(allowed, _WARM_UP_ITERATIONS))
        trial.timed_solve(ksp, rhs, solution, equations)
        warm = trial.timed_solve(ksp, rhs, solution, equations)
    if math.isfinite(best_seconds):
        per_iteration = warm.solve_seconds / (warm.iterations + 1)
        patience = max(_LEAST_SECONDS, _PATIENCE * best_seconds)
        allowed = min(allowed, max(_LEAST_ITERATIONS, math.ceil(patience / per_iteration)))

    # A copy has none of what the warm-up cached on the matrix, such as inverted blocks.
    fresh = matrix.duplicate(copy=True)
    before = probes.live_heap()
    with trial.solver_for(fresh) as ksp:
        ksp.setTolerances(max_it=allowed)
        outcome = trial.timed_solve(ksp, rhs, solution, equations)
        # Changing the method frees its Krylov vectors and keeps the preconditioner.
        ksp.setType("preonly")
        after = probes.live_heap()
    fresh.destroy()
    if before is None or after is None:
        return outcome, None
    return outcome, comm.allreduce(max(0, after - before))
