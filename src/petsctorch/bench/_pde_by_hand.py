"""The equations of `bench pde` by hand, in SciPy, scaled as PETSc's tutorials scale them.

Each takes a state (n, n, dof) of any size, so that multigrid can discretise its levels anew, and
returns the residual and the Jacobian in a DMDA's order, with no stored zeros.
"""

import functools

import numpy as np
import scipy.sparse as sp

Linearised = tuple[np.ndarray, sp.csr_array]


def _diagonal(values: np.ndarray) -> sp.csr_array:
    return sp.diags_array(values.astype(float), format="csr")


@functools.cache
def _neighbours(n: int, periodic: bool = False) -> list[sp.csr_array]:
    """Return the matrices that pick a point itself, and those east, west, north and south."""
    one, up = sp.eye_array(n), sp.eye_array(n, k=1) + periodic * sp.eye_array(n, k=1 - n)
    pairs = (one, one), (one, up), (one, up.T), (up, one), (up.T, one)
    return [sp.kron(*pair, format="csr") for pair in pairs]


@functools.cache
def _laplacian(n: int, periodic: bool = False) -> sp.csr_array:
    """Return -h² Δ."""
    same, *others = _neighbours(n, periodic)
    return 4 * same - sum(others)


def _walls(n: int) -> list[np.ndarray]:
    """Return masks of the left, right, bottom and top vertices. Corners go with the sides."""
    j, i = np.divmod(np.arange(n * n), n)
    between = (i > 0) & (i < n - 1)
    return [1.0 * m for m in (i == 0, i == n - 1, between & (j == 0), between & (j == n - 1))]


def bratu(state: np.ndarray, strength: float) -> Linearised:
    """PETSc's SNES tutorial ex5."""
    n, u = len(state), state.ravel()
    edge = np.sum(_walls(n), axis=0)
    inside, source = _diagonal(1 - edge), (1 - edge) * strength * np.exp(u) / (n - 1) ** 2
    linear = inside @ _laplacian(n) @ inside + _diagonal(4 * edge)
    return linear @ u - source, linear - _diagonal(source)


def cavity(state: np.ndarray, lid: float, grashof: float) -> Linearised:
    """PETSc's SNES tutorial ex19, with a Prandtl number of 1."""
    n, fields = len(state), state.reshape(-1, 4).T
    h, (u, v, omega, heat) = 1 / (n - 1), fields
    same, east, west, north, south = _neighbours(n)
    left, right, bottom, top = map(_diagonal, walls := _walls(n))
    edge = left + right + bottom + top
    inside = same - edge
    along_x, along_y = inside @ (east - west) * (h / 2), inside @ (north - south) * (h / 2)
    upwind_x, upwind_y = (
        h * inside @ (_diagonal(w > 0) @ (same - before) + _diagonal(w <= 0) @ (after - same))
        for w, before, after in ((u, west, east), (v, south, north))
    )
    poisson = inside @ _laplacian(n)
    transport = poisson + _diagonal(u) @ upwind_x + _diagonal(v) @ upwind_y
    shear = (bottom @ (north - same) + top @ (same - south)) / h
    turn = (left @ (same - east) + right @ (west - same)) / h
    insulated = bottom @ (same - north) + top @ (same - south)
    blocks = [
        [poisson + edge, None, -along_y, None],
        [None, poisson + edge, along_x, None],
        [shear, turn, transport + edge, -grashof * along_x],
        [None, None, None, transport + left + right + insulated],
    ]
    residual = (sp.block_array(blocks) @ fields.ravel()).reshape(4, -1)
    residual[0] -= lid * walls[3]
    residual[3] -= walls[1]
    blocks[2][:2] = shear + _diagonal(upwind_x @ omega), turn + _diagonal(upwind_y @ omega)
    blocks[3][:2] = _diagonal(upwind_x @ heat), _diagonal(upwind_y @ heat)
    jacobian = sp.block_array(blocks, format="coo")
    rows, columns = (4 * (index % n**2) + index // n**2 for index in (jacobian.row, jacobian.col))
    return residual.T.ravel(), sp.csr_array((jacobian.data, (rows, columns)))


def cahn_hilliard(state: np.ndarray, kappa: float, dt: float) -> Linearised:
    """A backward Euler step on the periodic unit square, less the last state's h² c / dt."""
    n, c = len(state), state.ravel()
    stiffness, mass = _laplacian(n, True), 1 / (dt * n**2)
    residual = mass * c + stiffness @ (c**3 - c + kappa * n**2 * (stiffness @ c))
    potential = _diagonal(3 * c**2 - 1) + kappa * n**2 * stiffness
    return residual, mass * _neighbours(n, True)[0] + stiffness @ potential
