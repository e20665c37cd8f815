"""SharpClaw's Fortran has one workspace for each dimension, which solvers take in turn."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_numbers = itertools.count()
# By the file of each Fortran module, what it has allocated.
_allocated: dict[str, "Workspace"] = {}


@dataclass
class Workspace:
    """The arrays that one solver needs in SharpClaw's Fortran. It pickles."""

    longest_line: int
    num_ghost: int
    num_waves: int
    lim_type: int
    char_decomp: int
    # A valid state, of shape (num_eqn,).
    filler: np.ndarray
    number: int = field(default_factory=_numbers.__next__)

    def is_in(self, fmod: Any) -> bool:
        """Say whether these are the arrays that the module has."""
        present = _allocated.get(fmod.__file__)
        return present is not None and present.number == self.number

    def allocate_in(self, fmod: Any) -> None:
        """Give the module these arrays in place of any others."""
        if self.is_in(fmod):
            return
        free(fmod)
        sizes = (self.longest_line, self.num_ghost, len(self.filler), self.num_waves)
        fmod.workspace.alloc_workspace(*sizes, self.char_decomp)
        fmod.reconstruct.alloc_recon_workspace(*sizes, self.lim_type, self.char_decomp)
        self.take_over(fmod)

    def take_over(self, fmod: Any) -> None:
        """Stand for the arrays that the module has just allocated."""
        _allocated[fmod.__file__] = self
        # No reconstruction reaches the outermost ghosts. Their values are never used, but a
        # Riemann solver that checks them, as euler_3D does, would stop on what the heap held.
        fmod.workspace.ql[...] = fmod.workspace.qr[...] = self.filler[:, np.newaxis]


def free(fmod: Any) -> None:
    """Free the arrays that some workspace has in the module."""
    present = _allocated.pop(fmod.__file__, None)
    if present is not None and fmod.workspace.work_alloc:  # PyClaw's `teardown` frees them too.
        fmod.workspace.dealloc_workspace(present.char_decomp)
        # The Fortran forgets to free those of type 3, which are the ones of plain WENO.
        kind = (2, 0) if present.lim_type == 3 else (present.lim_type, present.char_decomp)
        fmod.reconstruct.dealloc_recon_workspace(*kind)
