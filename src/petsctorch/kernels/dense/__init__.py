"""Batched functions on dense blocks: factors, solves, inverses and products.

Each function is a `Routine`, which behaves as one of torch's operators and picks a back end.
"""

from petsctorch.kernels.dense._cholesky import cholesky, cholesky_ex, cholesky_solve
from petsctorch.kernels.dense._estimate import MemoryEstimate, estimate_memory
from petsctorch.kernels.dense._inverse import inverse, inverse_ex, invert_in_any_units
from petsctorch.kernels.dense._lu import lu_factor, lu_factor_ex, lu_solve
from petsctorch.kernels.dense._product import bmm
from petsctorch.kernels.dense._triangular import solve_triangular

__all__ = [
    "MemoryEstimate",
    "bmm",
    "cholesky",
    "cholesky_ex",
    "cholesky_solve",
    "estimate_memory",
    "inverse",
    "inverse_ex",
    "invert_in_any_units",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "solve_triangular",
]
