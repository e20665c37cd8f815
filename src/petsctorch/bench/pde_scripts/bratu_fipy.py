import fipy
import numpy as np

mesh = fipy.Grid2D(nx=256, ny=256, dx=1 / 256, dy=1 / 256)
u = fipy.CellVariable(mesh=mesh)
u.constrain(0.0, mesh.exteriorFaces)
source = 6 * fipy.numerix.exp(u)
# This is Newton's method. FiPy would make an ImplicitSourceTerm of this sign explicit.
newton = fipy.DiffusionTerm() + fipy.TransientTerm(source) + source
solver = fipy.LinearGMRESSolver(tolerance=1e-5, precon=fipy.HYPREPreconditioner())
for _ in range(3):
    newton.solve(u, dt=1.0, solver=solver)
np.save("result.npy", u.value)
