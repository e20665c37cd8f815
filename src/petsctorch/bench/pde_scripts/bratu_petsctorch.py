import numpy as np

import petsctorch as pt


def bratu(u, d):
    return d.laplacian(u) + 6 * u.exp()


model = pt.PDE(pt.Grid((256, 256)), bratu, species=1, boundaries=pt.Dirichlet(0))
model.solve_steady()
np.save("result.npy", model.state)
