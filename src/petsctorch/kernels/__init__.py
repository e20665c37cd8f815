"""Batched algebra on torch tensors. Needs neither PETSc nor MPI.

The public names are listed in `__init__.pyi`, and each is imported on first use.
"""

from typing import Any

import lazy_loader

_resolve, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, _resolve(name))
