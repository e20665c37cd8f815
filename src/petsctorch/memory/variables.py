"""Find the arrays, tensors and PETSc objects that a program's variables lead to.

Neither NumPy nor torch lists its live arrays, and tracing every allocation would be slow. The
search is bounded, and imports nothing.
"""

import bisect
import collections
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from petsctorch.memory import probes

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


def program_variables(frame: types.FrameType | None, folder: str) -> list[tuple[str, Any]]:
    """Return the script's globals, the locals from `frame` up, and the user's modules' globals."""
    found = list(vars(sys.modules["__main__"]).items())
    callers = []
    while frame:
        callers.append(frame)
        frame = frame.f_back
    for caller in reversed(callers):
        is_ours = str(caller.f_globals.get("__name__")).startswith("petsctorch.memory")
        if caller.f_code.co_flags & inspect.CO_OPTIMIZED and not is_ours:
            found += _locals(caller)
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and name != "__main__":
            path = vars(module).get("__file__") or ""
            if path.startswith(f"{folder}/{name.partition('.')[0]}"):
                found += [(f"{name}.{key}", value) for key, value in vars(module).items()]
    return [(name, value) for name, value in found if not name.endswith("__")]


def _locals(frame: types.FrameType) -> list[tuple[str, Any]]:
    snapshot = frame.f_locals
    found = [(f"{name} in {frame.f_code.co_name}()", value) for name, value in snapshot.items()]
    # Before Python 3.13 the frame keeps this copy, which would keep the user's arrays alive. It
    # must stay if the program holds it too, or if a tracer will write it back.
    only_ours = sys.getrefcount(snapshot) == 3 and not (sys.gettrace() or sys.getprofile())
    if type(snapshot) is dict and only_ours:
        snapshot.clear()
    return found


class Search:
    """Visits each object once, over any number of calls to `follow`."""

    def __init__(self) -> None:
        self.petsc_objects: list[tuple[str, Any]] = []
        self._seen: dict[int, Any] = {}
        self._ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
        self._tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        self._petsc: Any = getattr(sys.modules.get("petsc4py.PETSc"), "Object", ())

    def follow(self, variables: Iterable[tuple[str, Any]]) -> Iterator[Array]:
        """Yield the arrays not found before, nearest to a variable first."""
        queue = collections.deque((name, value, 0) for name, value in variables)
        while queue and len(self._seen) < _MOST_VISITS:
            name, value, depth = queue.popleft()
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
                    queue.appendleft((name, value.base, depth))
                continue
            if kind in _BUILT_IN and sys.getsizeof(value) > _LARGE:
                description = f"{kind.__name__} of {len(value):,}"
                yield Array(name, "python", description, 0, sys.getsizeof(value))
            elif (str(kind.__module__), kind.__name__) in _WITH_BUFFER:
                yield Array(name, "python", kind.__name__, 0, memoryview(value).nbytes)
            elif issubclass(kind, self._tensor):
                yield from _storage(name, value)
            elif issubclass(kind, self._petsc):
                self.petsc_objects.append((name, value))
            if depth < _DEEPEST:
                parts = _parts(value)
                queue.extend(
                    (name, p, depth + 1) for p in parts if not issubclass(type(p), _LEAVES)
                )


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is dict or kind in _SEQUENCES:
        return list(itertools.islice(value.values() if kind is dict else value, _MOST_ITEMS))
    if kind is types.FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__]
    if str(kind.__module__).startswith(_NOT_ENTERED):
        return ()
    return gc.get_referents(value)[:_MOST_ITEMS]


def _storage(name: str, tensor: Any) -> Iterator[Array]:
    try:
        storage = tensor.untyped_storage()
        place = storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # Sparse tensors, and those within torch.func, have none.
        return
    if storage.device.type == "cpu" and place[0]:
        yield Array(name, "torch", f"tensor {tuple(tensor.shape)}", *place)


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
