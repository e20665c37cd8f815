"""Modules made by f2py: the variables that they hold, and their twins on other ranks."""

import functools
import importlib.machinery
import importlib.util
import io
import pickle
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

# By common block or Fortran module, and name. None is an array that is not allocated.
Variables = dict[tuple[str, str], np.ndarray | None]

_SOLVER_ROUTINE = re.compile(r"(rp|rpn|rpt|rptt|tfluct)\d")
_SHARPCLAWS_SCRATCH = ("workspace", "reconstruct")
# Only its docstring lists a block's allocatable arrays.
_VARIABLE = re.compile(r"^(\w+) : '\w'-", re.MULTILINE)


def is_compiled(thing: object) -> bool:
    """Say whether this is a module that another process could load from its file."""
    loader = getattr(thing, "__loader__", None)
    return isinstance(loader, importlib.machinery.ExtensionFileLoader)


def is_clawpacks(module: ModuleType) -> bool:
    """Say whether Clawpack itself built this module."""
    return module.__name__.startswith("clawpack.") and ".examples." not in module.__name__


def _members(owner: object) -> Iterator[tuple[str, Any]]:
    return ((name, part) for name, part in vars(owner).items() if type(part).__name__ == "fortran")


def _is_routine(member: object) -> bool:
    # Asking for `_cpointer` would add it to a block of one variable, and PyClaw would miss a value.
    return not any(_members(member)) and not _VARIABLE.search(member.__doc__ or "")


@functools.cache
def other_routines(module: ModuleType) -> list[str]:
    """Return what Python can call in a module, Riemann solvers aside."""
    members = list(_members(module))
    inner = [pair for _, part in members if not _is_routine(part) for pair in _members(part)]
    return [
        name
        for name, part in (*members, *inner)
        if _is_routine(part) and not _SOLVER_ROUTINE.fullmatch(name)
    ]


@functools.cache
def _variable_names(module: ModuleType) -> list[tuple[str, str]]:
    scratch = _SHARPCLAWS_SCRATCH if hasattr(module, "clawparams") else ()
    return [
        (block, name)
        for block, part in _members(module)
        if not _is_routine(part) and block not in scratch
        for name in _VARIABLE.findall(part.__doc__)
    ]


def variables_of(module: ModuleType) -> Variables:
    """Return copies of a module's variables, less its scratch space."""
    values = {key: getattr(getattr(module, key[0]), key[1]) for key in _variable_names(module)}
    return {key: None if value is None else value.copy("F") for key, value in values.items()}


def restore(module: ModuleType, variables: Variables) -> None:
    """Set a module's variables to what `variables_of` returned."""
    for (block, name), value in variables.items():
        part = getattr(module, block)
        present = getattr(part, name)
        if present is not None and value is not None and present.shape == value.shape:
            present[...] = value
        else:
            setattr(part, name, value)


def has_changed(module: ModuleType, variables: Variables) -> bool:
    """Say whether a module's variables differ from what `variables_of` returned."""

    def bits(values: Variables) -> list[bytes | None]:
        return [None if value is None else value.tobytes("F") for value in values.values()]

    return bits(variables_of(module)) != bits(variables)


def dumps(thing: object) -> bytes:
    """Pickle something that holds compiled modules. Unpickling loads them, with their variables."""
    stream = io.BytesIO()
    _Pickler(stream).dump(thing)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, ModuleType):
            return NotImplemented
        source: Any = thing.__loader__
        return _twin, (source.name, source.path, variables_of(thing))


def _twin(name: str, file: str, variables: Variables) -> ModuleType:
    module = _load(name, file)
    restore(module, variables)
    return module


@functools.cache
def _load(name: str, file: str) -> ModuleType:
    # By its file, since only rank 0 has the script's `sys.path`.
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
