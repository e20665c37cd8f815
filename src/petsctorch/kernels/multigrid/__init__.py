"""The parts of a multigrid cycle whose levels are all stencils.

Whole lines along one axis are solved for, and the other two axes are coarsened, as in Schaffer's
semicoarsening method (SIAM J. Sci. Comput. 20, 1998). Here the lines' axis always comes first and
is contiguous, so colours and coarse points are choices of whole rows, and every kernel streams.

All but the reading of sparse rows is a formula for one point, which `codegen` runs on any back end.
"""

from petsctorch.kernels.multigrid._columns import deficits, has_negative_rows, write_transpose
from petsctorch.kernels.multigrid._conditions import RowScales
from petsctorch.kernels.multigrid._galerkin import Galerkin, coarse_pattern
from petsctorch.kernels.multigrid._inspection import (
    Strengths,
    Survey,
    floating_components,
    has_steep_jumps,
    has_symmetric_links,
    unfit_point,
)
from petsctorch.kernels.multigrid._interpolation import Interpolation, Weighing
from petsctorch.kernels.multigrid._lines import Pins
from petsctorch.kernels.multigrid._operator import Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import Planes, Space, Step, Triple, one_ghost
from petsctorch.kernels.multigrid._protocol import REACH, SparsePart
from petsctorch.kernels.multigrid._reading import read_rows, read_stencil, stencil_pattern
from petsctorch.kernels.multigrid._smoother import Smoother

__all__ = [
    "REACH",
    "Galerkin",
    "Interpolation",
    "Key",
    "Operator",
    "Pattern",
    "Pins",
    "Planes",
    "RowScales",
    "Smoother",
    "Space",
    "SparsePart",
    "Step",
    "Strengths",
    "Survey",
    "Triple",
    "Weighing",
    "coarse_pattern",
    "deficits",
    "floating_components",
    "has_negative_rows",
    "has_steep_jumps",
    "has_symmetric_links",
    "one_ghost",
    "read_rows",
    "read_stencil",
    "stencil_pattern",
    "unfit_point",
    "write_transpose",
]
