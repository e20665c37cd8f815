"""Large grid problems, in the formats that their solvers take. All is collective."""

from collections.abc import Callable

import numpy as np
from petsc4py import PETSc

from petsctorch.bench._reacting_step import reacting_step
from petsctorch.grid.grid import Grid
from petsctorch.solvers.mat.stencil.matrix import StencilMatrix


def darcy(
    grid: Grid,
    permeability: np.ndarray,
    weights: tuple[float, ...] = (1, 1, 1),
    held: tuple[int, ...] = (0, 1, 2),
) -> StencilMatrix:
    """Return -∇·(K ∇p) on cells, with harmonic means, and p = 0 on the faces across `held` axes.

    The permeability is the whole grid's, and `weights` are 1 / h² along x, y and z.
    """
    terms, centre = {}, np.zeros(grid.shape)
    for axis, weight in enumerate(weights):
        k = np.moveaxis(permeability, 2 - axis, 0) * weight
        edge = 2.0 * (axis in held)
        faces = np.concatenate([edge * k[:1], 2 * k[1:] * k[:-1] / (k[1:] + k[:-1]), edge * k[-1:]])
        for side, part in ((-1, faces[:-1]), (1, faces[1:])):
            own = np.moveaxis(part, 0, 2 - axis)[grid.slices]
            terms[tuple(side * (a == axis) for a in range(3))] = -own
            centre += own
    return StencilMatrix(grid, terms | {(0, 0, 0): centre})


def constant(side: int) -> StencilMatrix:
    """Its coefficients are stored for every point, as if they varied."""
    return darcy(Grid((side,) * 3), np.ones((side,) * 3))


def log_normal(side: int) -> StencilMatrix:
    noise = np.random.default_rng(0).standard_normal((side,) * 3)
    return darcy(Grid((side,) * 3), np.exp(2 * noise / noise.std()))


def channels(sizes: tuple[int, int, int]) -> StencilMatrix:
    """Sand winds along y, 3 to 7 cells wide and 2 to 4 thick, through 30% of the cells."""
    nx, ny, nz = sizes
    random, is_sand = np.random.default_rng(0), np.zeros((nz, ny, nx), bool)
    y, x = np.arange(ny)[:, None], np.arange(nx)
    while is_sand.mean() < 0.3:
        middle, swing, period = (random.uniform(*ends) for ends in ((0, nx), (3, 10), (40, 120)))
        course = middle + swing * np.sin(2 * np.pi * (y / period + random.random()))
        z, thickness = random.integers(nz), random.integers(2, 5)
        is_sand[z : z + thickness] |= abs(x - course) < random.uniform(1.5, 3.5)
    return darcy(Grid(sizes), np.where(is_sand, 1e6, 1.0), (1, 1, 100), held=(1,))


def problem(case: str, side: int) -> StencilMatrix:
    """Return a case at its full size if `side` is 128, and otherwise in proportion."""
    if case == "channels":
        return channels((60 * side // 128, 220 * side // 128, 85 * side // 128))
    if case == "reacting":
        return reacting_step(side // 2, 100, across=100)
    return constant(side) if case == "constant" else log_normal(side)


def dmda_of(stencil: StencilMatrix) -> PETSc.DMDA:
    layout = stencil._stencil.layout
    dmda = PETSc.DMDA().create(
        sizes=layout.sizes,
        dof=stencil.getBlockSize(),
        stencil_type="star",
        stencil_width=1,
        ownership_ranges=layout.splits,
    )
    dmda.setInterpolationType(PETSc.DMDA.InterpolationType.Q0)
    return dmda


def as_aij(stencil: StencilMatrix) -> PETSc.Mat:
    """Return the matrix as a DMDA program would hold it, with no stored zeros."""
    # Not `to_aij`'s own result, which knows its grid and holds a map for refreshing its values.
    copy = stencil.to_aij()
    aij = PETSc.Mat().createAIJ(stencil.getSizes(), stencil.getBlockSize(), csr=copy.getValuesCSR())
    copy.destroy()
    aij.setDM(dmda_of(stencil))
    return aij


def as_hypre_struct(stencil: StencilMatrix) -> PETSc.Mat:
    dmda = dmda_of(stencil)
    dmda.setMatType("hyprestruct")
    matrix = dmda.createMat()
    (corner, extents), (ghost_corner, ghosted) = dmda.getCorners(), dmda.getGhostCorners()
    numbers = np.arange(np.prod(ghosted), dtype=PETSc.IntType).reshape(ghosted[::-1])
    starts = np.subtract(corner, ghost_corner)
    rows = numbers[tuple(map(slice, starts[::-1], (starts + extents)[::-1]))].reshape(-1, 1)
    at = np.indices(extents[::-1])[::-1].reshape(3, -1).T + corner
    columns, values = [], []
    for offset, coefficient in stencil.coefficients.items():
        is_inside = ((at + offset >= 0) & (at + offset < dmda.getSizes())).all(axis=1)
        columns.append(rows[:, 0] + int(np.dot(offset, (1, ghosted[0], ghosted[0] * ghosted[1]))))
        values.append(coefficient.numpy().ravel() * is_inside)
    matrix.setValuesLocalRCV(rows, np.stack(columns, 1), np.stack(values, 1))
    matrix.assemble()
    return matrix


def rediscretised(side: int, levels: int) -> Callable[[PETSc.PC], None]:
    """Return what gives PCMG the constant case's coarse matrices, which are assembled now."""
    coarse = [as_aij(constant(side >> level)) for level in range(1, levels)]
    for level, matrix in enumerate(coarse, 1):
        matrix.scale(2.0**level)  # A cell's equation is the sum of those of its eight parts.

    def prepare(pc: PETSc.PC) -> None:
        finer = pc.getDM()
        for level, matrix in zip(range(levels - 1, 0, -1), coarse, strict=True):
            pc.setMGInterpolation(level, matrix.getDM().createInterpolation(finer)[0])
            pc.getMGSmoother(level - 1).setOperators(matrix)
            finer = matrix.getDM()

    return prepare
