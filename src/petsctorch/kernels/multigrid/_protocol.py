"""What each back end provides to read compressed rows into an Operator."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from petsctorch.kernels.dispatch import ANY_SIZE, Implementations
from petsctorch.kernels.multigrid._operator import Operator

# The furthest neighbour along an axis that is recognised in compressed rows.
REACH = 3
SIDE = 2 * REACH + 1


class SparsePart(NamedTuple):
    """Compressed rows of b × b blocks, which hold some of the columns of a rank's rows."""

    starts: Tensor
    columns: Tensor
    values: Tensor  # (stored, b, b), each by columns
    # (columns, 4) int64: the point of each, counted from the box's corner, and its first unknown.
    # None if they are the box's own, in order.
    places: Tensor | None


class SparseKernels(Protocol):
    def scatter(
        self, part: SparsePart, lines: range, planes: Tensor, operator: Operator, missed: Tensor
    ) -> None:
        """Write the links of some of the box's lines, and add all their entries to the sums.

        Entry (x, y, z), i, j has the number ((z′ SIDE + y′) SIDE + x′) n² + i n + j, where x′ is
        x + REACH, and any further one has SIDE³ n². `planes`, (numbers, 2) int64, has the plane of
        each one's link and of its sum, or −1. For a nonzero with no sum, `missed`, (numbers,)
        int64, gets 1 + the index of its point.
        """


SPARSE = Implementations[SparseKernels](f"{__package__}._{{}}", cpu=ANY_SIZE, triton=ANY_SIZE)

if TYPE_CHECKING:
    from petsctorch.kernels.multigrid import _cpu, _torch, _triton

    _SPARSE: list[SparseKernels] = [_torch, _cpu, _triton]
