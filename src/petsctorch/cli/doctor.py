"""`petsctorch doctor`: describe the installation, and name its faults."""

import argparse
import json
import os
import platform
from importlib import metadata
from typing import Any

from petsctorch.cli.petsc_options import parse_on_all_ranks
from petsctorch.runtime import installation, launcher, threads
from petsctorch.runtime.diagnosis import faults

_OTHER_PACKAGES = (
    "petsctorch",
    "numpy",
    "scipy",
    "llvmlite",
    "numba",
    "triton",
    "clawpack",
    "h5py",
)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _facts() -> dict[str, Any]:
    settings = {
        name: os.environ.get(name, "").partition(",")[0] for name in threads.THREAD_VARIABLES
    }
    return {
        "versions": {"python": platform.python_version()}
        | {p: _version(p) for p in _OTHER_PACKAGES},
        **{package: installation.describe(package) for package in ("petsc4py", "mpi4py", "torch")},
        "mpiexec": installation.describe_mpiexec(),
        "node": {
            "ranks": launcher.ranks_on_node(),
            "cores": threads.cores_of_job(),
            "cores_per_rank": threads.cores_per_rank(),
            "thread_settings": {name: int(n) for name, n in settings.items() if n.isdecimal()},
        },
    }


def _lines(facts: dict[str, Any]) -> dict[str, str]:
    lines = {name: version or "not installed" for name, version in facts["versions"].items()}
    petsc, mpi4py, torch, node = (facts[name] for name in ("petsc4py", "mpi4py", "torch", "node"))
    if "error" not in petsc:
        lines["PETSc"] = (
            f"{petsc['version']}, {petsc['scalar']} scalars, {petsc['index']} indices, "
            f"{'with' if petsc['cuda'] else 'no'} CUDA, on {petsc['mpi'] or 'no MPI'}"
        )
    if "error" not in mpi4py:
        lines["mpi4py"] = f"{mpi4py['version']}, on {mpi4py['mpi']}"
    lines["mpiexec"] = ": ".join(filter(None, facts["mpiexec"].values())) or "not on the PATH"
    lines["node"] = f"{node['ranks']} rank(s) on {node['cores']} core(s)"
    if "error" not in torch:
        build = f"CUDA {torch['cuda']}" if torch["cuda"] else "no CUDA"
        lines["torch"] = f"{torch['version']}, {build}, {torch['threads']} thread(s) a rank"
        lines["GPU"] = ", ".join(torch["gpus"]) or "none that torch can use"
    return lines


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="petsctorch doctor",
        description="Describe the installation and name its faults. Run it as you run your jobs, "
        "under mpiexec too. The exit code is 1 if there is a fault.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    arguments = parse_on_all_ranks(parser, argv)
    # MPI is tried only under a launcher for which one rank would be too few.
    job = installation.describe("job") if launcher.launcher_mismatch(1) else {}
    if launcher.launcher_rank():
        return 0
    facts = _facts() | {"job": job}
    found = [{"fault": fault, "cure": cure} for fault, cure in faults(facts)]
    if arguments.json:
        print(json.dumps({"version": 1, **facts, "faults": found}, indent=1))
    else:
        print(*(f"{name:12}{text}" for name, text in _lines(facts).items()), "", sep="\n")
        print("\n".join(f"fault: {f['fault']}\n cure: {f['cure']}" for f in found) or "no faults")
    return 1 if found else 0
