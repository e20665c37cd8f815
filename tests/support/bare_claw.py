"""Importing this lets `claw.riemann` and `claw.sweeps` load where MPI and Clawpack must not.

They need only torch, but the package above them starts both.
"""

import importlib.util
import sys

if "petsctorch.claw" not in sys.modules:
    _spec = importlib.util.find_spec("petsctorch.claw")
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    importlib.import_module("petsctorch.claw.sweeps")
    del sys.modules[_spec.name]  # Whoever wants the real one can still have it.
