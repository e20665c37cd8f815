"""The classic faults of an installation, each with its cure."""

from collections.abc import Iterator
from typing import Any

from petsctorch.runtime.launcher import launcher_mismatch

_OPEN_MPI_WORDS = ("open mpi", "open-mpi", "openrte", "prterun", "spectrum")
# These share one binary interface and one launcher protocol.
_MPICH_WORDS = ("mpich", "hydra", "intel", "mvapich")


def _family(description: str | None) -> str | None:
    text = (description or "").lower()
    if any(word in text for word in _OPEN_MPI_WORDS):
        return "Open MPI"
    return "MPICH" if any(word in text for word in _MPICH_WORDS) else None


def faults(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a fault and its cure, for the facts that `petsctorch doctor` gathers."""
    for package, cure in [
        ("torch", "reinstall torch"),
        ("petsc4py", 'the kernels work without it; for the rest, pip install ".[petsc]"'),
        ("mpi4py", 'the kernels work without it; for the rest, pip install ".[petsc]"'),
    ]:
        if "error" in facts[package]:
            yield f"{package} does not load: {facts[package]['error']}", cure

    of_petsc, of_mpi4py = facts["petsc4py"].get("mpi"), facts["mpi4py"].get("mpi")
    if of_mpi4py and "error" not in facts["petsc4py"] and of_petsc != of_mpi4py:
        yield (
            f"mpi4py uses {of_mpi4py}, but PETSc uses {of_petsc or 'no MPI'}",
            "build both with one MPI: MPICC=/path/to/PETSc's/mpicc pip install --force-reinstall "
            "--no-binary mpi4py mpi4py",
        )

    mpiexec, family = facts["mpiexec"], _family(of_petsc)
    if family and _family(mpiexec["version"]) not in (None, family):
        yield (
            f"{mpiexec['path']} is {_family(mpiexec['version'])}'s, but PETSc uses {of_petsc}, so "
            "every rank would run alone as rank 0",
            "put the bin folder of PETSc's MPI first on the PATH",
        )

    job = facts["job"]
    if "ranks" in job and (mismatch := launcher_mismatch(job["ranks"])):
        yield mismatch
    elif "error" in job and of_mpi4py and (mismatch := launcher_mismatch(1)):
        yield f"MPI does not start under this launcher: {job['error']}", mismatch[1]

    node = facts["node"]
    for source, threads in node["thread_settings"].items():
        if threads > node["cores_per_rank"]:
            yield (
                f"{source} asks for {threads} threads a rank, but a rank's share of this node is "
                f"{node['cores_per_rank']} core(s)",
                f"unset it, or set {source}={node['cores_per_rank']}",
            )
    if node["ranks"] > node["cores"]:
        yield (
            f"{node['ranks']} ranks share this node's {node['cores']} cores",
            f"for speed, start at most {node['cores']} ranks on it",
        )
