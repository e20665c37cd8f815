"""Find the arrays, tensors and PETSc objects that a program's variables lead to.

Neither NumPy nor torch lists its live arrays, and tracing every allocation would be slow. The
search is bounded, and imports nothing.
"""

import bisect
import collections
import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from petsctorch.memory import probes
from petsctorch.memory.places import is_users

Variables = list[tuple[str, Any]]

_MOST_VISITS = 50_000
_MOST_ITEMS = 10_000
_DEEPEST = 10
_LEAVES = (
    *(int, float, complex, str, type(None), type),
    *(types.ModuleType, types.CodeType, types.FrameType, types.BuiltinFunctionType),
)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_BUILT_IN = (bytes, bytearray, dict, list, tuple, set)
_LARGE = 1 << 16
# Asking just any object for its buffer could have effects: one of PETSc's would mark a Vec changed.
_WITH_BUFFER = {("array", "array"), ("matplotlib.backends._backend_agg", "RendererAgg")}
# Their objects lead to a great many others, and to no data of the user's.
_NOT_ENTERED = ("numba", "llvmlite", "logging", "rich", "_pytest", "torch._")


@dataclass(frozen=True)
class Array:
    """Memory owned by NumPy, torch or Python, and the variable from which it was first reached."""

    variable: str
    library: str
    description: str
    address: int
    nbytes: int


def program_variables(frame: types.FrameType | None, folder: str) -> tuple[Variables, Variables]:
    """Return the variables of the user's modules, classes and frames, and of libraries' frames."""
    of_libraries: Variables = []
    found = list(vars(sys.modules["__main__"]).items())
    callers = []
    while frame:
        callers.append(frame)
        frame = frame.f_back
    for caller in reversed(callers):
        is_ours = str(caller.f_globals.get("__name__")).startswith("petsctorch.memory")
        if caller.f_code.co_flags & inspect.CO_OPTIMIZED and not is_ours:
            scope = f" in {caller.f_code.co_name}()"
            named = [(name + scope, value) for name, value in local_variables(caller).items()]
            (found if is_users(caller) else of_libraries).extend(named)
    modules = {"__main__"}
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and name != "__main__":
            path = vars(module).get("__file__") or ""
            if path.startswith(f"{folder}/{name.partition('.')[0]}"):
                found += [(f"{name}.{key}", value) for key, value in vars(module).items()]
                modules.add(name)
    found += _class_attributes(found, modules)
    return [(name, value) for name, value in found if not name.endswith("__")], of_libraries


def local_variables(frame: types.FrameType) -> dict[str, Any]:
    """Return a copy of a function's variables, and leave none of them referred to elsewhere."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps its own copy, which would keep the user's arrays alive.
    # It must stay if the program holds it too.
    if type(snapshot) is dict and sys.getrefcount(snapshot) == 3:
        # Or else a tracer's return would write the emptied copy back, or fill it again.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        snapshot.clear()
    return found


def _class_attributes(variables: Variables, modules: set[str]) -> Variables:
    """Return the attributes of the user's classes that the variables name or are instances of."""
    found: Variables = []
    kinds = [value if issubclass(type(value), type) else type(value) for _, value in variables]
    seen = set()
    for kind in kinds:
        if id(kind) not in seen and str(kind.__module__) in modules:
            seen.add(id(kind))
            found += [(f"{kind.__qualname__}.{key}", value) for key, value in vars(kind).items()]
            kinds += [
                *kind.__bases__,
                *(v for v in vars(kind).values() if issubclass(type(v), type)),
            ]
    return found


