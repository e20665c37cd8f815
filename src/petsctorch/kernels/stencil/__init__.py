"""Products with a stencil, on (z, y, x, n) arrays of points with n unknowns each.

A stencil is a list of `coefficients.Term`s. With p over the points of a term's box,

    out[target + p] = Σ coefficient[p] · sources[source][origin + p],

summed over the terms. There are no indices, and a constant coefficient is stored once.
"""

from petsctorch.kernels.stencil._product import StencilProduct

__all__ = ["StencilProduct"]
