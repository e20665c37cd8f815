"""The parts of a multigrid cycle whose levels are all stencils.

A level is of one of two kinds. Where the links are mild, points are smoothed and all axes halved.
Otherwise whole lines along one axis are solved for, and only the other two are halved, as in
Schaffer's semicoarsening method (SIAM J. Sci. Comput. 20, 1998). The lines' axis always comes first
and is contiguous, so colours and coarse points are choices of whole rows, and every kernel streams.

All but the reading of sparse rows is a formula for one point, which `codegen` runs on any back end.
"""

from petsctorch.kernels.multigrid._aggregation import Aggregation, has_fixed_rows, may_aggregate
from petsctorch.kernels.multigrid._columns import deficits, has_negative_rows, write_transpose
from petsctorch.kernels.multigrid._conditions import RowScales
from petsctorch.kernels.multigrid._corrector import Corrector
from petsctorch.kernels.multigrid._direct import DirectSolver
from petsctorch.kernels.multigrid._galerkin import Galerkin, coarse_pattern
from petsctorch.kernels.multigrid._inspection import (
    Strengths,
    Survey,
    floating_components,
    has_steep_jumps,
    has_symmetric_links,
    unfit_point,
)
from petsctorch.kernels.multigrid._interpolation import Interpolation, Scheme
from petsctorch.kernels.multigrid._line_smoother import LineSmoother
from petsctorch.kernels.multigrid._lines import Pins
from petsctorch.kernels.multigrid._mildness import harshness, may_smooth_by_points
from petsctorch.kernels.multigrid._operator import Key, Operator, Pattern
from petsctorch.kernels.multigrid._planes import Planes, Space, Step, Triple, one_ghost
from petsctorch.kernels.multigrid._point_smoother import PointFactors, PointSmoother
from petsctorch.kernels.multigrid._protocol import REACH, SparsePart
from petsctorch.kernels.multigrid._reading import read_rows, read_stencil, stencil_pattern
from petsctorch.kernels.multigrid._vectors import copy_step
from petsctorch.kernels.multigrid._weights import LineWeighing, PointWeighing

__all__ = [
    "REACH",
    "Aggregation",
    "Corrector",
    "DirectSolver",
    "Galerkin",
    "Interpolation",
    "Key",
    "LineSmoother",
    "LineWeighing",
    "Operator",
    "Pattern",
    "Pins",
    "Planes",
    "PointFactors",
    "PointSmoother",
    "PointWeighing",
    "RowScales",
    "Scheme",
    "Space",
    "SparsePart",
    "Step",
    "Strengths",
    "Survey",
    "Triple",
    "coarse_pattern",
    "copy_step",
    "deficits",
    "floating_components",
    "harshness",
    "has_fixed_rows",
    "has_negative_rows",
    "has_steep_jumps",
    "has_symmetric_links",
    "may_aggregate",
    "may_smooth_by_points",
    "one_ghost",
    "read_rows",
    "read_stencil",
    "stencil_pattern",
    "unfit_point",
    "write_transpose",
]
