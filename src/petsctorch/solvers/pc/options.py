"""The `-pc_torch_` options of a preconditioner."""

import ctypes
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from petsc4py import PETSc

from petsctorch.runtime import libpetsc


@dataclass(frozen=True)
class Option:
    """A setting: the keyword `name` in Python, and `-pc_torch_name` in the options database.

    `parse` takes text or a Python value, and raises ValueError with what it expected.
    """

    name: str
    default: Any
    parse: Callable[[Any], Any]
    help: str

    def flag(self, prefix: str = "") -> str:
        return f"-{prefix}pc_torch_{self.name}"

    def checked(self, value: Any, spelling: str) -> Any:
        try:
            return self.parse(value)
        except ValueError as expected:
            raise ValueError(f"{spelling} must be {expected}, not {value!r}") from None


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if str(value).lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value).lower()

    return parse


def positive_integer(value: Any) -> int:
    if not (isinstance(value, numbers.Integral) or str(value).isdecimal()) or int(value) < 1:
        raise ValueError("a positive integer")
    return int(value)


def boolean(value: Any) -> bool:
    """Read PETSc's spellings; an option given with no value is true."""
    word = str(value).lower()
    if word not in ("", "1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("", "1", "true", "yes", "on")


def read_options(options: Iterable[Option], prefix: str) -> dict[str, Any]:
    """Return the settings that the options database gives under `prefix`."""
    database = PETSc.Options()
    return {
        option.name: option.checked(database.getString(flag, ""), flag)
        for option in options
        if database.hasName(flag := option.flag(prefix))
    }


def help_is_wanted() -> bool:
    wanted = ctypes.c_int()
    libpetsc.call("PetscOptionsHasHelp", None, ctypes.byref(wanted))
    return bool(wanted.value)
