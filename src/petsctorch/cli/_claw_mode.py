"""Choose between whole arrays on rank 0 and each rank's own, by what a script imports."""

import ast
import contextlib
import os
import site
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from petsctorch.bench._launch import leave_job
from petsctorch.runtime import solo
from petsctorch.runtime.launcher import launcher_rank, ranks_in_job, require_matching_launcher
from petsctorch.runtime.output import say_on_stderr

PETCLAW, OURS = "clawpack.petclaw", "petsctorch.claw"
_FOR_ALL_RANKS = (PETCLAW, OURS, "petsc4py", "mpi4py")
_CATCHING = {"ImportError", "ModuleNotFoundError", "Exception"}


class Mode:
    """Which ranks run the script. `choice` is "whole", "local", or None to go by its imports."""

    def __init__(self, script: str, choice: str | None) -> None:
        self._script, self._choice = os.path.abspath(script), choice
        # The packages for all ranks that the script imports, as far as is known.
        self.packages = _among(_sure_imports(Path(script), Path(script).resolve().parent, set()))
        self._owes_notice = choice is None and launcher_rank() == 0 and ranks_in_job() > 1
        self._process = os.getpid()

    @property
    def is_petclaws(self) -> bool:
        """Whether the script's parallel classes are PetClaw's, so that it means serial ones."""
        return PETCLAW in self.packages and OURS not in self.packages

    def start(self) -> bool:
        """Say whether this rank is to run the script. A worker returns once it is free to."""
        if self._choice == "local" or (self.packages and self._choice is None):
            return True
        comm = None
        if launcher_rank() is not None:
            from mpi4py import MPI

            from petsctorch.runtime.together import abort_on_uncaught_exception

            require_matching_launcher(MPI.COMM_WORLD.size)
            comm = MPI.COMM_WORLD.Dup()
            os.register_at_fork(before=_start_what_a_fork_cannot)
            if comm.rank:
                abort_on_uncaught_exception()
                if not solo.obey(comm):
                    return False
        is_late = comm is not None and comm.rank > 0
        alone = solo.Solo(None if is_late else comm, is_late=is_late)
        if not is_late:
            # Those that stay only inform, and a script may read them.
            alone.on_rejoining.enter_context(outside_the_job(but=("OMPI_COMM_WORLD_",)))
        if self._choice == "whole":
            alone.settle()
        return True

    def finish(self, code: int) -> None:
        """End the job if this rank's script has stopped short of where rank 0 waits for it."""
        if solo.current is not None and solo.current.is_late:
            from petsctorch.runtime.together import abort_job

            solo.current.rejoin()
            say_on_stderr(
                f"petsctorch claw: rank {launcher_rank()} has left the script before the point "
                "from which rank 0 needs all ranks; --local starts them together"
            )
            abort_job(code or 1)

    def notice_import(self, names: Collection[str], importer: Mapping[str, Any], line: int) -> None:
        """Prepare for the import of some modules, by the module with these globals."""
        file = importer.get("__file__") or ""
        packages = _among(names)
        if "petsc4py" in packages:
            self._refuse_to_start_petsc_in_a_fork()
        if is_library(importer):
            packages = set()
        elif file != self._script and _is_installed(file):
            packages &= {PETCLAW, OURS}  # A library's use of MPI says nothing of the script's.
        elif packages == {"mpi4py"} and _can_do_without(file, line):
            packages = set()
        self.packages |= packages
        alone = solo.current
        if alone is not None and packages and not alone.is_settled:
            alone.rejoin()
        elif alone is not None:
            if packages and self._choice is None:
                alone.say_once(
                    f"petsctorch claw: {min(packages)} is imported after the first Domain, so it "
                    "sees rank 0 alone; import it earlier or pass --local to run on all ranks"
                )
            if "petsc4py" in _among(names):
                alone.start_petsc()

    def _refuse_to_start_petsc_in_a_fork(self) -> None:
        is_started = "petsc4py.PETSc" in sys.modules
        if os.getpid() != self._process and not is_started and ranks_in_job() > 1:
            raise RuntimeError(
                "a forked process, as of a multiprocessing.Pool, cannot start PETSc, which takes "
                "all ranks: import PyClaw before the fork"
            )

    def notice_serial_domain(self) -> None:
        """Tell a script that asks for serial PyClaw's Domain if it gets only a rank's cells."""
        if self._owes_notice and self.packages and not {PETCLAW, OURS} & self.packages:
            self._owes_notice = False
            if solo.current is None:
                say_on_stderr(
                    f"petsctorch claw: the script imports {min(self.packages)}, so each rank runs "
                    "it and sees only its own cells; --whole runs it once, on whole arrays"
                )


def _start_what_a_fork_cannot() -> None:
    """Prepare for a child that is the first to import PyClaw, and has no way to the other ranks."""
    if solo.current is not None:
        solo.current.start_petsc()
        from mpi4py import MPI

        from petsctorch.grid.communicators import channels_of

        channels_of(MPI.COMM_SELF)


def is_library(importer: Mapping[str, Any]) -> bool:
    """Say whether the module with these globals is Clawpack's or ours, and no script."""
    name = importer.get("__name__") or "clawpack"
    # The examples are scripts too.
    is_script = name.startswith("clawpack.pyclaw.examples")
    return name.partition(".")[0] in ("clawpack", "petsctorch") and not is_script


@contextlib.contextmanager
def outside_the_job(but: tuple[str, ...] = ()) -> Iterator[None]:
    """Hide the launcher, so that a process started meanwhile does not take itself for this rank."""
    environment = dict(os.environ)
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    leave_job()
    os.environ.update({name: text for name, text in environment.items() if name.startswith(but)})
    hidden = {name: value for name, value in environment.items() if name not in os.environ}
    yield
    os.environ.update(hidden)
    if cores:
        os.sched_setaffinity(0, cores)


def _among(names: Iterable[str]) -> set[str]:
    return {
        package
        for name in names
        for package in _FOR_ALL_RANKS
        if f"{name}.".startswith(f"{package}.")
    }


def _parsed(path: str | Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):  # Running the script reports these.
        return ast.Module([], [])


def _sure_imports(file: Path, folder: Path, seen: set[Path]) -> Iterator[str]:
    """Yield what a file imports on no condition, itself or through the modules in a folder."""
    seen.add(file)
    for statement in _parsed(file).body:
        for name in _imported_by(statement):
            yield name
            stem = folder / name.partition(".")[0]
            for beside in {stem.with_suffix(".py"), stem / "__init__.py"} - seen:
                yield from _sure_imports(beside, folder, seen)


def _imported_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        return [f"{statement.module}.{alias.name}" for alias in statement.names]
    return []


def _is_installed(file: str) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return not file or any(map(Path(file).is_relative_to, folders))


def _can_do_without(file: str, line: int) -> bool:
    """Say whether the import on this line may fail, as only in a script that can run alone."""
    return any(
        isinstance(node, ast.Try)
        and node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0)
        and any(map(_catches_missing_module, node.handlers))
        for node in ast.walk(_parsed(file))
    )


def _catches_missing_module(handler: ast.ExceptHandler) -> bool:
    caught = {getattr(node, "id", None) for node in ast.walk(handler.type or ast.Name("Exception"))}
    return bool(caught & _CATCHING) and not isinstance(handler.body[-1], ast.Raise)
