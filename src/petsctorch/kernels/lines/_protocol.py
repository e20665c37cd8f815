"""What each back end of this family provides."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from petsctorch.codegen.backends import backend_for
from petsctorch.codegen.waves import Sliceable
from petsctorch.kernels.dispatch import ANY_SIZE, Implementations
from petsctorch.kernels.lines._pack import LinePack


class LineKernels(Protocol):
    def factor(
        self,
        pack: LinePack,
        lower: Tensor,
        diagonal: Tensor,
        upper: Tensor,
        report: Tensor,
        corners: Tensor | None,
    ) -> None:
        """Fill the pack, and judge its pivots as `kernels/pivots.py` describes.

        The coefficients are (points,), (points, n) or (points, n, n), contiguous but for a stride
        of 0 between points. Writes the pack's lines of `report`, (lines, 4 + 2 n), whose columns
        `_pack.py` names, and of `corners` unless it is None: (lines, 4, n, n), the corner blocks
        of a line's inverse, row by row.
        """

    def solve(
        self, pack: LinePack, b: Tensor, out: Tensor | None, transpose: bool, ends: Tensor | None
    ) -> None:
        """`b` and `out` are (rows,) or (rows, k), with any strides, and may be one tensor.

        `ends` is None or contiguous (lines, 2, n, k), for the first and last points. With `out`,
        it is subtracted from `b` there. If `out` is None, it receives the solution there, and the
        rest is dropped.
        """


class RowPart(NamedTuple):
    """Compressed rows of b × b blocks, which hold some of a matrix's columns."""

    starts: Tensor
    columns: Tensor
    values: Tensor  # (stored, b, b), each by columns
    column_map: Tensor | None  # renumbers `columns`, and has their dtype
    first_column: int  # of entries, from which they then count


class SparseLineKernels(Protocol):
    def gather(
        self, parts: Sequence[RowPart], points: Tensor, targets: Tensor, size: int
    ) -> list[Tensor]:
        """Do the work of `_sparse.line_blocks`, with contiguous indices on the parts' device."""


class RowKernels(Protocol):
    """What `_cpu/rows.py` has, and describes."""

    def factor_rows(
        self, lower: Tensor, diagonal: Tensor, upper: Tensor, inverses: Tensor
    ) -> bool: ...

    @property
    def RowSolve(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], Sliceable]: ...


def row_kernels(like: Tensor) -> RowKernels | None:
    """Return None where the back end has none, and a LineSolver must do."""
    if backend_for(like) != "cpu":
        return None
    from petsctorch.kernels.lines._cpu import rows

    return rows


LINES = Implementations[LineKernels](f"{__package__}._{{}}.lines", cpu=48, triton=32)
SPARSE_LINES = Implementations[SparseLineKernels](f"{__package__}._{{}}.sparse_lines", cpu=ANY_SIZE)

if TYPE_CHECKING:
    from petsctorch.kernels.lines._cpu import lines as cpu_lines
    from petsctorch.kernels.lines._cpu import sparse_lines as cpu_sparse
    from petsctorch.kernels.lines._torch import lines as torch_lines
    from petsctorch.kernels.lines._torch import sparse_lines as torch_sparse
    from petsctorch.kernels.lines._triton import lines as triton_lines

    _LINES: list[LineKernels] = [torch_lines, cpu_lines, triton_lines]
    _SPARSE_LINES: list[SparseLineKernels] = [torch_sparse, cpu_sparse]
