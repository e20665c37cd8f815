"""The constants of a Fortran Riemann solver, for the torch solver that stands in for it.

PyClaw copies `problem_data` into the module's common block at set-up, and never again unless the
script asks. All solvers share that block, so each stand-in keeps values of its own.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from petsctorch.claw import compiled

# By module, what its block held when a solver last wrote or read it.
_seen: dict[ModuleType, dict[str, np.ndarray]] = {}


def look_at(module: Any) -> dict[str, np.ndarray]:
    """Return a copy of the block's values, which from now on are nothing new."""
    is_clawpacks = compiled.is_compiled(module) and compiled.is_clawpacks(module)
    variables = compiled.variables_of(module) if is_clawpacks else {}
    values = {
        name: value
        for (block, name), value in variables.items()
        if block == "cparam" and value is not None
    }
    if values:
        _seen[module] = values
    return dict(values)


class CommonBlock:
    """One solver's copy of a module's block, made just after the solver has filled that."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self.values = look_at(module)

    def follow(self, is_meant: Callable[[str, np.ndarray], bool]) -> None:
        """Take up each value that has since been written to the block and is meant for us."""
        if self.values:
            before = _seen[self._module]
            for name, value in look_at(self._module).items():
                if value.tobytes() != before[name].tobytes() and is_meant(name, value):
                    self.values[name] = value
