"""What the MPI launcher says about this process, and can be told, without starting MPI."""

import contextlib
import functools
import os
import sys
from pathlib import Path

from petsctorch.runtime.output import drain

# Open MPI, MPICH and its kin, PMIx, Slurm.
_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_RANK_ON_NODE = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_RANKS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS_ON_NODE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")
_INDEPENDENT = "PETSCTORCH_INDEPENDENT_TASKS"


class WrongLauncherError(RuntimeError):
    """The launcher's tasks did not become one MPI job."""


def _leading_number(names: tuple[str, ...]) -> int | None:
    for name in names:
        # Slurm writes counts as "4(x2),3".
        digits = os.environ.get(name, "").partition("(")[0].partition(",")[0]
        if digits.isdigit():
            return int(digits)
    return None


def _is_independent() -> bool:
    return os.environ.get(_INDEPENDENT, "") not in ("", "0")


def launcher_rank() -> int | None:
    """Return this process's rank, or None if no launcher started it as part of a job."""
    return None if _is_independent() else _leading_number(_RANK)


def _lineage() -> list[int]:
    """Return the ids of this process's ancestors, up to the one that started the rank."""
    lineage = [os.getppid()]
    mark = next((f"\0{name}=".encode() for name in _RANK if name in os.environ), None)
    with contextlib.suppress(OSError):  # Only Linux says, and only of the user's own processes.
        while mark and mark in b"\0" + Path(f"/proc/{lineage[-1]}/environ").read_bytes():
            status = Path(f"/proc/{lineage[-1]}/stat").read_bytes()
            lineage.append(int(status.rpartition(b")")[2].split()[1]))
    return lineage


def launcher_process() -> int:
    """Return the id of the process that started this rank, above any wrapper or monitor."""
    return _lineage()[-1]


@functools.cache
def _is_child_of_rank() -> bool:
    """Say whether the launcher's variables come from a program that has loaded MPI itself."""
    with contextlib.suppress(OSError):
        return any(b"/libmpi" in Path(f"/proc/{p}/maps").read_bytes() for p in _lineage()[:-1])
    return False


def launcher_mismatch(mpi_size: int) -> tuple[str, str] | None:
    """Return the fault and its cure if MPI's world, of this size, lacks the launcher's tasks."""
    # The first name is the innermost launcher's: an mpiexec may start its helpers with srun.
    name = next((name for name in _RANKS if name in os.environ), "")
    count = _leading_number((name,)) or 1
    is_shell = name.startswith("SLURM") and "SLURM_PTY_PORT" in os.environ  # Of `srun --pty`.
    if count <= mpi_size or is_shell or _is_independent() or _is_child_of_rank():
        return None
    cure = "use the mpiexec of the MPI that PETSc was built with"
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        cure = f"try srun --mpi=pmix for Open MPI or --mpi=pmi2 for MPICH, or {cure}"
    return (
        f"the launcher started {count} tasks ({name}), but MPI sees {mpi_size}, so each would "
        "solve the whole problem and write the same files",
        f"{cure}; if the tasks are meant to be independent, set {_INDEPENDENT}=1",
    )


def require_matching_launcher(mpi_size: int) -> None:
    """Raise unless MPI's world, of this size, holds all the launcher's tasks. Sends nothing."""
    if mismatch := launcher_mismatch(mpi_size):
        raise WrongLauncherError(". Cure: ".join(mismatch))


def abort_before_mpi() -> None:
    """End the job for a rank that fails before MPI starts, and would keep the rest in MPI_Init.

    Other launchers do so when the rank exits, but MPICH's must be asked.
    """
    if ranks_in_job() > 1 and "HYDI_CONTROL_FD" in os.environ and not _is_child_of_rank():
        drain(sys.stdout)
        drain(sys.stderr)
        with contextlib.suppress(KeyError, OSError):  # A wrapper may have closed the channel.
            if Path("/dev/fd", os.environ["PMI_FD"]).is_socket():
                os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=1\n")


def rank_on_node() -> int:
    """Return this process's place among the ranks on its node, or failing that in the job."""
    return _leading_number(_RANK_ON_NODE + _RANK) or 0


def ranks_in_job() -> int:
    """Return how many ranks the launcher started for this job."""
    return 1 if _is_independent() else _leading_number(_RANKS) or 1


def ranks_on_node() -> int:
    """Return how many ranks of the job run on this node."""
    return _leading_number(_RANKS_ON_NODE) or 1
