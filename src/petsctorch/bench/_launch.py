"""Run part of a benchmark in a process, or on ranks, of its own.

A process that has started MPI cannot safely start `mpiexec`, and one that has run anything
cannot measure its peak memory again.
"""

import contextlib
import dataclasses
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from petsctorch._extras import naming_missing_extra
from petsctorch.bench._refusal import CannotRunHereError
from petsctorch.runtime.launcher import launcher_rank

_TIME_LIMIT_SECONDS = 3600
_JOB_VARIABLES = (
    *("OMPI_", "PMIX_", "PMI_", "PRTE_", "HYDRA_", "HYDI_", "MPI_LOCAL"),
    *("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
_USER_SETTINGS = ("OMPI_ALLOW_", "OMPI_MCA_btl", "PRTE_MCA_rmaps")


def leave_job() -> None:
    """Forget the `mpiexec` that started this process, if one did, so that it can start its own."""
    if launcher_rank() is None:
        return
    for name in list(os.environ):
        if name.startswith(_JOB_VARIABLES) and not name.startswith(_USER_SETTINGS):
            del os.environ[name]
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


def mpiexec(ranks: int) -> list[str]:
    """Return the words that start a command on `ranks` ranks."""
    if not shutil.which("mpiexec"):
        raise CannotRunHereError("it needs petsctorch[petsc], and an mpiexec on the PATH")
    return ["mpiexec", "-n", str(ranks)]


def in_new_process(module: str, function: str, *, ranks: int = 0, **arguments: Any) -> Any:
    """Return `module.function(**arguments)` from a new process, or from rank 0 of `ranks`.

    Arguments and result travel as JSON, dataclasses as dictionaries. Raises CannotRunHereError if
    this installation cannot run it.
    """
    launcher = mpiexec(ranks) if ranks else []
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        task = json.dumps([module, function, arguments, str(result)])
        finished = subprocess.run(
            [*launcher, sys.executable, "-m", __name__, task],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            timeout=_TIME_LIMIT_SECONDS,
            check=False,
        )
        if finished.returncode:
            raise ChildProcessError(f"{module}.{function} ended with code {finished.returncode}")
        refusal, value = json.loads(result.read_text())
    if refusal:
        raise CannotRunHereError(refusal)
    return value


def in_this_process(module: str, function: str, *, ranks: int = 0, **arguments: Any) -> Any:
    """Stand in for `in_new_process` on one rank, where a quick run can spare the imports."""
    assert ranks <= 1
    return getattr(importlib.import_module(module), function)(**arguments)


def caller_for(quick: bool) -> Callable[..., Any]:
    return in_this_process if quick else in_new_process


def _serve(module: str, function: str, arguments: dict[str, Any], result: str) -> None:
    refusal = value = None
    try:
        with naming_missing_extra():
            if launcher_rank() is not None:
                from petsctorch.runtime.together import abort_on_uncaught_exception

                abort_on_uncaught_exception()
            value = in_this_process(module, function, **arguments)
    except (ModuleNotFoundError, CannotRunHereError) as error:
        refusal = str(error)
    if not launcher_rank():
        Path(result).write_text(json.dumps([refusal, value], default=dataclasses.asdict))


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
