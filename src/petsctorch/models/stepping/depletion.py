"""Let a reactant run out.

A sink such as -a^¼, -[a > 0] or -a / (a + K) with a small K ends abruptly at a = 0. Newton's
iterates then jump back and forth across zero, or settle beyond it where the sink goes on. For a
species that shows such a sink, and only once it has caused trouble:

- An iterate stops at zero if the rate there is not negative.
- In a thin band above zero, the Jacobian has the slope of the chord across the band. A cell there
  consumes just what flows in, and its products get the same amount, which is Filippov's solution.

The rates themselves never change.
"""

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.models.stepping.system import System, by_cell
from petsctorch.runtime.together import lowest_rank

# Multiples of the species' absolute tolerance: the band, the most that an iterate may lose by
# stopping at zero, and the least negative value that shows a species to have a sign of its own.
_BAND, _CUT, _SIGNED = 1e-3, 0.1, 10.0
# A sink is abrupt if it rises this much more across the band than across the next one.
_BEND = 1.1
# How far below zero to look for a sink that goes on, as a share of the species' size.
_BEYOND = 0.01


class Depletion:
    """Arrays are (species,), in the system's units. The methods are collective."""

    def __init__(self, system: System, comm: MPI.Intracomm, start: PETSc.Vec) -> None:
        """`start` holds the state at the start of each step."""
        self._system, self._comm, self._start = system, comm, start
        species = start.getBlockSize()
        self._abrupt, self._watched = np.zeros((2, species), dtype=bool)
        self._atol, self._lowest, self._examined_at = np.zeros((3, species))
        self.is_active, self.is_settled = False, True

    def begin_step(self, atol: np.ndarray, lowest: np.ndarray) -> None:
        self._atol, self._lowest = atol, lowest
        self._watched = self._abrupt & (lowest >= -_SIGNED * atol) & np.isfinite(atol)
        self.is_active = bool(self._watched.any())
        self._system.amend_blocks = self._amend_blocks if self.is_active else None

    def finds_new_sinks(
        self, time: float, lowest: np.ndarray, largest: np.ndarray, newton_failed: bool
    ) -> bool:
        """Examine the species that may have troubled a step; if so, it must be taken again."""
        has_fallen = lowest < np.minimum(-_BAND * self._atol, 2 * self._examined_at)
        self._examined_at = np.where(has_fallen, lowest, np.maximum(self._examined_at, lowest))
        suspect = (has_fallen | newton_failed) & ~self._abrupt & np.isfinite(self._atol)
        suspect &= self._lowest >= -_SIGNED * self._atol
        if not suspect.any():
            return False
        found = np.zeros_like(suspect)
        for species in np.flatnonzero(suspect).tolist():
            below = min(-_BEYOND * largest[species], lowest[species])
            found[species] = self._is_abrupt(time, species, below)
        self._comm.Allreduce(MPI.IN_PLACE, found, MPI.LOR)
        self._abrupt |= found
        if found.any():
            start = by_cell(self._start, "rw")
            start.masked_fill_((start < 0) & self._tensor(found), 0.0)
        return bool(found.any())

    def mend(self, time: float, v: PETSc.Vec) -> bool:
        """Lift a step's small overshoots to zero; return False if there are larger ones."""
        wrong = self._overshoots(time, by_cell(v, "r"))
        values = by_cell(v, "rw")
        is_far = bool((wrong & (values < -self._tensor(_SIGNED * self._atol))).any())
        values.masked_fill_(wrong, 0.0)
        return lowest_rank(self._comm, is_far) is None

    def exhausted(self, time: float, v: PETSc.Vec) -> int | None:
        """Return a species that has run out at an abrupt sink on this rank. Not collective."""
        values = by_cell(v, "r")
        for species in np.flatnonzero(self._watched).tolist():
            is_gone = values[:, species] <= _BAND * self._atol[species]
            if is_gone.any() and (is_gone & self._chord(time, values, species)[2]).any():
                return species
        return None

    def limit_update(self, v: PETSc.Vec, update: PETSc.Vec) -> bool:
        """Shorten Newton's `update`, which is subtracted from `v`, and note whether it settled."""
        if not self.is_active or self._system.solves_for_slope:
            return False
        old, step = by_cell(v, "r"), by_cell(update, "rw")
        new, band = old - step, self._tensor(_BAND * self._atol)
        wrong = self._overshoots(self._system.stage_time, new)
        torch.where(wrong, old, step, out=step)
        # Steps along a steep slope are short however far they have to go.
        is_climbing = (new > band) & (new > _BEND * old)
        is_leaving = (new < 0) & (old >= 0) & ~wrong
        is_cut = wrong & (new < -self._tensor(_CUT * self._atol))
        unsettled = ((is_climbing | is_leaving | is_cut) & self._tensor(self._watched)).any()
        self.is_settled = lowest_rank(self._comm, bool(unsettled)) is None
        return True

    def _overshoots(self, time: float, new: torch.Tensor) -> torch.Tensor:
        """Mark the entries that went below zero although their whole rate there is not negative."""
        crossed = (new < 0) & (by_cell(self._start, "r") >= 0) & self._tensor(self._watched)
        if lowest_rank(self._comm, bool(crossed.any())) is None:
            return crossed
        stopped, rates = self._start.duplicate(), self._start.duplicate()
        by_cell(stopped, "w").copy_(new).masked_fill_(crossed, 0.0)
        self._system.rates(time, stopped, rates)
        crossed &= by_cell(rates, "r") >= 0
        stopped.destroy()
        rates.destroy()
        return crossed

    def _is_abrupt(self, time: float, species: int, below: float) -> bool:
        v = by_cell(self._start, "r")
        # A partner that errors have made negative would turn any smooth sink round.
        v = v.masked_fill((v < 0) & self._tensor(self._lowest >= -_SIGNED * self._atol), 0.0)
        at_zero, _, is_steep = self._chord(time, v, species)
        beyond = self._rates_with(time, v, species, below)[:, species]
        return bool(((at_zero[:, species] >= 0) & (is_steep | ~(beyond >= 0))).any())

    def _amend_blocks(self, time: float, v: torch.Tensor, blocks: torch.Tensor) -> None:
        """`blocks`, (cells, n, n), hold minus the local rates' Jacobian, and nothing else yet."""
        for species in np.flatnonzero(self._watched).tolist():
            in_band = (v[:, species] >= 0) & (v[:, species] <= _BAND * self._atol[species])
            if in_band.any():
                _, slopes, is_steep = self._chord(time, v, species)
                column = blocks[:, :, species]
                column.copy_(torch.where((in_band & is_steep)[:, None], -slopes, column))

    def _chord(self, time: float, v: torch.Tensor, species: int) -> tuple[torch.Tensor, ...]:
        """Return the rates at zero, their slopes across the band, and where the sink is abrupt."""
        band = _BAND * self._atol[species]
        zero, one, two = (self._rates_with(time, v, species, k * band) for k in range(3))
        first, second = (zero - one)[:, species], (one - two)[:, species]
        is_steep = (first > _BEND * second.clamp(min=0)) & (first > 1e-9 * zero[:, species].abs())
        return zero, (one - zero) / band, is_steep

    def _rates_with(self, time: float, v: torch.Tensor, species: int, value: float) -> torch.Tensor:
        changed = v.clone()
        changed[:, species] = value
        return self._system.local_rates(time, changed)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._system.device)
