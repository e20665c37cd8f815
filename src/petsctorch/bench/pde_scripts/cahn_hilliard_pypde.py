import numpy as np
import pde
import scipy.sparse as sp

grid = pde.CartesianGrid([(0, 1), (0, 1)], 128, periodic=True)
c = pde.ScalarField.from_expression(grid, "0.1 * sin(6 * pi * x + 2 * sin(2 * pi * y))")
# With the Jacobian's pattern, SciPy's BDF beats py-pde's own steppers, which need 180,000 steps.
line = sp.diags_array([1.0] * 5, offsets=[-127, -1, 0, 1, 127], shape=(128, 128))
star = sp.kronsum(line, line)
stiff = {"method": "BDF", "atol": 3e-3, "jac_sparsity": star @ star}
equation = pde.CahnHilliardPDE(interface_width=1e-3)
c = equation.solve(c, 0.02, None, None, backend="numpy", solver="scipy", rtol=3e-2, **stiff)
np.save("result.npy", c.data.T)
