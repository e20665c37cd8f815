"""Measure what each of PETSc's objects holds, from PETSc's own list of its allocations.

PETSc no longer tracks memory by object, and the place of an allocation says little: Vecs, Mats
and factors all get their arrays from one function. So this follows pointers, as a conservative
garbage collector does, and gives each allocation to the object nearest to it. It only reads.
PETSc must not run meanwhile, so call it from the thread that uses PETSc, with `gc` off.

The list's records are private to PETSc, and are read only where `is_traced()`.
"""

import array
import ctypes
import functools
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from petsctorch.memory import probes
from petsctorch.memory.petsc_hooks import library
from petsctorch.runtime.tested_petsc import petsc_is_tested

# The start of PETSc's record before each allocation: size, size asked for, number, line, file and
# function. The record's length depends on the build, so `_layout` finds it.
_RECORD = struct.Struct("NNiiPP")
_POINTER = struct.Struct("P")
_LONGEST_RECORD = 8192
_MARK = ctypes.create_string_buffer(b"petsctorch")
# Structures are smaller than this. What is larger holds numbers, and is not searched.
_LARGEST_STRUCTURE = 8192
_SMALLEST_OBJECT = 512
# A census adds to the peak that it reports, so it holds few allocations as Python objects.
_BATCH = 512

_KINDS = ("Vec", "Mat", "DM", "PC", "KSP", "SNES", "TS", "Tao")
_KIND_MADE_BY = {f"{kind}Create".encode(): kind for kind in _KINDS}
_KIND_MADE_BY[b"VecCreateWithLayout_Private"] = "Vec"
# An object is part of the oldest older one that points to it, if its kind allows that.
_PARTS = {
    "Vec": {"Vec"},
    "Mat": {"Mat", "Vec"},
    "DM": {"DM"},
    "PC": {"Mat", "Vec", "KSP", "PC", "DM"},
    "KSP": {"PC", "Vec", "KSP"},
    **dict.fromkeys(("SNES", "TS", "Tao"), frozenset({"KSP", "SNES", "Vec"})),
}


@dataclass(eq=False)
class HeapObject:
    """A live object, with the resident bytes that it holds itself, apart from its parts."""

    kind: str
    handle: int
    nbytes: int = 0
    whole: "HeapObject | None" = None
    points_to: set["HeapObject"] = field(default_factory=set)

    def lineage(self) -> list["HeapObject"]:
        """Return this object, the one that it is part of, and so on."""
        return [self, *self.whole.lineage()] if self.whole else [self]


@dataclass
class Heap:
    """The objects, oldest first; the bytes that none holds; the address range of each array."""

    objects: list[HeapObject]
    loose_bytes: int
    ranges: list[tuple[int, int]]


def is_traced() -> bool:
    """Say whether PETSc keeps the list in a known form. Only an option at its start turns it on."""
    if not petsc_is_tested():
        return False
    traced = ctypes.c_int()
    library().PetscMallocGetDebug(ctypes.byref(traced), None, None)
    return bool(traced.value)


def _allocate() -> ctypes.c_void_p:
    block = ctypes.c_void_p()
    library().PetscMallocA(1, 0, 1, _MARK, _MARK, ctypes.c_size_t(16), ctypes.byref(block))
    return block


def _free(block: ctypes.c_void_p) -> None:
    library().PetscFreeA(1, 1, _MARK, _MARK, ctypes.byref(block))


@functools.cache
def _layout() -> tuple[int, int]:
    """Return a record's length, and where in it the address of the next older record is."""
    older, newer = _allocate(), _allocate()
    assert older.value and newer.value
    try:
        for length in range(_RECORD.size, _LONGEST_RECORD, _POINTER.size):
            record = ctypes.string_at(newer.value - length, length)
            if _RECORD.unpack_from(record)[4:] == (ctypes.addressof(_MARK),) * 2:
                return length, record.rindex(_POINTER.pack(older.value - length))
        raise ValueError("this PETSc's allocation records have an unknown layout")
    finally:
        _free(newer)
        _free(older)


def _newest_record() -> tuple[int, int]:
    """Return the address of the newest record, and the number of the next allocation."""
    length, link = _layout()
    probe = _allocate()
    assert probe.value
    record = ctypes.string_at(probe.value - length, length)
    _free(probe)
    return _POINTER.unpack_from(record, link)[0], _RECORD.unpack_from(record)[2]


def next_allocation() -> int:
    """Return the number that PETSc will give to its next allocation."""
    return _newest_record()[1] if is_traced() else 0


