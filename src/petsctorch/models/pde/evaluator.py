"""What the compiled and the eager form of a rate both provide."""

from collections.abc import Callable, Mapping
from typing import Protocol

from torch import Tensor

from petsctorch.models.pde.inputs import Windows
from petsctorch.models.pde.setting import Entry

# Takes v, and whether the entries that depend on neither it nor the time are still in place.
JacobianWriter = Callable[[Tensor, bool], None]


class Evaluator(Protocol):
    """The rows WEIGHTS (INERTIA v' - f(UNITS v) / UNITS), and their derivative with v' = SHIFT v.

    Those four are among the `windows`, where the caller sets them and the time. Vectors are
    contiguous (cells, species). Creation, `pattern` and `load` are collective, and nothing else.
    """

    windows: Windows

    @property
    def pattern(self) -> Mapping[Entry, tuple[int, ...]]:
        """The shape of each entry of the Jacobian, with 1 along axes on which it is constant."""

    @property
    def is_linear(self) -> bool:
        """Whether the Jacobian depends on neither the state nor the time. It then has no SHIFT."""

    def fits(self) -> bool:
        """Say whether the function is still what it was."""

    def load(self, v: Tensor, *, exchange: bool = True) -> None:
        """Fetch the neighbours of `v`, for the calls below. With no `exchange`, they are stale."""

    def write_rows(self, v: Tensor, v_dot: Tensor | None, out: Tensor) -> bool:
        """With no `v_dot`, write WEIGHTS f / UNITS.

        Return False if f isn't finite, though v is.
        """

    def flagged_cell(self, *, forget: bool = False) -> int | None:
        """Return a cell in which a device, which is not waited for, has seen such an f."""

    def jacobian_writer(self, entries: Mapping[Entry, Tensor]) -> JacobianWriter:
        """The entries have `pattern`'s shapes. Those of the diagonal lie in one storage, as do
        the others."""
