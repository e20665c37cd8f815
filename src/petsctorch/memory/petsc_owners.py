"""Sort PETSc's objects under a report's owners, and describe them. Not collective."""

import ctypes
import gc
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from petsctorch.memory import petsc_heap
from petsctorch.memory.census import DROPPED
from petsctorch.memory.estimate import dmda_bytes
from petsctorch.memory.petsc_heap import HeapObject
from petsctorch.memory.petsc_hooks import running_petsc
from petsctorch.runtime import libpetsc

_OWNER_OF_KIND = {"DM": "dmdas", "Mat": "mats", "Vec": "vecs"}


@dataclass
class PetscOwners:
    """Bytes by owner; objects as (variable, description, bytes); live DMDAs; arrays' addresses."""

    measured: bool = True
    owners: Counter[str] = field(default_factory=Counter)
    objects: list[tuple[str, str, int]] = field(default_factory=list)
    dmdas: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("alive", "distinct", "pool_saving"), 0)
    )
    ranges: list[tuple[int, int]] = field(default_factory=list)


def petsc_owners(wrappers: list[tuple[str, Any]], first_allocation: int) -> PetscOwners:
    """Account for PETSc's memory, given the petsc4py objects in reach and their variables."""
    names = {wrapper.handle: name for name, wrapper in reversed(wrappers)}
    if petsc_heap.is_traced():
        heap = petsc_heap.read_heap(first_allocation)
        result = PetscOwners(owners=Counter(solvers=heap.loose_bytes), ranges=heap.ranges)
        objects, dropped = heap.objects, _dropped(heap.objects, set(names))
    else:
        result, objects, dropped = PetscOwners(measured=False), _estimated(), set()

    totals: Counter[HeapObject] = Counter()
    for one in objects:
        lineage = one.lineage()
        result.owners["garbage" if one in dropped else _owner(lineage)] += one.nbytes
        totals[lineage[-1]] += one.nbytes
    for whole, nbytes in totals.items():
        name = DROPPED if whole in dropped else names.get(whole.handle, "")
        result.objects.append((name, _describe(whole), nbytes))

    alike = defaultdict(list)
    for whole, nbytes in totals.items():
        if whole.kind == "DM" and (layout := _dmda_layout(whole)):
            alike[layout].append(nbytes)
    result.dmdas = {
        "alive": sum(map(len, alike.values())),
        "distinct": len(alike),
        "pool_saving": sum(sum(sizes) - max(sizes) for sizes in alike.values()),
    }
    return result


def _owner(lineage: list[HeapObject]) -> str:
    kinds = [one.kind for one in lineage]
    if kinds[0] != "DM" and "PC" in kinds:
        return "factors"
    return "mats" if "Mat" in kinds else _OWNER_OF_KIND.get(kinds[0], "solvers")


def _all_wrappers() -> list[Any]:
    base = running_petsc().Object
    return [one for one in gc.get_objects() if issubclass(type(one), base)]


def _dropped(objects: list[HeapObject], held: set[int]) -> set[HeapObject]:
    """Return what nothing in Python leads to, and so waits for `PETSc.garbage_cleanup`."""

    def unreached() -> set[HeapObject]:
        queue = [one for one in objects if one.handle in held]
        left = set(objects) - set(queue)
        for one in queue:
            queue += one.points_to & left
            left -= one.points_to
        return left

    # PETSc destroys an object on one rank at once.
    if running_petsc().COMM_WORLD.size == 1 or not unreached():
        return set()
    held |= {wrapper.handle for wrapper in _all_wrappers()}
    return unreached()


def _estimated() -> list[HeapObject]:
    """Without PETSc's list, size the objects that Python holds from their dimensions."""
    petsc = running_petsc()
    scalar, index = petsc.ScalarType().itemsize, petsc.IntType().itemsize
    objects = []
    for handle, one in {wrapper.handle: wrapper for wrapper in _all_wrappers()}.items():
        kind = one.getType() if handle and isinstance(one, petsc.Vec | petsc.Mat | petsc.DM) else ""
        if not kind:
            continue
        if isinstance(one, petsc.Vec) and kind != "nest":
            objects.append(HeapObject("Vec", handle, one.getLocalSize() * scalar))
        elif isinstance(one, petsc.Mat) and one.assembled and ("aij" in kind or "dense" in kind):
            entries = one.getInfo(petsc.Mat.InfoType.LOCAL)["nz_allocated"]
            indices = 0 if "dense" in kind else 1 / one.getBlockSize() ** 2 if "baij" in kind else 1
            objects.append(HeapObject("Mat", handle, int(entries * (scalar + indices * index))))
        elif kind == "da":
            dm = HeapObject("DM", handle)
            dm.nbytes = dmda_bytes(math.prod(_integers("DMDAGetGhostCorners", dm, 6)[3:]), index)
            objects.append(dm)
    return objects


def _integers(function: str, one: HeapObject, count: int) -> tuple[int, ...]:
    numbers = [libpetsc.PetscInt() for _ in range(count)]
    libpetsc.call(function, ctypes.c_void_p(one.handle), *map(ctypes.byref, numbers))
    return tuple(number.value for number in numbers)


def _type(one: HeapObject) -> str:
    """Return PETSc's name for the type; nothing if it has none or is being destroyed."""
    name = ctypes.c_char_p()
    if _integers("PetscObjectGetReference", one, 1)[0] > 0:
        libpetsc.call("PetscObjectGetType", ctypes.c_void_p(one.handle), ctypes.byref(name))
    return (name.value or b"").decode()


def _dmda_layout(dm: HeapObject) -> tuple[int, ...] | None:
    """Return dimension, sizes, ranks per axis, dof, width, boundaries, stencil and own part."""
    if _type(dm) != "da":
        return None
    return _integers("DMDAGetInfo", dm, 13) + _integers("DMDAGetCorners", dm, 6)


def _describe(one: HeapObject) -> str:
    kind = _type(one)
    if one.kind == "DM" and (layout := _dmda_layout(one)):
        sizes = "×".join(map(str, layout[1 : 1 + layout[0]]))
        return f"DMDA {sizes}, dof {layout[7]}, width {layout[8]}"
    if kind and one.kind == "Vec":
        return f"Vec {kind}, {_integers('VecGetLocalSize', one, 1)[0]:,} local entries"
    if kind and one.kind == "Mat":
        return f"Mat {kind}, {_integers('MatGetLocalSize', one, 2)[0]:,} local rows"
    pcs = [_type(part) for part in one.points_to if part.kind == "PC" and part.whole is one]
    return " ".join([one.kind, kind, *(f"with PC {pc}" for pc in pcs)])
