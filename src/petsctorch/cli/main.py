"""Pick the command, and turn expected failures into one line."""

import argparse
import importlib
import sys
import traceback
from importlib.metadata import version

from petsctorch._extras import naming_missing_extra
from petsctorch.runtime.launcher import WrongLauncherError, abort_before_mpi, launcher_rank
from petsctorch.runtime.output import say_on_stderr

# Each is a module of this package with `main(argv) -> int`, imported only when it runs.
_COMMANDS = {
    "run": "run a built-in simulation",
    "solve": "solve a linear system from a file",
    "claw": "run a PyClaw script in parallel, unedited",
    "memory": "report a script's memory per rank",
    "doctor": "describe the installation and name its faults",
    "bench": "measure petsctorch beside the best alternative",
}

# What bad input or a lacking machine raises. Any other error is a fault and keeps its traceback.
_LACKING = (OSError, ModuleNotFoundError, MemoryError, NotImplementedError)
_EXPECTED = (ValueError, ArithmeticError, WrongLauncherError, *_LACKING)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="petsctorch",
        usage="petsctorch [--version] COMMAND [ARGUMENT ...]",
        epilog="commands:\n" + "\n".join(f"  {name:8}{job}" for name, job in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("petsctorch"))
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of those below")
    return parser


def main() -> int:
    """Run the program on `sys.argv` and return its exit code."""
    argv = sys.argv[1:]
    command = argv[0] if argv and argv[0] in _COMMANDS else _parser().parse_args(argv[:1]).command
    try:
        with naming_missing_extra():
            return importlib.import_module(f"petsctorch.cli.{command}").main(argv[1:])
    except Exception as error:
        _report(command, error)
        return 1


def _message(command: str, error: BaseException) -> str:
    if isinstance(error, _EXPECTED):
        return f"petsctorch {command}: error: {error}"
    if _is_petscs(error) and error.__cause__ is None:
        # A refused option, as a rule. Its last line is the cause, below the C call stack.
        cause = str(error).splitlines()[-1].partition("] ")[2] or error
        return f"petsctorch {command}: error: PETSc: {cause}"
    return "".join(traceback.format_exception(error)).rstrip()


def _is_petscs(error: BaseException) -> bool:
    return type(error).__module__ == "petsc4py.PETSc"


def _report(command: str, error: BaseException) -> None:
    """Print the error, once if all ranks have it, and see that no rank is left waiting."""
    if _is_petscs(error) and isinstance(error.__cause__, _EXPECTED):
        error = error.__cause__  # It passed through PETSc from a preconditioner.
    message = _message(command, error)
    if "petsctorch.runtime.together" not in sys.modules:  # Importing it would start MPI.
        say_on_stderr(message)
        abort_before_mpi()
        return
    from petsctorch.runtime import leaving, together

    everywhere = together.raised_everywhere(error) or leaving.all_leave_with(message)
    if not (everywhere and launcher_rank()):
        say_on_stderr(message)
    if not everywhere:
        together.abort_job()
