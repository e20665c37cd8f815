"""Parse a command line that mixes a command's own flags with PETSc's options."""

import argparse
import contextlib
import io
import re

from petsctorch.runtime.launcher import launcher_rank, require_matching_launcher

# One dash and a word, as PETSc spells its options. A negative number is a value.
_PETSC_OPTION = re.compile(r"-(?!(inf|nan)$)[A-Za-z]\w+", re.IGNORECASE)


def _is_value(word: str) -> bool:
    return not (word.startswith("--") or word == "-h" or _PETSC_OPTION.fullmatch(word))


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the command's own arguments, and PETSc's options with their values."""
    own: list[str] = []
    petsc: list[str] = []
    takes_value = False
    for word in argv:
        is_option = bool(_PETSC_OPTION.fullmatch(word))
        (petsc if is_option or (takes_value and _is_value(word)) else own).append(word)
        takes_value = is_option
    return parse_on_all_ranks(parser, own), petsc


def parse_on_all_ranks(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parse `argv`. Only rank 0 prints help or a usage error, and all ranks exit."""
    if not launcher_rank():
        return parser.parse_args(argv)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            return parser.parse_args(argv)
        except SystemExit:
            # A failure here would have mpiexec end rank 0 before it has printed the reason.
            raise SystemExit(0) from None


def start_petsc(options: list[str]) -> None:
    """Initialise PETSc and MPI. Call it before importing any module that uses PETSc."""
    import petsc4py

    # PETSc's handler would turn a closed pipe or a scheduler's signal into a crash report.
    petsc4py.init(["petsctorch", "-no_signal_handler", *options])
    from mpi4py import MPI

    require_matching_launcher(MPI.COMM_WORLD.size)
