"""Share out one rank's resident memory among its owners. Not collective."""

import gc
import re
from collections import Counter
from types import FrameType
from typing import Any

from petsctorch.memory import ledger, probes
from petsctorch.memory.imports import ImportAccount, levels
from petsctorch.memory.petsc_hooks import PetscWatch, running_petsc
from petsctorch.memory.variables import Array, Claims, Search, program_variables

OWNERS = {
    "imports": "imports",
    "dmdas": "DMDAs",
    "fields": "fields",
    "vecs": "Vecs",
    "mats": "Mats",
    "factors": "preconditioner factors",
    "solvers": "other PETSc memory",
    "garbage": "awaiting PETSc's garbage collection",
    "torch": "torch tensors",
    "numpy": "NumPy arrays",
    "python": "Python objects",
    "compiler": "compiling and loading kernels",
    "files": "code and files paged in later",
    "shared": "shared memory (MPI buffers)",
    "freed": "freed but not returned",
    "unexplained": "unexplained",
}
DROPPED = "(dropped)"  # The variable of an object that is garbage.
_LARGEST_OBJECTS = 12
_MOST_SHAPES = 3
# A preconditioner may lead to its matrix, and a matrix to fields, but not the other way.
_LEDGER_ORDER = ("fields", "mats", "factors")


def take_census(
    frame: FrameType | None,
    account: ImportAccount | None = None,
    watch: PetscWatch | None = None,
    *,
    trim: bool = False,
) -> dict[str, Any]:
    """Return the rank's figures, owners, largest objects and DMDAs, as JSON values.

    `trim` measures the freed heap by handing it back, which only a finished program can afford.
    """
    # A collection could destroy PETSc objects while their memory is being read.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _census(frame, account, watch, trim)
    finally:
        if collecting:
            gc.enable()


def _census(
    frame: FrameType | None, account: ImportAccount | None, watch: PetscWatch | None, trim: bool
) -> dict[str, Any]:
    now = levels()
    allocated, reserved = probes.gpu_memory()
    figures = {
        "rss": now["rss"],
        "peak_rss": probes.peak_rss(),
        "live_heap": probes.live_heap(),
        "gpu_allocated": allocated,
        "gpu_reserved": reserved,
    }
    trimmed = _trim() if trim else None
    search = Search()
    owners, estimated, objects, dmdas = _held_by_objects(search, frame, account, watch)
    missing = set()
    if account:
        owners.update(account.rss_of)
        later = {kind: max(0, level - account.taken[kind]) for kind, level in now.items()}
        owners["python"] += later["python_blocks"] * probes.BYTES_PER_PYTHON_BLOCK
    else:
        later = now
        missing |= {"imports", "compiler"}
    owners.update(files=later["files"], shared=later["shared"])
    if not now["files"]:
        missing |= {"files", "shared"}
    if "vecs" in estimated:
        missing |= {"garbage", "solvers"}
    if figures["live_heap"] is None:
        missing.add("freed")
    # Free heap may have gone back to the system already, so it explains at most what is left.
    freed = later["free_heap"] if trimmed is None else trimmed
    owners["freed"] = max(0, min(freed, now["rss"] - owners.total()))
    owners["unexplained"] = now["rss"] - owners.total()
    estimated |= {"python", "unexplained", *["freed"] * (trimmed is None)}

    def entry(owner: str) -> dict[str, Any]:
        if owner in missing:
            return {"bytes": None, "basis": "missing"}
        return {"bytes": owners[owner], "basis": "estimated" if owner in estimated else "measured"}

    return figures | {
        "owners": {owner: entry(owner) for owner in OWNERS},
        "objects": _largest(objects),
        "dmdas": dmdas | {"made": watch.dmdas_made if watch else None},
        "notes": list(search.notes),
    }


def _trim() -> int:
    before = probes.rss()
    probes.malloc_trim()
    return before - probes.rss()


def _held_by_objects(
    search: Search, frame: FrameType | None, account: ImportAccount | None, watch: PetscWatch | None
) -> tuple[Counter[str], set[str], list[tuple[str, str, int]], dict[str, int]]:
    """Return bytes by owner, the owners that are estimates, the objects, and the live DMDAs."""
    entries = [e for e in ledger.entries() if e.allocator in ("numpy", "torch")]
    entries = [e for owner in _LEDGER_ORDER for e in entries if e.owner == owner]
    declared = [(entry, list(search.follow([("", entry.holder)]))) for entry in entries]
    # The user's own come first, so that a holder has the same name in every census.
    users, libraries = program_variables(frame, account.script_folder if account else "\0")
    arrays = [*search.follow(users), *search.follow(libraries)]

    owners: Counter[str] = Counter()
    estimated: set[str] = set()
    objects: list[tuple[str, str, int]] = []
    dmdas = dict.fromkeys(("alive", "distinct", "pool_saving"), 0)
    claims = Claims(())
    if running_petsc():
        from petsctorch.memory.petsc_owners import petsc_owners

        petsc = petsc_owners(search.petsc_objects, watch.first_allocation if watch else 0)
        owners, objects, dmdas = petsc.owners, petsc.objects, petsc.dmdas
        claims = Claims(petsc.ranges)
        if not petsc.measured:
            estimated = {"dmdas", "vecs", "mats", "factors"}

    for entry, reached in declared:
        nbytes = sum(map(claims.claim, sorted(reached, key=_owners_first)))
        owners[entry.owner] += nbytes
        objects.append((search.names.get(id(entry.holder), ""), entry.label, nbytes))
    for array in sorted(arrays, key=_owners_first):
        nbytes = claims.claim(array)
        owners[array.library] += nbytes
        objects.append((array.variable, array.description, nbytes))
    return owners, estimated, objects, dmdas


def _owners_first(array: Array) -> tuple[bool, int]:
    # A tensor may be a view of an array's memory, or of part of a larger tensor's.
    return array.library != "numpy", -array.nbytes


def kind_of(description: str) -> str:
    """Return an object's description without its size."""
    return re.sub(r" \(.*\)|,.*| of [\d,]+| [\d×]+(?=,)", "", description)


def _largest(objects: list[tuple[str, str, int]]) -> list[dict[str, Any]]:
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    # Many objects in one holder are one finding, though no two have the same shape.
    shapes = Counter((variable, kind_of(text)) for variable, text in {o[:2] for o in objects})
    for variable, description, nbytes in objects:
        if nbytes:
            if variable and shapes[variable, kind_of(description)] > _MOST_SHAPES:
                description = f"{kind_of(description)}, of several sizes"
            sizes[variable, description] += nbytes
            counts[variable, description] += 1
    return [
        {"variable": key[0], "description": key[1], "count": counts[key], "bytes": nbytes}
        for key, nbytes in sizes.most_common(_LARGEST_OBJECTS)
    ]
