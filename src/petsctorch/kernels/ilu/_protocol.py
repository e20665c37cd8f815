"""The variants of the algorithm, and what each back end provides for compressed rows."""

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from petsctorch.kernels.dispatch import ANY_SIZE, Implementations
from petsctorch.kernels.ilu._rows import BlockRows, Pattern, Segment

Plan = TypeVar("Plan")


class Method(NamedTuple):
    """A variant of the algorithm, and the precision in which its factors may be stored."""

    eliminates: bool = True  # or else it is Gauss-Seidel
    modified: float = 0  # ω, which is 0 unless it eliminates
    colours: bool = False  # or else rows keep their order
    precision: str = "full"


class Beyond(enum.IntEnum):
    """What lies past one end of a rank's points along an axis."""

    NOTHING = 0
    OWN_OTHER_END = 1
    OTHER_RANK = 2


class CompressedKernels(Protocol[Plan]):
    """Kernels on `BlockRows`. Only a back end knows its own kind of plan.

    No two rows from `edges[g]` to `edges[g + 1]` are coupled. A back end that `NEEDS_LEVELS` takes
    such rows together; another one goes row by row, and may get no edges.
    """

    NEEDS_LEVELS: bool

    def block_pattern(self, starts: Tensor, columns: Tensor, group: int) -> Pattern:
        """Return the pattern of compressed rows in which `group` × `group` entries are a block."""

    def read(self, starts: Tensor, columns: Tensor, values: Tensor, out: BlockRows) -> bool:
        """Copy compressed rows into `out`; return False if its kind cannot hold their couplings."""

    def factor(
        self, rows: BlockRows, edges: Sequence[int], method: Method, careful: bool
    ) -> tuple[Tensor, Tensor] | None:
        """Eliminate, and invert the diagonal blocks, in place.

        Returns each inverse's norm, and that times the norm of its block row, which is not finite
        for the first row that failed. Returns None, with the values spoilt, if the kind is too
        narrow. Only if `careful` does a pivot fail that is singular but for rounding.
        """

    def prepare(
        self,
        pattern: Pattern,
        segments: Sequence[Segment],
        edges: Sequence[int],
        dtype: torch.dtype,
    ) -> Plan:
        """Plan `solve` on vectors of `dtype`. The caller keeps the pattern and segments alive."""

    def solve(self, plan: Plan, x: Tensor, out: Tensor, transpose: bool) -> None:
        """Sweep forward and back. `x` and `out` are flat and contiguous, and may be one tensor."""


ILU: Implementations[CompressedKernels[Any]] = Implementations(
    f"{__package__}._{{}}", cpu=ANY_SIZE, triton=32
)

if TYPE_CHECKING:
    from petsctorch.kernels.ilu import _cpu, _torch, _triton

    _IN_TORCH: CompressedKernels[_torch.Plan] = _torch
    _ON_CPU: CompressedKernels[_cpu.Plan] = _cpu
    _IN_TRITON: CompressedKernels[_triton.Plan] = _triton
