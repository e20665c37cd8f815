"""What the MPI launcher says about this process, read without starting MPI."""

import contextlib
import os
from pathlib import Path

# Open MPI, MPICH and its kin, PMIx, Slurm.
_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_RANK_ON_NODE = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_RANKS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS_ON_NODE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


def _leading_number(names: tuple[str, ...]) -> int | None:
    for name in names:
        # Slurm writes counts as "4(x2),3".
        digits = os.environ.get(name, "").partition("(")[0].partition(",")[0]
        if digits.isdigit():
            return int(digits)
    return None


def launcher_rank() -> int | None:
    """Return this process's rank, or None if no launcher started it."""
    return _leading_number(_RANK)


def launcher_process() -> int:
    """Return the id of the process that started this rank, above any wrapper or monitor."""
    process = os.getppid()
    mark = next((f"\0{name}=".encode() for name in _RANK if name in os.environ), None)
    with contextlib.suppress(OSError):  # Only Linux says, and only of the user's own processes.
        while mark and mark in b"\0" + Path(f"/proc/{process}/environ").read_bytes():
            status = Path(f"/proc/{process}/stat").read_bytes()
            process = int(status.rpartition(b")")[2].split()[1])
    return process


def rank_on_node() -> int:
    """Return this process's place among the ranks on its node, or failing that in the job."""
    return _leading_number(_RANK_ON_NODE + _RANK) or 0


def ranks_in_job() -> int:
    """Return how many ranks the launcher started."""
    return _leading_number(_RANKS) or 1


def ranks_on_node() -> int:
    """Return how many ranks of the job run on this node."""
    return _leading_number(_RANKS_ON_NODE) or 1
