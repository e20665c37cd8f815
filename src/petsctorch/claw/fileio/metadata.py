"""The dictionaries that Clawpack pickles beside a frame, read without running anything in them.

Every name in a pickle is loaded as an inert record. Numbers and NumPy arrays are then built from
their records here, and anything else is left out.
"""

import contextlib
import io
import pickle
import pickletools
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, cast

import numpy as np

from petsctorch.claw.state import State, stored

_PROTOCOL = 4
_CLAIMING_MEMORY = ("PUT", "LONG_BINPUT", "FRAME")
# Of what petsctorch adds to Clawpack's layouts. Clawpack's own frames have no such key.
_VERSION_KEY, _VERSION = "petsctorch_version", 1
_PYCLAWS_KEYS = (
    *("t", "num_eqn", "nstates", "num_aux", "num_dim"),
    *("write_aux", "problem_data", "mapc2p"),
)


def describe(state: State) -> dict[str, Any]:
    """Return what a restart needs beside the arrays, as far as pickle can store it."""
    data = {key: value for key, value in state.problem_data.items() if _can_be_stored(value)}
    if left_out := [key for key in state.problem_data if key not in data]:
        warnings.warn(f"problem_data {left_out} cannot be saved in a frame", stacklevel=1)
    described = {_VERSION_KEY: _VERSION, "problem_data": data, "index_capa": int(state.index_capa)}
    # A lambda has no name to be stored under. Readers do without, as for Fortran Clawpack's files.
    if _can_be_stored(state.grid.mapc2p):
        described["mapc2p"] = state.grid.mapc2p
    return described


def describe_frame(states: list[State], main: str, with_aux: bool) -> dict[str, Any]:
    """Return the first dictionary of a .pkl file."""
    first = states[0]
    return describe(first) | {
        "t": first.t,
        "num_eqn": len(stored(first, main)),
        "nstates": len(states),
        "num_aux": first.num_aux,
        "num_dim": first.num_dim,
        "write_aux": with_aux,
    }


def as_pyclaws(described: dict[str, Any]) -> dict[str, Any]:
    """Return serial PyClaw's form of what `describe_frame` returned, unless a capacity is lost."""
    if described["index_capa"] >= 0:
        return described
    return {key: described[key] for key in _PYCLAWS_KEYS if key in described}


def _can_be_stored(value: object) -> bool:
    try:
        dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def dumps(*values: object) -> bytes:
    """Return the pickles of some values, one after another."""
    return b"".join(pickle.dumps(value, _PROTOCOL) for value in values)


def loads(pickles: bytes) -> list[dict[str, Any]]:
    """Return the dictionaries in some pickles, with only plain data and a known `mapc2p`."""
    stream = io.BytesIO(pickles)
    with _naming_damage():
        dictionaries = [_load_next(stream, len(pickles))]
        version = dictionaries[0].get(_VERSION_KEY, _VERSION)
    if version != _VERSION:
        raise ValueError(
            f"it has frame format {version!r:.20}, but this release of petsctorch "
            f"reads only format {_VERSION}"
        )
    with _naming_damage():
        while stream.tell() < len(pickles):
            dictionaries.append(_load_next(stream, len(pickles)))
        return [_cleaned(dictionary) for dictionary in dictionaries]


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Damaged pickles raise errors of almost every kind.
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"its metadata is damaged ({cause})") from error


def _load_next(stream: io.BytesIO, size: int) -> Any:
    # The loader allocates on the word of a length or a memo's index. This walk does not.
    start = stream.tell()
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name in _CLAIMING_MEMORY and cast(int, argument) > size:
            raise ValueError(f"{opcode.name} {argument} in {size} bytes")
    stream.seek(start)
    return _InertLoader(stream, encoding="latin1").load()


class _Record(dict[Any, Any]):
    """Stands for a function or class in a pickle, and for the result of calling it."""

    module: ClassVar[str]
    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def append(self, item: Any) -> None:
        """Let a subclass of list be loaded, and forget its items."""


class _InertLoader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Record", (_Record,), {"module": module, "name": name})


def _cleaned(dictionary: dict[str, Any]) -> dict[str, Any]:
    mapping = dictionary.pop("mapc2p", None)
    problem_data = dictionary.pop("problem_data", None) or {}
    cleaned = {**_plain(dictionary), "problem_data": {}}
    for key, value in problem_data.items():
        try:
            cleaned["problem_data"][_plain(key)] = _plain(value)
        except TypeError as error:
            warnings.warn(f"problem_data[{key!r}] was not restored: {error}", stacklevel=1)
    if isinstance(mapping, type) and issubclass(mapping, _Record):
        # Nothing is imported on a file's word: the script must have defined the function.
        # It reaches the other ranks by its name, as it would reach a file.
        function = vars(sys.modules.get(mapping.module, object)).get(mapping.name)
        if isinstance(function, types.FunctionType) and _can_be_stored(function):
            cleaned["mapc2p"] = function
    if mapping is not None and "mapc2p" not in cleaned:
        warnings.warn("the frame's mapc2p is not defined here: set grid.mapc2p", stacklevel=1)
    return cleaned


def _plain(value: Any) -> Any:
    if isinstance(value, _Record | type):
        return _built(value)
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(_plain, value))
    return value


def _built(record: Any) -> Any:
    if isinstance(record, _Record):
        match record.module.partition(".")[0], record.name:
            case "builtins" | "__builtin__", "complex":
                return complex(*record.arguments)
            case "_codecs", "encode":  # How protocols 0 to 2 store bytes.
                return record.arguments[0].encode("latin1")
            case "collections", "OrderedDict":
                return _plain(dict(record))
            case "numpy", "scalar":
                return _array(*record.arguments)[0]
            case "numpy", "_reconstruct":
                _, shape, dtype, is_fortran, data = record.state
                return _array(dtype, data).reshape(shape, order="F" if is_fortran else "C")
            case "numpy", "_frombuffer":
                data, dtype, shape, order = record.arguments[:4]
                return _array(dtype, data).reshape(shape, order=order)
    raise TypeError(f"{record.module}.{record.name} is not plain data")


def _array(dtype_record: _Record, data: Any) -> np.ndarray:
    dtype = np.dtype(dtype_record.state[1] + dtype_record.arguments[0])
    if dtype.kind not in "biufcSU":
        raise TypeError(f"an array of {dtype} is not plain data")
    raw = data.encode("latin1") if isinstance(data, str) else _plain(data)
    return np.frombuffer(raw, dtype).copy()
