"""A problem for each of Clawpack's Riemann solvers that has a torch form, on very rough data."""

import numpy as np
from clawpack import riemann

from petsctorch.claw.kernel_choice import TWINS

CELLS = {1: (211,), 2: (21, 17), 3: (9, 8, 10)}
DATA = {"u": 0.8, "v": -0.6, "gamma": 1.4, "grav": 1.3, "dry_tolerance": 1e-3, "sea_level": 0.0}
DATA |= {"rho": 2.0, "bulk": 4.5, "cc": 1.5, "zz": 3.0, "coeff": np.array([1.0, 0.7, -0.4])}


def num_dim_of(name):
    return int(name.removesuffix("_ptwise")[-2])


def _values(name, random, dim, contrast):
    """Return q for all cells: flows run both ways, from below the speed of sound to above it."""
    shape = CELLS[dim]
    if not name.startswith(("euler", "shallow")):
        return random.uniform(-1, 1, (TWINS[name].num_eqn, *shape))
    density = random.uniform(1, 1 + contrast, shape)
    pressure = random.uniform(1, 1 + contrast, shape)
    sound = np.sqrt(1.4 * pressure / density if name.startswith("euler") else 1.3 * density)
    # Clawpack's HLLE is NaN above Mach 1.8.
    mach = 1.4 * np.sin(0.7 * sum(np.indices(shape)) + np.arange(dim).reshape(-1, *[1] * dim))
    velocity = sound * (mach + random.uniform(-contrast, contrast, (dim, *shape)) / 4)
    velocity[:, 3:7] *= contrast < 1
    if "bathymetry" in name and contrast == 1:
        density[(slice(9, None, 5),) * dim] = DATA["dry_tolerance"] / 2
    q = [density, *(density * velocity)]
    if name.startswith("euler"):
        q.append(pressure / 0.4 + density * (velocity**2).sum(0) / 2)
    return np.array(q + [random.random(shape)] * (TWINS[name].num_eqn - len(q)))


def problem(pyclaw, name, kind="ClawSolver", *, capacity=False, contrast=1.0, **settings):
    """Return a solver, and a solution whose cells are the same however many ranks share them."""
    dim, twin, random = num_dim_of(name), TWINS[name], np.random.default_rng(0)
    solver = getattr(pyclaw, f"{kind}{dim}D")(getattr(riemann, name))
    solver.num_eqn, solver.num_waves, solver.fwave = twin.num_eqn, twin.num_waves, "fwave" in name
    kinds = [pyclaw.BC.periodic, pyclaw.BC.extrap, pyclaw.BC.wall if twin.num_eqn > 1 else 1]
    solver.bc_lower = solver.bc_upper = solver.aux_bc_lower = solver.aux_bc_upper = kinds[:dim]
    solver.dt, solver.cfl_desired, solver.cfl_max = 0.002, 0.2, 0.5
    for setting, value in settings.items():
        setattr(solver, setting, value)

    lengths = [0.1 * cells * (1 + axis / 7) for axis, cells in enumerate(CELLS[dim])]
    domain = pyclaw.Domain([0.0] * dim, lengths, CELLS[dim])
    state = pyclaw.State(domain, twin.num_eqn, twin.num_aux + capacity)
    state.q = np.asfortranarray(_values(name, random, dim, contrast))
    if state.num_aux:
        aux = random.uniform(0.7, 1.5, (state.num_aux, *CELLS[dim]))
        aux[: twin.num_aux] -= 0 if "acoustics" in name else 1.1
        state.aux, state.index_capa = np.asfortranarray(aux), twin.num_aux if capacity else -1
    # PyClaw would add any other key to the module, and require it of later tests.
    block = getattr(solver.rp, "cparam", None)
    state.problem_data.update({key: value for key, value in DATA.items() if hasattr(block, key)})
    return solver, pyclaw.Solution(state, domain)


def stepped(solver, solution, steps=2):
    """Take some steps, and return the whole q on all ranks, with the time and Courant number."""
    for _ in range(steps):
        solver.evolve_to_time(solution)
    state = solution.state
    q = state.q
    if hasattr(state.patch, "partition"):
        q = state.patch.partition.comm.bcast(state.get_q_global())
    return q.copy(), solution.t, solver.cfl.get_cached_max()
