"""PDE and the built-in cases, against published solutions and what their physics conserves."""

import math

import numpy as np
import pytest
from mpi4py import MPI
from scipy.special import erfc
from support.build import needs_real_petsc

import petsctorch as pt
from petsctorch.models.cases import cahn_hilliard, cavity, reactive_transport
from petsctorch.models.stepping import newton, predictor

pytestmark = [
    needs_real_petsc,
    pytest.mark.skipif(MPI.COMM_WORLD.size > 1, reason="other tests show that ranks agree"),
]

# Ghia, Ghia and Shin (1982), at Re = 100: on 129 vertices, u along x = 0.5 and v along y = 0.5.
GHIA_U = {8: -0.04192, 22: -0.10150, 36: -0.15662, 58: -0.21090, 64: -0.20581, 79: -0.13641}
GHIA_U |= {94: 0.00332, 109: 0.23151, 122: 0.68717}
GHIA_V = {8: 0.09233, 20: 0.16077, 30: 0.17527, 64: 0.05454, 103: -0.24533, 116: -0.16914}


def test_ghias_cavity():
    found = []
    for cells in (33, 65):
        model = cavity.build(cells, options="-pc_type lu")
        model.parameters["grashof"] = 0.0
        assert model.solve_steady().steps == 0
        flow = model.to_xarray(whole=True) / 100
        u = flow.u[:, cells // 2].interp(y=np.divide([*GHIA_U], 128), method="cubic")
        v = flow.v[cells // 2].interp(x=np.divide([*GHIA_V], 128), method="cubic")
        found.append(np.r_[u, v])
    # Ghia's own values are good to about 0.01.
    limit = found[1] + (found[1] - found[0]) / 3
    np.testing.assert_allclose(limit, [*GHIA_U.values(), *GHIA_V.values()], atol=0.01)


def test_barenblatts_profile():
    def exact(r, t):
        return (0.05 - r * r / (16 * t**0.5)).clip(min=0) / t**0.5

    model = pt.PDE(
        pt.Grid(80),
        lambda u, d: d.diffusion(2 * u, u),
        species=("u",),
        symmetry="cylindrical",
        initial=lambda r: exact(r, 0.1),
        time=0.1,
    )
    model.solve(1.0, rtol=1e-4)
    found = model.to_xarray(whole=True)
    error = abs(found.u - exact(found.x, 1.0)) / 0.05
    assert error.mean() < 5e-4 and error.max() < 1e-2


def test_ogata_and_banks_column():
    speed, dispersion, porosity, end = 1e-5, 2e-7, 0.25, 4e4  # m and s
    model = pt.PDE(
        pt.Grid(100),
        lambda c, d: porosity * (dispersion * d.laplacian(c) - d.advection((speed,), c)),
        species=("c",),
        capacity=porosity,
        boundaries={"x-": pt.Dirichlet(1e-6), "x+": pt.Neumann()},
    )
    model.solve(end, rtol=1e-3)
    found = model.to_xarray(whole=True)
    x, spread = found.x, 2 * math.sqrt(dispersion * end)
    behind = np.exp(speed * x / dispersion) * erfc((x + speed * end) / spread)
    assert abs(found.c / 1e-6 - (erfc((x - speed * end) / spread) + behind) / 2).max() < 2e-3


def test_cahn_hilliard_keeps_its_mass_and_loses_energy(monkeypatch):
    monkeypatch.setattr(newton, "FEWEST_FOR_THRIFT", 0)  # Its linear solves are rough.
    model, history = cahn_hilliard.build(24), []

    def note(model):
        c = model.to_xarray(whole=True).c.values
        slopes = sum((24 * (np.roll(c, 1, axis) - c)) ** 2 for axis in (0, 1))
        history.append((c.mean(), ((c * c - 1) ** 2 / 4 + cahn_hilliard.KAPPA / 2 * slopes).mean()))

    note(model)
    model.solve(0.04, rtol=1e-2, on_step=note)
    mass, energy = np.transpose(history)
    assert np.ptp(mass) < 1e-14
    assert (np.diff(energy) < 0).all() and energy[-1] < 0.8 * energy[0]


def test_predicted_stages_spare_iterations_and_keep_the_accuracy(monkeypatch):
    def solved():
        model = cahn_hilliard.build(24)
        x, y = (2 * math.pi * model.coordinates()).unbind(-1)
        model.state["c"] = (0.3 * (2 * x + y.sin()).cos()).numpy()
        return model.solve(2e-3), model.to_xarray(whole=True).c.values

    expected = solved()[1]
    monkeypatch.setattr(newton, "FEWEST_FOR_THRIFT", 0)
    predicted, found = solved()
    assert abs(found - expected).max() < 3e-7
    monkeypatch.setattr(predictor, "_BETTER", 0)
    assert predicted.nonlinear_iterations < 0.8 * solved()[0].nonlinear_iterations


def test_the_darcy_flow_carries_a_plume_without_gain_or_loss():
    model = reactive_transport.build(12)
    outflow = model.evaluate(lambda c, d, flow: d.divergence(flow))
    assert abs(outflow).max() < 1e-8 * abs(model.parameters["flow"]).max()
    model.solve(30.0, rtol=1e-3)
    found = model.to_xarray(whole=True)
    # This sum is the same in all the water there is, and the reaction leaves it alone.
    unmoved = found.oxygen + found["product"] + (found.pollutant + found["product"]) / 4
    assert found["product"].max() > 0.01
    assert float(unmoved.mean()) == pytest.approx(0.25, rel=1e-2)
