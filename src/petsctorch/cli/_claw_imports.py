"""Make a user's imports of PyClaw and PetClaw yield the parallel classes.

Clawpack's own modules must keep the serial ones: its classes name themselves in `super`, and
VisClaw reads whole frames. So nothing in Clawpack is replaced. Instead, any other importer gets
stand-ins for Clawpack's modules. PETSc starts only when the script first uses one, as it would
under plain Python.
"""

import builtins
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from petsctorch.cli._claw_mode import OURS, Mode, is_library

_PACKAGES = ("clawpack.pyclaw", "clawpack.petclaw")
_WATCHED = ("clawpack", "petsctorch", "petsc4py", "mpi4py")
# The classes from which a script may derive a solver of its own.
_HOME_OF_BASE = {"Solver": "solver", "ClawSolver": "classic", "SharpClawSolver": "sharpclaw"}
_ADDITIONS = ("ImplicitSource", "RiemannSolver", "hll_solver")
_import_module = importlib.import_module
_mode: Mode
_on_use: Callable[[ModuleType], None]


def redirect_imports(mode: Mode, on_use: Callable[[ModuleType], None]) -> None:
    """Redirect `import` and `importlib.import_module` for the rest of this process.

    `mode` hears of imports beforehand, and `on_use` gets `petsctorch.claw` before the script does.
    """
    global _mode, _on_use
    _mode, _on_use, plain_import = mode, on_use, builtins.__import__

    def redirecting_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level or not name.startswith(_WATCHED):
            return plain_import(name, globals, locals, fromlist, level)
        names = [name, *(f"{name}.{member}" for member in fromlist or ())]
        return _imported(names, lambda: plain_import(name, globals, locals, fromlist, level))

    def redirecting_import_module(name: str, package: str | None = None) -> ModuleType:
        return _imported(
            [importlib.util.resolve_name(name, package) if package else name],
            lambda: _import_module(name, package),
        )

    builtins.__import__ = redirecting_import
    importlib.import_module = redirecting_import_module


def _imported(names: list[str], load: Callable[[], ModuleType]) -> ModuleType:
    if not names[0].startswith(_WATCHED):
        return load()
    frame = sys._getframe(2)
    _mode.notice_import(names, frame.f_globals, frame.f_lineno)
    module = load()
    # `util.run_app_from_main` plots for scripts.
    if is_library(frame.f_globals) and frame.f_globals.get("__name__") != "clawpack.pyclaw.util":
        return module
    if any(name.startswith(OURS) for name in names):
        _claw()
    return _parallel(module)


def _claw() -> ModuleType:
    claw = _import_module(OURS)
    claw.Solution._reads_alone = _mode.is_petclaws
    _on_use(claw)
    return claw


class _StandIn(ModuleType):
    """One of Clawpack's modules, in which only the parallel classes differ."""

    def __getattribute__(self, name: str) -> Any:
        # Importing these from `petsctorch.claw` would cost a serial script its whole arrays.
        if name in _ADDITIONS and _real(self).__name__ in _PACKAGES:
            return getattr(_claw(), name)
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
            return _claw().plot
        # What the examples import is redirected already, and compiled modules hold no class.
        is_python = (getattr(value, "__file__", None) or "").endswith(".py")
        is_redirected = name == "clawpack" or (
            name.startswith(_PACKAGES) and ".examples" not in name
        )
        return _stand_in(name) if is_redirected and is_python else value
    if isinstance(value, type) and value.__module__.startswith(_PACKAGES):
        claw = _claw()
        if value.__module__ == "clawpack.petclaw.controller":
            return claw.controller.PetClawController
        if value.__module__ == "clawpack.petclaw.solution" and _mode.is_petclaws:
            return claw.solution.PetClawSolution
        if value.__module__ == "clawpack.pyclaw.geometry" and value.__name__ == "Domain":
            _mode.notice_serial_domain()
        if value.__name__ in claw.__all__:
            return getattr(claw, value.__name__)
        if value.__name__ in _HOME_OF_BASE:
            return getattr(getattr(claw, _HOME_OF_BASE[value.__name__]), value.__name__)
    return value
