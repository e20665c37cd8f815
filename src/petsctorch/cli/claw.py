"""`petsctorch claw`: run a PyClaw or PetClaw script in parallel, unedited."""

import argparse
import contextlib
import importlib.util
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from petsctorch.cli._claw_imports import redirect_imports
from petsctorch.cli._claw_mode import Mode, outside_the_job
from petsctorch.cli.petsc_options import parse
from petsctorch.runtime.device import require_cuda
from petsctorch.runtime.launcher import launcher_rank, ranks_in_job
from petsctorch.runtime.script import read_script, run_script

# The run on one rank that `--check` starts saves its first steps in this folder.
_RECORD = "--record="
_WITH_VALUE = ("--kernels", "--device")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="petsctorch claw",
        description="Run a script with petsctorch.claw in place of clawpack.pyclaw and "
        "clawpack.petclaw. Start it with mpiexec -n RANKS.",
        epilog="A script that imports PetClaw, petsctorch.claw, mpi4py or petsc4py runs as with "
        "--local, and any other as with --whole.",
        allow_abbrev=False,
    )
    modes = parser.add_mutually_exclusive_group()
    for mode, meaning in (
        ("whole", "rank 0 runs the script on whole arrays, and the others share its steps"),
        ("local", "every rank runs the script, on its own cells"),
    ):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=meaning)
    parser.add_argument(
        "--check", action="store_true", help="compare the set-up and first steps with one rank's"
    )
    parser.add_argument(
        "--kernels",
        choices=("fortran", "torch"),
        help="torch compiles the step, where it can compute what the Fortran does",
    )
    parser.add_argument(
        "--device", type=_device, default="cpu", help="cuda or cuda:N runs torch kernels on a GPU"
    )
    parser.add_argument(_RECORD[:-1], type=Path, help=argparse.SUPPRESS)
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("arguments", nargs="*", metavar="ARGS", default=[], help="for the script")
    return parser


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, not {text!r}")
    return text.lower()


def _count_own(argv: list[str]) -> int:
    """Return how many words are ours. All that follows the script is its own, flags included."""
    for at, (before, word) in enumerate(itertools.pairwise(["", *argv])):
        if not word.startswith("-") and before not in _WITH_VALUE:
            return at + 1
    return len(argv)


def main(argv: list[str]) -> int:
    own = _count_own(argv)
    arguments, _ = parse(_parser(), argv[:own])
    if arguments.kernels == "fortran" and arguments.device != "cpu":
        raise ValueError(f"--device {arguments.device} needs --kernels torch, not fortran")
    for package in ("clawpack", "petsc4py", "mpi4py"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(name=package)
    with _ahead_of_other_ranks():
        # A solver checks on its own rank too.
        if arguments.device != "cpu" and not launcher_rank():
            require_cuda(f"--device {arguments.device}", in_petsc=False)
        read_script(arguments.script)  # Without it, a rank would choose another mode than the rest.

    with contextlib.ExitStack() as stack:
        folder = arguments.record
        checks: list[Any] = []
        if arguments.check and not launcher_rank():
            words = [word for word in argv[:own] if word != "--check"] + argv[own:]
            with _ahead_of_other_ranks():
                folder = stack.enter_context(_recorded_on_one_rank(words))

        def prepare(claw: ModuleType) -> None:
            defaults = claw.kernel_choice.defaults
            defaults.uses_torch = arguments.kernels == "torch" or arguments.device != "cpu"
            defaults.device = arguments.device
            if (arguments.check or arguments.record) and not checks:
                checks.append(claw.check.start(folder, is_reference=bool(arguments.record)))

        mode = Mode(arguments.script, arguments.mode)
        if not mode.start():
            return 0
        redirect_imports(mode, prepare)
        code = run_script(arguments.script, argv[own:])
        mode.finish(code)
        if checks and arguments.check and folder and not code and not checks[0].is_done:
            checks[0].conclude()
        return code


@contextlib.contextmanager
def _ahead_of_other_ranks() -> Iterator[None]:
    """Start MPI after an error, and let it end the job, which every rank here is sure to join.

    Open MPI's launcher can crash if a rank exits while the others are in MPI_Init.
    """
    try:
        yield
    except Exception:
        if ranks_in_job() > 1:
            importlib.import_module("petsctorch.runtime.together")
        raise


@contextlib.contextmanager
def _recorded_on_one_rank(words: list[str]) -> Iterator[Path]:
    """Yield the folder in which a process of its own has saved the script's first steps."""
    with tempfile.TemporaryDirectory(prefix="petsctorch-check-") as folder:
        with outside_the_job():
            finished = subprocess.run(
                [sys.executable, "-m", "petsctorch", "claw", f"{_RECORD}{folder}", *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
        if finished.returncode:
            raise ChildProcessError(f"--check: on one rank the script fails:\n{finished.stderr}")
        yield Path(folder)
