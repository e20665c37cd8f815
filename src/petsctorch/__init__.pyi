from . import kernels as kernels
from .bridge.tensor import as_tensor as as_tensor
from .bridge.vec import as_vec as as_vec
from .grid.field import Field as Field
from .grid.grid import Grid as Grid
