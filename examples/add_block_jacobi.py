"""An ordinary petsc4py script, which never imports petsctorch. Options alone add BlockJacobi:

    mpiexec -n 2 python examples/add_block_jacobi.py \
        -pc_type python -pc_python_type petsctorch.BlockJacobi -ksp_view

It solves one implicit step of four species that react and diffuse along a line.
"""

import sys

import numpy as np
import petsc4py

petsc4py.init(sys.argv)
from petsc4py import PETSc  # noqa: E402

cells, species = PETSc.Options().getInt("cells", 20_000), 4
matrix = PETSc.Mat().createBAIJ(cells * species, species, nnz=(3, 1))
identity = np.eye(species)
for cell in range(*(row // species for row in matrix.getOwnershipRange())):
    rates = 100 * np.random.default_rng(cell).random((species, species))
    matrix.setValuesBlocked(cell, cell, 3 * identity + np.diag(rates.sum(axis=0)) - rates)
    for neighbour in (cell - 1, cell + 1):
        if 0 <= neighbour < cells:
            matrix.setValuesBlocked(cell, neighbour, -identity)
matrix.assemble()

x, b = matrix.createVecs()
b.set(1.0)
ksp = PETSc.KSP().create()
ksp.setOperators(matrix)
ksp.setFromOptions()
ksp.solve(b, x)

residual = (b - matrix @ x).norm() / b.norm()
PETSc.Sys.Print(f"{ksp.its} iterations, relative residual {residual:.1e}")
