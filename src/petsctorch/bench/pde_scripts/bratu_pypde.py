import numpy as np
import pde
from scipy.optimize import newton_krylov

# py-pde has no Newton's method. SciPy's beats its time steps and its Poisson solver.
grid = pde.CartesianGrid([(0, 1), (0, 1)], 256)
laplacian = grid.make_operator("laplace", {"value": 0}, backend="scipy")
u = newton_krylov(lambda u: laplacian(u) + 6 * np.exp(u), np.zeros(grid.shape), f_tol=1e-3)
np.save("result.npy", u.T)
