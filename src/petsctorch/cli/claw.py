"""`petsctorch claw`: run a PyClaw or PetClaw script in parallel, unedited."""

import argparse
import importlib.util

from petsctorch.cli._claw_imports import redirect_imports
from petsctorch.cli.petsc_options import parse
from petsctorch.runtime.script import run_script


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="petsctorch claw",
        description="Run a script with petsctorch.claw in place of clawpack.pyclaw and "
        "clawpack.petclaw. Start it with mpiexec -n RANKS.",
    )
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("arguments", nargs="*", metavar="ARGS", default=[], help="for the script")
    # All that follows the script is its own, flags included.
    arguments, _ = parse(parser, argv[:1])
    for package in ("clawpack", "petsc4py", "mpi4py"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(name=package)
    redirect_imports()
    return run_script(arguments.script, argv[1:])
