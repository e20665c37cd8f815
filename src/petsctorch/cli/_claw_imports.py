"""Make a user's imports of PyClaw and PetClaw yield the parallel classes.

Clawpack's own modules must keep the serial ones: its classes name themselves in `super`, and
VisClaw reads whole frames. So nothing in Clawpack is replaced. Instead, any other importer gets
stand-ins for Clawpack's modules. PETSc starts only when the script first uses one, as it would
under plain Python.
"""

import builtins
import functools
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_PACKAGES = ("clawpack.pyclaw", "clawpack.petclaw")
# The classes from which a script may derive a solver of its own.
_HOME_OF_BASE = {"Solver": "solver", "ClawSolver": "classic", "SharpClawSolver": "sharpclaw"}
_import_module = importlib.import_module


def redirect_imports() -> None:
    """Redirect `import` and `importlib.import_module` for the rest of this process."""
    plain_import = builtins.__import__

    def redirecting_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        module = plain_import(name, globals, locals, fromlist, level)
        return _as_seen_by(globals, module) if name.startswith("clawpack") else module

    def redirecting_import_module(name: str, package: str | None = None) -> ModuleType:
        return _as_seen_by(sys._getframe(1).f_globals, _import_module(name, package))

    builtins.__import__ = redirecting_import
    importlib.import_module = redirecting_import_module


def _as_seen_by(importer: Mapping[str, Any] | None, module: ModuleType) -> ModuleType:
    name = (importer or {}).get("__name__") or "clawpack"
    is_library = name.partition(".")[0] in ("clawpack", "petsctorch")
    # The examples are scripts, and `util.run_app_from_main` plots for scripts.
    if is_library and not name.startswith(("clawpack.pyclaw.examples", "clawpack.pyclaw.util")):
        return module
    return _parallel(module)


class _StandIn(ModuleType):
    """One of Clawpack's modules, in which only the parallel classes differ."""

    def __getattribute__(self, name: str) -> Any:
        return _parallel(getattr(_real(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_real(self), name, value)

    def __dir__(self) -> list[str]:
        return dir(_real(self))


def _real(stand_in: _StandIn) -> ModuleType:
    return sys.modules[ModuleType.__getattribute__(stand_in, "__name__")]


_stand_in = functools.cache(_StandIn)


def _parallel(value: Any) -> Any:
    """Return the parallel counterpart of something in Clawpack, or the thing itself."""
    if isinstance(value, ModuleType):
        name = value.__name__
        if name in (f"{package}.plot" for package in _PACKAGES):
            return _import_module("petsctorch.claw").plot
        # What the examples import is redirected already, and compiled modules hold no class.
        is_python = (getattr(value, "__file__", None) or "").endswith(".py")
        is_redirected = name == "clawpack" or (
            name.startswith(_PACKAGES) and ".examples" not in name
        )
        return _stand_in(name) if is_redirected and is_python else value
    if isinstance(value, type) and value.__module__.startswith(_PACKAGES):
        claw = _import_module("petsctorch.claw")
        if value.__module__ == "clawpack.petclaw.controller":
            return claw.controller.PetClawController
        if value.__name__ in claw.__all__:
            return getattr(claw, value.__name__)
        if value.__name__ in _HOME_OF_BASE:
            return getattr(getattr(claw, _HOME_OF_BASE[value.__name__]), value.__name__)
    return value
