"""Keep ranks × threads within the cores of a node."""

import functools
import os

from threadpoolctl import ThreadpoolController

from petsctorch.runtime.launcher import launcher_process, ranks_on_node

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def _cores_of(process: int) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except (AttributeError, OSError):  # macOS has no affinity.
        return os.cpu_count() or 1


def cores_of_job() -> int:
    """Return how many cores the job may use on this node."""
    # A bound rank sees only its own cores; the launcher above it sees the whole job's.
    return max(_cores_of(0), _cores_of(launcher_process()))


def cores_per_rank() -> int:
    """Return this rank's fair share of the cores that the job may use on this node."""
    return max(1, min(_cores_of(0), cores_of_job() // ranks_on_node()))


@functools.cache
def limit_torch_threads() -> None:
    """Lower torch's thread count to this rank's share, once, unless OMP_NUM_THREADS is set."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > cores_per_rank():
        torch.set_num_threads(cores_per_rank())


@functools.cache
def take_threads_of(ranks: int) -> int:
    """Give torch the threads of so many ranks, of which the others sleep. Return their number."""
    import torch

    limit_torch_threads()
    own = torch.get_num_threads()
    torch.set_num_threads(max(own, min(own * ranks, _cores_of(0))))
    return torch.get_num_threads()


def limit_blas_threads() -> None:
    """Lower the thread count of each BLAS that is loaded to this rank's share, unless one is set.

    An OpenBLAS under PETSc would start a thread for each core in every rank, and those spin.
    """
    if ranks_on_node() == 1 or any(name in os.environ for name in THREAD_VARIABLES):
        return
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if library.num_threads > cores_per_rank():
            library.set_num_threads(cores_per_rank())
