"""Each species' size on the whole grid, and the tolerances and units that follow from it."""

import numpy as np
import torch
from mpi4py import MPI

from petsctorch.kernels.norms import column_norms
from petsctorch.models.stepping import sizes

# The default atol is at most this share of a species' size, so a loose rtol spares no small value.
_LOOSEST = 1e-6
# Units are chosen again once they are off by this many factors of two: between species, or at all.
_UNEVEN, _STALE = 10, 60
# Species within this many share one unit, and so keep the norms that a program by hand would have.
_ALIKE = 3
_EMPTY = 1e-3


def extremes(comm: MPI.Intracomm, values: torch.Tensor, flag: bool = False) -> np.ndarray:
    """Return (2, species), the lowest and highest of (cells, species) on all ranks. Collective.

    They are infinite where there is a NaN, and for all species if any rank raises `flag`.
    """
    lowest, highest, squares = column_norms(values)
    both = np.stack([-lowest, highest])
    both[:, np.isnan(squares) | flag] = np.inf
    comm.Allreduce(MPI.IN_PLACE, both, MPI.MAX)
    return both * [[-1], [1]]


class Tolerances:
    """The error allowed in each species. Arrays are (species,), in the user's units.

    With no `atol` given, it follows the rules of `sizes`, for the largest value on the grid.
    """

    def __init__(self, rtol: float, atol: np.ndarray | None, species: int) -> None:
        self.rtol, self._given = rtol, atol
        self._share = min(rtol or _LOOSEST, _LOOSEST)
        self.lowest, self._highest, self.largest, self.peak = np.zeros((4, species))
        # An assumed size is infinite during the trial that finds it.
        self.assumed, self.term_sizes = np.zeros((2, species))

    @property
    def follow_state(self) -> bool:
        return self._given is None

    @property
    def known_sizes(self) -> np.ndarray:
        return np.maximum(self.largest, sizes.FADED * self.peak)

    @property
    def atol(self) -> np.ndarray:
        if self._given is not None:
            return np.broadcast_to(self._given, self.peak.shape)
        size = np.maximum(self.known_sizes, self.assumed)
        return np.maximum(self._share * size + sizes.ROUNDING * self.term_sizes, sizes.LEAST)

    @property
    def has_empty_cells(self) -> bool:
        """Whether a species of one sign is far below its size somewhere, as ahead of a front."""
        return bool(
            (np.minimum(abs(self.lowest), abs(self._highest)) <= _EMPTY * self.largest).any()
        )

    def observe(self, lowest: np.ndarray, highest: np.ndarray) -> None:
        self.lowest, self.largest = lowest, np.maximum(-lowest, highest)
        self.peak, self._highest = np.maximum(self.peak, self.largest), highest

    def begin_step(self, *, trial_for_all: bool = False) -> None:
        """Let the next step find the size of each species that has none."""
        unknown = (self.known_sizes == 0) | trial_for_all
        self.assumed = np.where(unknown & self.follow_state, np.inf, 0.0)

    def lower_assumed_sizes(self) -> bool:
        """Correct those that the state has not borne out, and say whether there were any."""
        wrong = (self.assumed > sizes.OVERESTIMATE * self.largest) & (self.largest > 0)
        self.assumed = np.where(wrong, self.largest, self.assumed)
        return bool(wrong.any())

    def units(self, present: np.ndarray, *, exactly: bool = False) -> np.ndarray:
        """Return powers of two near the species' sizes, or `present` itself if those will do.

        Powers of two change no digit of the state.
        """
        size = self.largest + self.atol / (self.rtol or _LOOSEST)
        is_known = np.isfinite(size) & (np.maximum(self.known_sizes, self.assumed) > 0)
        is_known |= not self.follow_state
        exponents = np.log2(np.where(is_known, size, present)).round().clip(-500, 500)
        wanted = np.exp2(np.where(np.ptp(exponents) <= _ALIKE, exponents.max(), exponents))
        change = np.log2(wanted / present)[is_known]
        is_near = not change.size or (np.ptp(change) <= _UNEVEN and abs(change).max() <= _STALE)
        return present if is_near and not exactly else wanted
