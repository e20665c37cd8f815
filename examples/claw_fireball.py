"""An oval drop of ultrarelativistic gas expands: an equation that Clawpack lacks, in torch alone.

mpiexec -n 2 python examples/claw_fireball.py [CELLS [DEVICE]]

q is the energy and the momentum in the laboratory's frame, in units in which light's speed is 1.
The pressure is a third of the energy in the gas's own frame.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import petsctorch.claw as pyclaw

SOUND_SQUARED = 1 / 3


def pressure_and_velocity(q):
    energy, momentum = q[0], q[1:]
    pressure = ((4 * energy**2 - 3 * (momentum**2).sum(0)).sqrt() - energy) / 3
    return pressure, momentum / (energy + pressure)


def flux(q, axis):
    pressure, velocity = pressure_and_velocity(q)
    stress = q[1:] * velocity[axis]
    stress[axis] += pressure
    return [q[1 + axis], *stress]


def speeds(q, axis):
    """Return the speeds of sound against the axis and with it, as the laboratory sees them."""
    velocity = pressure_and_velocity(q)[1]
    along, squared = velocity[axis], (velocity**2).sum(0)
    drift, scale = along * (1 - SOUND_SQUARED), 1 - squared * SOUND_SQUARED
    spread = (SOUND_SQUARED * (1 - squared) * (scale - along * drift)).sqrt()
    return (drift - spread) / scale, (drift + spread) / scale


cells = int(sys.argv[1]) if len(sys.argv) > 1 else 400
solver = pyclaw.ClawSolver2D(pyclaw.hll_solver(flux, speeds))
solver.device = sys.argv[2] if len(sys.argv) > 2 else "cpu"
solver.all_bcs = pyclaw.BC.periodic

domain = pyclaw.Domain([-1.0, -1.0], [1.0, 1.0], [cells, cells])
state = pyclaw.State(domain, 3)
x, y = state.grid.p_centers  # This rank's cells.
state.q[0] = np.where(np.hypot(x / 0.15, y / 0.3) < 1, 20.0, 1.0)
state.q[1:] = 0
before = state.get_q_global()

solver.evolve_to_time(pyclaw.Solution(state, domain), 0.7)

q = state.get_q_global()
if q is not None:  # Rank 0 has it.
    print(f"the energy has changed by {q[0].sum() / before[0].sum() - 1:.1e} of itself")
    print(f"the flow along the short axis is {abs(q[1]).sum() / abs(q[2]).sum():.2f} of the other")
    figure = Figure(figsize=(5, 4), layout="constrained")
    image = figure.subplots().imshow(q[0].T, origin="lower", extent=(-1, 1, -1, 1))
    figure.colorbar(image, label="energy")
    figure.savefig("fireball.png", dpi=120)
