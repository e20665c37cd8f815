"""Find out what is installed, without starting MPI in this process.

Each library is loaded in a process of its own: two different MPIs in one may crash it, or hide
each other.
"""

import ctypes
import json
import shutil
import subprocess
import sys
from typing import Any

_TIME_LIMIT_SECONDS = 120


def _petsc() -> dict[str, Any]:
    from petsc4py.lib import ImportPETSc

    petsc = ImportPETSc()  # Loaded, but not initialised.
    library = ctypes.CDLL(petsc.__file__)
    mpi = None
    if hasattr(library, "MPI_Get_library_version"):
        text = ctypes.create_string_buffer(1 << 14)
        library.MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
        mpi = _first_line(text.value.decode())
    return {
        "version": ".".join(map(str, petsc.Sys.getVersion())),
        "scalar": petsc.ScalarType.__name__,
        "index": petsc.IntType.__name__,
        "cuda": hasattr(library, "MatCreateSeqAIJCUSPARSE"),
        "mpi": mpi,
    }


def _mpi4py() -> dict[str, Any]:
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    return {"version": mpi4py.__version__, "mpi": _first_line(MPI.Get_library_version())}


def _torch() -> dict[str, Any]:
    import torch

    from petsctorch.runtime.threads import limit_torch_threads

    limit_torch_threads()
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "version": torch.__version__,
        "threads": torch.get_num_threads(),
        "cuda": torch.version.cuda,
        "gpus": [torch.cuda.get_device_name(index) for index in range(count)],
    }


def _job() -> dict[str, Any]:
    from mpi4py import MPI

    return {"ranks": MPI.COMM_WORLD.size}


_PROBES = {"petsc4py": _petsc, "mpi4py": _mpi4py, "torch": _torch, "job": _job}


def _first_line(text: str) -> str:
    """Return the name and version from the long text that an MPI gives about itself."""
    return " ".join(text.partition("\n")[0].partition(",")[0].rstrip("\0").split())


def _output(*command: str) -> tuple[bool, str]:
    try:
        finished = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_SECONDS,
            check=False,
            close_fds=False,  # MPICH's launcher hands each rank an open socket.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    if finished.returncode:
        return False, finished.stderr.strip() or f"it ended with code {finished.returncode}"
    return True, finished.stdout.strip()


def describe(package: str) -> dict[str, Any]:
    """Return facts about petsc4py, mpi4py or torch, or under "error" why it does not load.

    "job" starts MPI in this task's place, so all tasks must ask for it, and only once.
    """
    worked, text = _output(sys.executable, "-m", __name__, package)
    last_line = text.splitlines()[-1]
    return json.loads(last_line) if worked else {"error": last_line}


def describe_mpiexec() -> dict[str, Any]:
    """Return the path of the `mpiexec` on the PATH and its first words about itself."""
    path = shutil.which("mpiexec")
    text = _output(path, "--version")[1] if path else ""
    return {"path": path, "version": " ".join(" ".join(text.splitlines()[:2]).split()[:5]) or None}


if __name__ == "__main__":
    print(json.dumps(_PROBES[sys.argv[1]]()))
