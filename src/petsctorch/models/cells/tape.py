"""The steps that cells took, for the backward pass to go over again."""

from typing import NamedTuple

import torch

# The columns of a row, which goes on with the state that the step began from. The function gets
# times between EARLIEST and LATEST.
TIME, LENGTH, EARLIEST, LATEST, STATE = range(5)
# The columns of a cell's window. Step s has the row OFFSET + s, if FIRST <= s < STOP.
TAKEN, FIRST, STOP, OFFSET = range(4)


class Tape(NamedTuple):
    """An integrator adds each cell's accepted steps to TAKEN, and writes those in its window.

    `windows` is (cells, 4) int64, and `rows` is (steps, STATE + n). Both are contiguous.
    """

    windows: torch.Tensor
    rows: torch.Tensor

    @classmethod
    def blank(cls, first: torch.Tensor, stop: torch.Tensor, like: torch.Tensor) -> "Tape":
        """Return a tape with room for these steps of each cell, for (cells, n) states."""
        ends = (stop - first).cumsum(0)
        windows = torch.stack([torch.zeros_like(first), first, stop, ends - stop], dim=1)
        return cls(windows, like.new_empty((int(ends[-1]), STATE + like.shape[1])))

    @property
    def lengths(self) -> torch.Tensor:
        return self.windows[:, STOP] - self.windows[:, FIRST]

    @property
    def starts(self) -> torch.Tensor:
        """Each cell's first row."""
        return self.windows[:, OFFSET] + self.windows[:, FIRST]


def time_in(rows: torch.Tensor, node: float = 0.0) -> torch.Tensor:
    """Return the time that the function gets at this share of each step."""
    return (rows[:, TIME] + node * rows[:, LENGTH]).clamp(rows[:, EARLIEST], rows[:, LATEST])
