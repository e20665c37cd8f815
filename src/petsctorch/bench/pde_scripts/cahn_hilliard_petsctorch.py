import numpy as np

import petsctorch as pt


def cahn_hilliard(c, d):
    return d.laplacian(c**3 - c - 1e-3 * d.laplacian(c))


grid, fast = pt.Grid((128, 128), periodic=True), "-ts_type rosw -ksp_rtol 1e-3"
model = pt.PDE(grid, cahn_hilliard, species=("c",), origin=1 / 256, options=fast)
x, y = model.coordinates().numpy().transpose(2, 0, 1)
model.state["c"] = 0.1 * np.sin(6 * np.pi * x + 2 * np.sin(2 * np.pi * y))
model.solve(0.02, rtol=0.1)
np.save("result.npy", model.state)
