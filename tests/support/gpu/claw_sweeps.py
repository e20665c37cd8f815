"""Check PyClaw's sweeps against plain torch on the host, and time them."""

from unittest import mock

import torch

from support.sweeps import DATA, DELTA, DT, advanced, in_fortran_order, rough

# isort: split
from petsctorch.bench._table import Table
from petsctorch.claw.riemann import advection, euler
from petsctorch.claw.riemann.acoustics import (
    acoustics,
    acoustics_by_density,
    acoustics_by_impedance,
)
from petsctorch.claw.riemann.burgers import burgers
from petsctorch.claw.riemann.euler import euler_roe
from petsctorch.claw.riemann.hll import hll_solver
from petsctorch.claw.riemann.shallow import shallow_bathymetry, shallow_roe_with_efix
from petsctorch.claw.sweeps import Classic, SharpClaw, Sweeps, staged
from petsctorch.codegen.backends import forced

_DATA = DATA | {"u": 0.8, "v": -0.6, "cc": 1.5, "zz": 3.0}


def _compare(t, solver, method, sizes, cells, *, is_split=False):
    q, aux = rough(*sizes, cells, method.num_ghost)
    if solver.__name__.startswith("euler"):
        q[3] += 20  # A positive pressure.
    there, sweeps = (t.put(q), t.put(aux)), Sweeps(solver)
    found = advanced(sweeps, method, *there, is_split=is_split, data=_DATA)
    if not t.compares:
        return
    # Other values, which reach the kernels with no trace and no wait.
    data = _DATA | {"grav": 0.9}
    with t.without_waiting():
        found = advanced(sweeps, method, *there, is_split=is_split, data=data)
    t.holds(found[1].device == there[0].device)
    with forced("torch"):
        expected = advanced(Sweeps(solver), method, q, aux, is_split=is_split, data=data)
    for ours, theirs in zip(found, expected, strict=True):
        t.close(ours, theirs)


def wave_propagation(t):
    """An unsplit step with a capacity, in slabs."""
    method = Classic(limiters=(2, 3, 4), transverse_waves=2, index_capa=0)
    with mock.patch.dict(staged.CELLS_IN_A_SLAB, cuda=1):
        _compare(t, shallow_roe_with_efix, method, (3, 1), (t.count // 5, 9))


def weno(t):
    _compare(t, shallow_roe_with_efix, SharpClaw(), (2, 0), (4 * t.count,))


def wave_propagation_in_3d(t):
    cells = (t.count // 18, 1, 2) if t.count < 100 else (t.count // 18, 11, 13)
    for is_split in (True, False):
        method = Classic(transverse_waves=22)
        _compare(t, acoustics_by_impedance, method, (4, 2), cells, is_split=is_split)


def riemann_solver(t, name):
    """An unsplit step in 2D, or a split one for a solver that has no transverse part."""
    solver, *sizes = RIEMANN_SOLVERS[name]
    is_split = solver.transverse is None
    method = Classic(limiters=(4,), transverse_waves=2, fwave=name == "shallow_bathymetry")
    _compare(t, solver, method, sizes, (t.count // 9, 5), is_split=is_split)


_HLL = hll_solver(lambda q: [q[0] * q[0] / 2], lambda q: [q[0].abs()], name="hll")
# Each with its counts of equations and of aux fields.
RIEMANN_SOLVERS = {
    solver.__name__: (solver, *sizes)
    for solver, *sizes in [
        (euler.euler_roe, 4, 0),
        (euler.euler_roe_with_tracer, 5, 0),
        (euler.euler_hlle, 4, 0),
        (shallow_bathymetry, 3, 1),
        (acoustics, 3, 0),
        (acoustics_by_density, 3, 2),
        (advection.advection, 1, 0),
        (advection.advection_on_faces, 1, 2),
        (advection.advection_in_cells, 1, 2),
        (burgers, 1, 0),
        (_HLL, 1, 0),
    ]
}
CHECKS_IN_FLOAT64 = (wave_propagation, weno)
CHECKS_AT_ONE_SIZE = (wave_propagation_in_3d,)


def timings(side, device, seconds_of):
    """Return a table of the kernels' speeds on side³ cells, given what times a call."""
    square, cube = (round(side**1.5),) * 2, (side,) * 3
    cases = {
        "Euler, split": (euler_roe, square, Classic()),
        "Euler, unsplit": (euler_roe, square, Classic(transverse_waves=2)),
        "acoustics, split": (acoustics_by_impedance, cube, Classic()),
        "acoustics, unsplit": (acoustics_by_impedance, cube, Classic(transverse_waves=22)),
        "Euler, a stage of SharpClaw": (euler_roe, square, SharpClaw()),
    }

    def seconds(solver, cells, method):
        q, aux = (in_fortran_order(x.to(device)) for x in rough(4, 2, cells, method.num_ghost))
        q[3] += 20  # A positive pressure.
        sweeps, arguments = Sweeps(solver), (q, aux, 1e-3 * DT, DELTA[: len(cells)], DATA)
        if isinstance(method, SharpClaw):
            return seconds_of(lambda: sweeps.change(method, *arguments))
        if method.transverse_waves:
            return seconds_of(lambda: sweeps.step(method, *arguments))
        return seconds_of(lambda: [sweeps.sweep(method, a, *arguments) for a in range(len(cells))])

    rows = []
    for name, case in cases.items():
        ours = seconds(*case)
        with forced("torch"):
            theirs = seconds(*case)
        row = {"kernel": name, "ms": 1e3 * ours, "torch_ms": 1e3 * theirs}
        millions = torch.Size(case[1]).numel() / 1e6
        rows.append(row | {"speed_up": theirs / ours, "million_cells_a_second": millions / ours})
    method = f"float64, {side}³ cells, with no boundary conditions; timed as the other kernels."
    return Table("PyClaw's sweeps on a GPU", method, rows)
