"""`petsctorch solve`: try preconditioners on a linear system from a file."""

import argparse
import dataclasses
import json
import math
import os
import shlex
from typing import TYPE_CHECKING, Any, TextIO

from petsctorch.cli.petsc_options import parse, start_petsc
from petsctorch.cli.reserved_stdout import reserved_stdout
from petsctorch.memory.units import format_size
from petsctorch.runtime.atomic import require_writable
from petsctorch.runtime.output import say_on_stderr

if TYPE_CHECKING:
    from petsctorch.cli._comparison import Candidate
    from petsctorch.cli._trial import Outcome


def _block_size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="petsctorch solve",
        description="Solve Ax = b, by default with GMRES and petsctorch.BlockJacobi to a relative "
        "residual of 1e-8. PETSc options, such as -ksp_type cg, may follow and override that.",
        epilog="Every rank reads all of a Matrix Market or .npz file, so those may hold up to 100 "
        "million entries. Of a PETSc binary file, which may be larger, each reads its own rows.",
    )
    add = parser.add_argument
    add("matrix", metavar="MATRIX", help="Matrix Market (or .mtx.gz), PETSc binary, .npz or .npy")
    add("--rhs", metavar="FILE", help=".npy, Matrix Market or PETSc binary (default: all ones)")
    add("--block-size", metavar="N", type=_block_size, help="default: the file's own, or 1")
    add("--output", metavar="FILE", help="save the solution: .npy, .mtx, or .bin for PETSc binary")
    add("--compare", action="store_true", help="time petsctorch's preconditioners and PETSc's")
    add("--device", choices=("cpu", "cuda"), help="cuda keeps the solve on each rank's GPU")
    add("--json", action="store_true", help="print JSON alone on standard output")
    return parser


def main(argv: list[str]) -> int:
    arguments, petsc_options = parse(_parser(), argv)
    with reserved_stdout(arguments.json) as out:
        start_petsc(petsc_options)
        return _solve(arguments, petsc_options, out)


def _check_output(arguments: argparse.Namespace) -> None:
    from petsctorch.io.formats import vector_writer

    vector_writer(arguments.output)
    require_writable(arguments.output)
    for source in filter(None, (arguments.matrix, arguments.rhs)):
        if os.path.realpath(source) == os.path.realpath(arguments.output):
            raise ValueError(f"{arguments.output}: the solution would overwrite this input")


def _solve(arguments: argparse.Namespace, petsc_options: list[str], out: TextIO) -> int:
    from petsctorch.cli import _trial as trial
    from petsctorch.io import linear_system
    from petsctorch.runtime.together import failing_together, mpi_comm

    comm = mpi_comm()
    with failing_together(comm):
        if arguments.output is not None and comm.rank == 0:
            _check_output(arguments)
        on_gpu = trial.wants_cuda(arguments.device)
    matrix = linear_system.load_matrix(arguments.matrix, comm, block_size=arguments.block_size)
    if on_gpu:
        matrix.convert("aijcusparse")  # In place. Its Vecs are then CUDA Vecs.
    solution = matrix.createVecRight()
    if arguments.rhs:
        rhs = linear_system.load_vector(arguments.rhs, matrix)
    else:
        rhs = matrix.createVecLeft()
        rhs.set(1.0)
    system = {
        "matrix": arguments.matrix,
        "rows": matrix.getSize()[0],
        "nonzeros": int(matrix.getInfo()["nz_used"]),
        "block_size": matrix.getBlockSize(),
        "ranks": comm.size,
    }

    result: dict[str, Any] = {}
    if arguments.compare:
        candidates = _compare(matrix, rhs, solution, speak=comm.rank == 0)
        outcome = candidates[0].outcome
        if outcome is None:
            with failing_together(comm):
                raise ValueError(candidates[0].error)
        result["comparison"] = [_as_json(candidate, petsc_options) for candidate in candidates]
    else:
        outcome = trial.solve(matrix, rhs, solution)
    if arguments.output and outcome.converged:
        linear_system.save_vector(arguments.output, solution)

    if comm.rank == 0:
        if arguments.json:
            _warn(outcome, arguments)
            everything = {"version": 1} | dataclasses.asdict(outcome) | system | result
            print(json.dumps(everything, indent=1), file=out)
        else:
            print(_describe_system(**system), file=out)
            if arguments.compare:
                _print_comparison(candidates, petsc_options, out)
            else:
                print(_describe(outcome), file=out)
        out.flush()
        if not arguments.json:
            _warn(outcome, arguments)
    # mpiexec ends the job at the first non-zero exit, perhaps before rank 0 has printed.
    comm.Barrier()
    return 0 if outcome.converged else 1


