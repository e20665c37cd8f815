"""The steps of a solve, kept for its adjoint within a budget.

PETSc's TSTrajectory cannot do this. In memory it ignores its limit under adaptive steps, and needs
the package revolve under fixed ones; on disk it has no limit. Neither follows a solve that changes
its units or takes accepted steps again, and both can be freed only by all ranks together.
"""

import tempfile
import weakref
from array import array
from collections.abc import Sequence
from fractions import Fraction
from io import BufferedRandom
from typing import NamedTuple

import numpy as np
from petsc4py import PETSc

from petsctorch.models.stepping.stepper import Taken

_NUMBERS = 10


class Step(NamedTuple):
    """As for `Taken`. A step is blind if the error control could not see how changes would grow.

    It is long if it could pass over an event in time.
    """

    start: tuple[float, float]  # A sum, since the clock is finer than a float.
    length: float
    bounds: tuple[float, float]
    place: int
    has_stages: bool
    is_blind: bool
    is_long: bool
    exhausted: int | None
    units: np.ndarray
    atol: np.ndarray

    def time_at(self, on_clock: float) -> float:
        """Return the user's time, for a clock that is 0 as the step begins."""
        return min(max(self.start[0] + (self.start[1] + on_clock), self.bounds[0]), self.bounds[1])


class Tape:
    """A stack of this rank's states: the first in memory, and the rest in a file with no name.

    It holds no PETSc object, and nothing here is collective. The budgets count states.

    Args:
        on_disk: Once the file has so many, a step keeps only its start, and not its stages.
        folder: Where the file lies; by default, in the system's folder for temporary files.
    """

    def __init__(self, species: int, in_memory: int, on_disk: float, folder: str | None) -> None:
        self._in_memory, self._with_stages, self._folder = in_memory, in_memory + on_disk, folder
        # Objects for each step would outweigh the states of a small grid.
        self._rows, self._width = array("d"), _NUMBERS + 2 * species
        self._states: list[np.ndarray] = []
        self._count = 0
        self._file: BufferedRandom | None = None

    def __len__(self) -> int:
        return len(self._rows) // self._width

    def __getitem__(self, number: int) -> Step:
        first = number % len(self) * self._width
        row = self._rows[first : first + self._width]
        high, low, length, earliest, latest, place, *flags, exhausted = row[:_NUMBERS]
        units, atol = np.array(row[_NUMBERS:]).reshape(2, -1)
        has_stages, is_blind, is_long = map(bool, flags)
        kinds = has_stages, is_blind, is_long, None if exhausted < 0 else int(exhausted)
        return Step((high, low), length, (earliest, latest), int(place), *kinds, units, atol)

    def rewind(self, time: Fraction) -> None:
        """Forget the steps from `time` onwards."""
        while len(self) and (last := self[-1]).start >= _parts(time):
            self._count = last.place
            del self._rows[-self._width :], self._states[self._count :]

    def add(
        self, taken: Taken, stages: Sequence[PETSc.Vec], *, is_blind: bool, is_long: bool
    ) -> None:
        has_stages = not is_blind and self._count + len(stages) <= self._with_stages
        exhausted = -1 if taken.exhausted is None else taken.exhausted
        row = *_parts(taken.start), taken.length, *taken.bounds, self._count, has_stages, is_blind
        for vec in [taken.before] * (is_long or not has_stages) + list(stages) * has_stages:
            self._push(vec.array_r)
        self._rows.extend([*row, is_long, exhausted, *taken.units, *taken.atol])

    def read_start(self, step: Step, vec: PETSc.Vec) -> None:
        """Only a step that is long, or has no stages, keeps it."""
        self._read(step.place, [vec])

    def read_stages(self, step: Step, vecs: Sequence[PETSc.Vec]) -> None:
        self._read(step.place + step.is_long, vecs)

    def _read(self, first: int, vecs: Sequence[PETSc.Vec]) -> None:
        for place, vec in enumerate(vecs, first):
            with vec as values:
                if place < self._in_memory:
                    values[:] = self._states[place]
                elif self._file_at(place, values).readinto(values.data) < values.nbytes:
                    raise OSError("the file of a trajectory's states has lost some")

    def _push(self, values: np.ndarray) -> None:
        if self._count < self._in_memory:
            self._states.append(values.copy())
        else:
            try:
                file = self._file_at(self._count, values)
                file.write(values.data)
                file.flush()
            except OSError as error:
                folder = self._folder or tempfile.gettempdir()
                error.add_note(
                    f"(while keeping a trajectory's states in {folder}; give it more memory, or "
                    "another folder by -ts_trajectory_dirname)"
                )
                raise
        self._count += 1

    def _file_at(self, place: int, values: np.ndarray) -> BufferedRandom:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)
        self._file.seek((place - self._in_memory) * values.nbytes)
        return self._file


def _parts(time: Fraction) -> tuple[float, float]:
    return float(time), float(time - Fraction(float(time)))