class Search:
    """Visits each object once, over any number of calls to `follow`."""

    def __init__(self) -> None:
        self.petsc_objects: Variables = []
        self.names: dict[int, str] = {}
        self.notes: dict[str, None] = {}  # On where a limit has ended the search.
        self._seen: dict[int, Any] = {}
        self._ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
        self._tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        self._petsc: Any = getattr(sys.modules.get("petsc4py.PETSc"), "Object", ())

    def follow(self, variables: Iterable[tuple[str, Any]]) -> Iterator[Array]:
        """Yield the arrays not found before, nearest to a variable first."""
        queue = collections.deque((name, value, 0, True) for name, value in variables)
        graphs = []
        while queue and len(self._seen) < _MOST_VISITS:
            name, value, depth, is_exact = queue.popleft()
            if name and id(value) in self._seen:
                self.names.setdefault(id(value), name)
            # `isinstance` would run the code of lazy proxies.
            kind = type(value)
            if id(value) in self._seen or issubclass(kind, _LEAVES):
                continue
            self._seen[id(value)] = value
            if issubclass(kind, self._ndarray):
                if value.flags.owndata:
                    address = value.__array_interface__["data"][0]
                    yield Array(name, "numpy", f"ndarray {value.shape}", address, value.nbytes)
                else:
                    queue.appendleft((name, value.base, depth, False))
                continue
            if kind in _BUILT_IN and sys.getsizeof(value) > _LARGE:
                description = f"{kind.__name__} of {len(value):,}"
                yield Array(name, "python", description, 0, sys.getsizeof(value))
            elif (str(kind.__module__), kind.__name__) in _WITH_BUFFER:
                yield Array(name, "python", kind.__name__, 0, memoryview(value).nbytes)
            elif issubclass(kind, self._tensor):
                yield from _storage(name, value)
                graphs.append((name, value))
            elif issubclass(kind, self._petsc):
                self.petsc_objects.append((name, value))
            if depth < _DEEPEST:
                attributes = _attributes(name, value) if name and is_exact else []
                queue.extend((path, part, depth + 1, True) for path, part in attributes)
                parts = [part for part in _parts(value) if not issubclass(type(part), _LEAVES)]
                queue.extend((name, part, depth + 1, False) for part in parts)
                if name and len(parts) > _MOST_ITEMS:
                    self._note_limit(f"{_MOST_ITEMS:,} items of {name}")
        # Last, so that a tensor that a variable holds goes by that variable's name.
        for name, tensor in graphs:
            yield from self._saved_by_autograd(name, tensor)
        if len(self._seen) >= _MOST_VISITS:
            self._note_limit(f"{_MOST_VISITS:,} Python objects")

    def _note_limit(self, limit: str) -> None:
        self.notes[f"a census stopped at {limit}, so its counts and sizes may be too low"] = None

    def _saved_by_autograd(self, name: str, tensor: Any) -> Iterator[Array]:
        """Yield what the graph behind a tensor keeps for a backward pass."""
        # A view that was written to in place may refuse to give its node.
        with contextlib.suppress(RuntimeError):
            nodes = [tensor.grad_fn]
            while nodes and len(self._seen) < _MOST_VISITS:
                node = nodes.pop()
                if node is None or id(node) in self._seen:
                    continue
                self._seen[id(node)] = node
                nodes += [following for following, _ in node.next_functions]
                for saved in _saved_tensors(node):
                    if issubclass(type(saved), self._tensor):
                        yield from _storage(name, saved, " saved by autograd")


def _saved_tensors(node: Any) -> Iterator[Any]:
    # Unlike `_saved_*`, these run no hook, so a checkpointed function is not computed again.
    for field in _fields_of_node(node.__class__):
        with contextlib.suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, field)
            for one in saved if isinstance(saved, tuple) else [saved]:
                yield getattr(one, "data", None)


@functools.cache
def _fields_of_node(kind: type) -> list[str]:
    return [field for field in dir(kind) if field.startswith("_raw_saved_")]


def _attributes(name: str, value: Any) -> Variables:
    """Return an object's attributes by their paths, as `claw.frames`, but no library's private."""
    kind = type(value)
    module = str(kind.__module__)
    descriptor: Any = next(filter(None, (vars(b).get("__dict__") for b in kind.__mro__)), None)
    # Any other `__dict__` is a proxy's property, which would run its code.
    is_plain = type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    if module.startswith(_NOT_ENTERED) or not is_plain:
        return []
    path, within, scope = name.partition(" in ")
    return [
        (f"{path}.{key}{within}{scope}", part)
        for key, part in list(descriptor.__get__(value).items())
        if module == "__main__" or not str(key).startswith("_")
        if not issubclass(type(part), _LEAVES)
    ]


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is dict or kind in _SEQUENCES:
        return list(itertools.islice(value.values() if kind is dict else value, _MOST_ITEMS + 1))
    if kind is types.FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__]
    if str(kind.__module__).startswith(_NOT_ENTERED):
        return ()
    return gc.get_referents(value)[: _MOST_ITEMS + 1]


def _storage(name: str, tensor: Any, remark: str = "") -> Iterator[Array]:
    try:
        storage = tensor.untyped_storage()
        place = storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # Sparse tensors, and those within torch.func, have none.
        return
    if storage.device.type == "cpu" and place[0]:
        yield Array(name, "torch", f"tensor {tuple(tensor.shape)}{remark}", *place)


class Claims:
    """Address ranges already counted, so that views of one buffer count once."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._ranges = sorted(ranges)

    def claim(self, array: Array) -> int:
        """Return the array's resident bytes, or 0 if it overlaps a range counted before."""
        if not array.address:
            return array.nbytes
        start, stop = array.address, array.address + array.nbytes
        position = bisect.bisect(self._ranges, (stop, 0))
        if position and self._ranges[position - 1][1] > start:
            return 0
        self._ranges.insert(position, (start, stop))
        return probes.resident(start, array.nbytes)