def _describe_system(matrix: str, rows: int, nonzeros: int, block_size: int, ranks: int) -> str:
    return (
        f"{matrix}: {rows:,} rows, {nonzeros:,} nonzeros, block size {block_size}, "
        f"on {ranks} rank{'s' * (ranks > 1)}"
    )


def _residual(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.2e}"


def _describe(outcome: "Outcome") -> str:
    verdict = "converged in" if outcome.converged else "did not converge after"
    return (
        f"{outcome.ksp_type} with {outcome.pc_type} {verdict} {outcome.iterations} "
        f"iteration{'s' * (outcome.iterations != 1)} ({outcome.reason})\n"
        f"true relative residual: {_residual(outcome.relative_residual)}; "
        f"with rows of one size: {_residual(outcome.scaled_residual)}\n"
        f"set-up {outcome.setup_seconds:.3g} s, solve {outcome.solve_seconds:.3g} s"
    )


def _warn(outcome: "Outcome", arguments: argparse.Namespace) -> None:
    note = None
    if not outcome.converged:
        from petsctorch.solvers.advice import what_to_try

        tried = [(outcome.ksp_type, outcome.pc_type)]
        advice = what_to_try(outcome.reason, tried, has_grid=False)
        advice += "" if arguments.compare else " --compare tries many preconditioners at once."
        unsaved = f", so {arguments.output} was not written" if arguments.output else ""
        note = f"{arguments.matrix}: no convergence ({outcome.reason}){unsaved}. {advice}"
    elif (outcome.scaled_residual or 0) > 100 * outcome.tolerance:
        note = (
            f"the true residual is above the tolerance of {outcome.tolerance:.2g}: rounding allows "
            "no less, or the method, like preonly, aims at none"
        )
    if note:
        say_on_stderr(f"petsctorch solve: {note}")


def _compare(matrix: Any, rhs: Any, solution: Any, *, speak: bool) -> list["Candidate"]:
    """Return the candidates with the fastest first, and those that could not run last."""
    from petsctorch.cli._comparison import compare

    candidates = []
    for candidate in compare(matrix, rhs, solution):
        candidates.append(candidate)
        if speak:
            say_on_stderr(f"tried {candidate.name}")

    def standing(candidate: "Candidate") -> tuple[float, bool, float]:
        residual = candidate.outcome.scaled_residual if candidate.outcome else None
        return candidate.seconds, candidate.outcome is None, residual or math.inf

    return sorted(candidates, key=standing)


def _to_paste(candidate: "Candidate", given: list[str]) -> str:
    """Join the user's options and the candidate's, which replace any of the same name."""
    kept, replaced = [], False
    for word in given:
        if word.startswith("-") and word[1:2].isalpha():
            replaced = word[1:] in candidate.options
        if not replaced:
            kept.append(word)
    own = [word for name, value in candidate.options.items() for word in (f"-{name}", value)]
    return shlex.join(own + kept)


def _as_json(candidate: "Candidate", given: list[str]) -> dict[str, Any]:
    outcome = dataclasses.asdict(candidate.outcome) if candidate.outcome else {"converged": False}
    return {
        "name": candidate.name,
        "options": _to_paste(candidate, given),
        **outcome,
        "memory": candidate.memory,
        "error": candidate.error,
    }


def _print_comparison(candidates: list["Candidate"], given: list[str], out: TextIO) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("preconditioner", box=None, pad_edge=False)
    for heading in ("iterations", "set-up s", "solve s", "total s", "memory", "residual"):
        table.add_column(heading, justify="right")
    notes = []
    for candidate in candidates:
        outcome = candidate.outcome
        if outcome is None:
            notes.append(f"{candidate.name} did not run: {candidate.error}")
            continue
        table.add_row(
            candidate.name,
            str(outcome.iterations),
            f"{outcome.setup_seconds:.4f}",
            f"{outcome.solve_seconds:.4f}",
            f"{candidate.seconds:.4f}" if outcome.converged else "-",
            format_size(candidate.memory),
            _residual(outcome.scaled_residual),
        )
        if not outcome.converged:
            notes.append(f"{candidate.name} was stopped or failed: {outcome.reason}")
    # No styles: under mpiexec a rank sees a terminal even if the job's output goes to a file.
    Console(file=out, markup=False, color_system=None, emoji=False, width=100).print(table)
    if (fastest := candidates[0].outcome) and fastest.converged:
        if fastest.rows_scaled:
            notes.append(
                "Divide each equation by its largest entry in your program, as was done here."
            )
        notes.append(f"Fastest: {_to_paste(candidates[0], given)}")
    print("", *notes, sep="\n", file=out)
