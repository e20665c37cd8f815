"""Write the frames of one solve, and show its progress."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from petsc4py import PETSc

from petsctorch.grid.field import Field
from petsctorch.io.series import Series
from petsctorch.models.arguments import real_tensor
from petsctorch.models.output.results import Results, StrPath
from petsctorch.models.stepping.monitors import Monitors
from petsctorch.runtime.progress import Report, progress_to
from petsctorch.runtime.together import failing_together, require_same

# Times this close, beside their own size, differ by rounding, as 0.1 * 3 and 0.3 do.
_ROUNDING = 8 * np.finfo(float).eps
# With these options PETSc prints at each step, which would tear a bar.
_PRINTING = ("monitor", "converged_reason")


class Recording:
    """Checks the output arguments of a solve that takes `model` to `end_time`. Collective.

    Attributes:
        times: The times of the frames, at which steps must end.
    """

    def __init__(
        self,
        model: Results,
        end_time: float,
        output: StrPath | None,
        output_times: Any,
        progress: bool | None,
    ) -> None:
        self._model, self._end, self._progress = model, end_time, progress
        self._start = self._last = model.time
        comm = model.grid.comm
        with failing_together(comm):
            if not isinstance(output, str | os.PathLike | None):
                raise TypeError(f"output must be the name of a file, not {output!r}")
            if output is None and output_times is not None:
                raise ValueError('output_times needs a file to write to, such as output="run.nc"')
            self.times = () if output is None else self._checked_times(output_times)
        require_same(comm, "solve", output=output and os.fspath(output), output_times=self.times)
        self._series = None
        if output is not None:
            self._series = Series(output, model._labels, model.state, model.time)
        self._writes_last, self._has_begun = output_times is None, False
        self._report: Report = lambda now: None

    def _checked_times(self, given: Any) -> tuple[float, ...]:
        ends = (self._start, self._end)
        times = real_tensor(ends if given is None else given, "output_times").cpu().numpy().ravel()
        if not np.isfinite(times).all():
            raise ValueError(f"output_times must be finite, not {given!r}")
        # A float32 0.1 lies beyond the end time 0.1.
        rounding = max(_ROUNDING, 2.0**-23 * ("float32" in str(getattr(given, "dtype", ""))))
        for end in ends if given is not None else ():
            times = np.where(np.isclose(times, end, rtol=rounding, atol=0), end, times)
        if (times > self._end).any():
            warnings.warn(
                f"output_times go up to {times.max():g}, but this solve ends at {self._end:g}",
                stacklevel=4,
            )
        return tuple(np.unique(times[(self._start <= times) & (times <= self._end)]).tolist())

    @contextmanager
    def watching(self, monitors: Monitors) -> Iterator[None]:
        """See what `monitors` see. Enter it while the model's options are in the database."""
        is_quiet = not any(word in name for name in PETSc.Options().getAll() for word in _PRINTING)
        is_wanted = self._model.grid.comm.rank == 0 and self._progress is not False
        bar, lines = is_wanted and is_quiet, is_wanted and bool(self._progress)
        with progress_to(self._end, self._start, bar=bar, lines=lines) as self._report:
            monitors.watchers.append(self._see)
            yield

    def _see(self, time: float, state: Field, is_last: bool) -> None:
        """Take the state at the start, and after each accepted step."""
        self._report(time)
        if self._series is None:
            return
        since = self._last if self._has_begun else math.nextafter(time, -math.inf)
        # Options can make a step pass a time, or the solve end at another.
        passed = np.diff(np.searchsorted(self.times, (since, time), side="right"))[0] > 0
        if passed or (is_last and self._writes_last):
            self._series.write(state, time)
        elif self._has_begun:
            self._series.drop_repeated()
        self._last, self._has_begun = time, True
