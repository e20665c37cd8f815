"""Products with a stencil, on (z, y, x, n) arrays of points with n unknowns each.

A stencil is a list of `coefficients.Term`s. With p over the points of a term's box,

    out[target + p] = Σ coefficient[p] · sources[source][origin + p],

summed over the terms. There are no indices, and a constant coefficient is stored once. Either
all terms are single entries of their blocks, each with a stride of 0 or 1 along x, or none is.
"""

from petsctorch.kernels.stencil._product import StencilProduct

__all__ = ["StencilProduct"]