def _allocations(first: int) -> np.ndarray:
    """Return the address, size and maker of each allocation from number `first`, oldest first."""
    length, link = _layout()
    layout = struct.Struct(f"{_RECORD.format}{link - _RECORD.size}xP")
    found = array.array("L")
    address, _ = _newest_record()
    while address:
        size, _, number, _, _, maker, older = layout.unpack(ctypes.string_at(address, layout.size))
        if 0 <= number < first:
            break
        found.extend((address + length, size, maker))
        address = older
    return np.frombuffer(found, np.uintp).reshape(-1, 3)[::-1]


@functools.cache
def _kind_made_by(function_name: int) -> str | None:
    return _KIND_MADE_BY.get(ctypes.string_at(function_name)) if function_name else None


def _is_object(address: int, kind: str) -> bool:
    petsc, class_id = library(), ctypes.c_int()
    petsc.PetscObjectGetClassId(ctypes.c_void_p(address), ctypes.byref(class_id))
    return class_id.value == ctypes.c_int.in_dll(petsc, f"{kind.upper()}_CLASSID").value


def _batches(allocations: np.ndarray) -> Iterator[list[list[int]]]:
    return (allocations[n : n + _BATCH].tolist() for n in range(0, len(allocations), _BATCH))


def _numbered(allocations: np.ndarray) -> Iterator[tuple[int, list[int]]]:
    return enumerate(itertools.chain.from_iterable(_batches(allocations)))


def _pointers(allocations: np.ndarray) -> tuple[Sequence[int], Sequence[int]]:
    """Return what each allocation points to, by position, as a CSR matrix's offsets and columns."""
    order = np.argsort(allocations[:, 0])
    starts = allocations[order, 0]
    offsets, targets = array.array("q", [0]), array.array("i")
    for batch in _batches(allocations):
        contents = [ctypes.string_at(at, n if n <= _LARGEST_STRUCTURE else 0) for at, n, _ in batch]
        words = np.frombuffer(b"".join(contents), np.uintp)
        ends = np.cumsum([len(content) // _POINTER.size for content in contents])
        likely = np.flatnonzero((words >= starts[0]) & (words <= starts[-1]))
        nearest = np.searchsorted(starts, words[likely])
        exact = starts[nearest] == words[likely]
        offsets.extend((len(targets) + np.searchsorted(likely[exact], ends)).tolist())
        targets.extend(order[nearest[exact]].tolist())
    return offsets, targets


def read_heap(first: int = 0) -> Heap:
    """Share out the allocations from number `first` on among the live objects."""
    allocations = _allocations(first)
    if not len(allocations):
        return Heap([], 0, [])
    objects = {
        n: HeapObject(kind, address)
        for n, (address, size, maker) in _numbered(allocations)
        if size >= _SMALLEST_OBJECT and (kind := _kind_made_by(maker)) and _is_object(address, kind)
    }
    offsets, targets = _pointers(allocations)
    loose = HeapObject("", 0)
    holder = [objects.get(n, loose) for n in range(len(allocations))]
    queue = array.array("i", objects)
    for source in queue:
        for target in targets[offsets[source] : offsets[source + 1]]:
            if holder[target] is loose:
                holder[target] = holder[source]
                queue.append(target)
            elif target in objects:
                holder[source].points_to.add(objects[target])

    ranges, overhead = [], _layout()[0] + 16
    for n, (address, size, _) in _numbered(allocations):
        holder[n].nbytes += probes.resident(address, size) + overhead
        if size > _SMALLEST_OBJECT:
            ranges.append((address, address + size))
    _join_parts(objects.values())
    return Heap(list(objects.values()), loose.nbytes, ranges)


def _join_parts(oldest_first: Iterable[HeapObject]) -> None:
    older = set()
    for whole in oldest_first:
        older.add(whole)
        # A solver's own matrices are the user's, but those of a level within it are not.
        outermost = whole.kind == "PC" and all(o.kind != "PC" for o in whole.lineage()[1:])
        operators = _operators(whole.handle) if outermost else ()
        for part in whole.points_to - older:
            if not part.whole and part.kind in _PARTS[whole.kind] and part.handle not in operators:
                part.whole = whole


def _operators(handle: int) -> tuple[int | None, ...]:
    petsc, pc = library(), ctypes.c_void_p(handle)
    flags, mats = (ctypes.c_int(), ctypes.c_int()), (ctypes.c_void_p(), ctypes.c_void_p())
    petsc.PCGetOperatorsSet(pc, *map(ctypes.byref, flags))
    # Asking for an operator that is not set would create it.
    if all(flag.value for flag in flags):
        petsc.PCGetOperators(pc, *map(ctypes.byref, mats))
    return tuple(mat.value for mat in mats)
