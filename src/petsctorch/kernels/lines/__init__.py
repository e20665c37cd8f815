"""Block-tridiagonal systems along the lines of a grid, solved by the block Thomas algorithm.

`BlockTridiagonal` is the public operator. A preconditioner holds a `LineSolver`, whose lines may be
cut into `Segments` among ranks, and takes its coefficients from a matrix by `line_blocks`.
On the CPU, `row_kernels` solve scalar lines in place, with no packed copy of their couplings.
"""

from petsctorch.kernels.lines._operator import BlockTridiagonal
from petsctorch.kernels.lines._protocol import RowPart, row_kernels
from petsctorch.kernels.lines._solver import LineSolver, Segments
from petsctorch.kernels.lines._sparse import line_blocks

__all__ = ["BlockTridiagonal", "LineSolver", "RowPart", "Segments", "line_blocks", "row_kernels"]
