"""Light grids, zero-copy torch tensors and fast block preconditioners for petsc4py.

The public names are listed in `__init__.pyi`. Each is imported on first use, because torch alone
costs a rank about 190 MiB and several seconds. Every other module is private.
"""

from typing import Any

import lazy_loader

from petsctorch._extras import naming_missing_extra

_resolve, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# Their backward passes may come from any thread if mpi4py starts MPI, but not if PETSc does.
_DIFFERENTIABLE = {"PDE", "ReactionDiffusion", "solve_stencil", "steady_state", "trajectory"}


def __getattr__(name: str) -> Any:
    with naming_missing_extra():
        if name in _DIFFERENTIABLE:
            import mpi4py.MPI  # noqa: F401
        value = _resolve(name)
    globals()[name] = value
    return value
