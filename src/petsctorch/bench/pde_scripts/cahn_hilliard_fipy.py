import fipy
import numpy as np

mesh = fipy.PeriodicGrid2D(nx=128, ny=128, dx=1 / 128, dy=1 / 128)
x, y = mesh.cellCenters.value
c = fipy.CellVariable(mesh=mesh, value=0.1 * np.sin(6 * np.pi * x + 2 * np.sin(2 * np.pi * y)))
middle, last = c.copy(), c.value.copy()
rate = fipy.DiffusionTerm((3 * middle**2 - 1).faceValue) - fipy.DiffusionTerm((1.0, 1e-3))
equation = fipy.TransientTerm() == rate
solver = fipy.LinearGMRESSolver(tolerance=1e-5, precon=fipy.HYPREPreconditioner())
# A linearised half step, taken twice as far, is second order for one solve.
for _ in range(20):
    now, middle.value = c.value.copy(), 1.5 * c.value - 0.5 * last
    equation.solve(c, dt=0.01 / 20, solver=solver)
    c.value, last = 2 * c.value - now, now
np.save("result.npy", c.value)
