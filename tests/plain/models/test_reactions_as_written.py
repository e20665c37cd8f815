"""Reactions as people write them, compiled and eager, against exact solutions and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from torch import nn

import petsctorch as pt
from petsctorch.bench._mechanism import random_mechanism

pytestmark = pytest.mark.filterwarnings("error:the reaction runs eagerly")
both_paths = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])


def radau(rates, start, duration):
    def rhs(t, y):
        with torch.no_grad():
            return rates(torch.from_numpy(y.T.copy())).numpy().T

    options = {"rtol": 1e-9, "atol": 1e-12, "vectorized": True}
    return solve_ivp(rhs, (0, duration), start, "Radau", **options).y[:, -1]


@both_paths
def test_arguments_may_be_changed_in_place(compile):
    def rates(y, t, T, k):
        T += 273.15
        k *= 2
        t -= 1
        y *= (-k * T / 600)[..., None]
        return y + 2 * t[..., None] * 0.0

    celsius, y0 = torch.tensor([26.85, 326.85], dtype=torch.float64), torch.ones(2, 1).double()
    y = pt.integrate_cells(rates, y0, 1.0, parameters={"T": celsius, "k": 1.0}, compile=compile)
    np.testing.assert_allclose(y[:, 0], np.exp([-1, -2]), rtol=1e-5)
    assert celsius.tolist() == [26.85, 326.85]


@both_paths
def test_intermediate_results_may_be_changed_in_place(compile):
    def rates(y):
        rate = y.log().exp()
        rate *= y
        y *= rate
        return y.neg_()

    y = pt.integrate_cells(rates, [1.0], 4.0, max_steps=100, compile=compile)
    assert y.item() == pytest.approx(1 / 3, rel=2e-6)


@both_paths
@pytest.mark.parametrize(
    ("rates", "species"),
    [
        (lambda y, k: torch.stack([-2 * y[0], 2 * y[0] - y[1]]), 2),
        (lambda y, k: torch.stack([-k * y[0], y[0] - y[1], y[1] - y[2]]), 3),
        (lambda y, k: torch.stack([-y[i] for i in range(5)]), 5),
        (lambda y, k: -y * y[0], 1),
        (lambda y, k: -y * y[0], 2),
        (lambda y, k: -y * y[-1], 2),
        (lambda y, k: k[0] - y, 2),
        (lambda y, k: y.sum(-1, keepdim=True) / len(y) - y, 3),
    ],
)
def test_scipys_habits_are_refused_even_from_zeros(rates, species, compile):
    y0, k = torch.arange(4.0)[:, None].expand(4, species), torch.arange(1.0, 5)
    with pytest.raises(ValueError, match="mixes cells"):
        pt.integrate_cells(rates, y0, 1.0, parameters={"k": k}, compile=compile)


@both_paths
def test_any_cell_may_read_a_parameter_that_all_share(compile):
    y = pt.integrate_cells(
        lambda y, k: -k[0] * y, torch.ones(3, 1), 1.0, parameters={"k": 2}, compile=compile
    )
    np.testing.assert_allclose(y, math.exp(-2), rtol=1e-5)


@both_paths
@pytest.mark.parametrize(
    "term",
    [
        lambda y: (y - 3).relu().sqrt(),
        lambda y: (y - 3).clamp(min=0) ** 0.3,
        lambda y: ((y - 3) * (y > 3)).sqrt(),
        lambda y: (y * y - y * y.clone()).abs().sqrt(),
        lambda y: torch.where(y > 3, (y - 3).log(), 0.0),
    ],
)
def test_a_term_with_no_finite_slope_leaves_the_stiff_one(term, compile):
    def rates(y):
        return -1e6 * (y - 1) + term(y)

    y = pt.integrate_cells(rates, [[2.0]], 10.0, max_steps=500, compile=compile)
    assert y.item() == pytest.approx(1, rel=1e-6)


def logistic(y, t):
    return 3 * y * (1 - y) * (1 + t.cos()[..., None])


@both_paths
@pytest.mark.parametrize(
    "rates",
    [
        torch.no_grad()(logistic),
        torch.inference_mode()(logistic),
        lambda y, t: logistic(y.detach(), t.data),
        lambda y, t: logistic(y, t).detach(),
    ],
    ids=["no_grad", "inference_mode", "detached arguments", "detached result"],
)
def test_switching_autograd_off_changes_nothing(rates, compile):
    found, plain = (pt.integrate_cells(f, [0.1], 1.0, compile=compile) for f in (rates, logistic))
    assert found.item() == pytest.approx(plain.item(), rel=1e-12)
    assert plain.item() == pytest.approx(1 / (1 + 9 * math.exp(-3 - 3 * math.sin(1))), rel=1e-6)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, y):
        context.save_for_backward(y)
        return torch.from_numpy(y.detach().numpy() ** 3)

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def test_numpy_needs_a_derivative_of_its_own():
    y = pt.integrate_cells(lambda y: -Cube.apply(y), [1.0], 4.0, compile=False)
    assert y.item() == pytest.approx(1 / 3, rel=2e-6)
    with pytest.raises(TypeError, match="NumPy"):
        pt.integrate_cells(lambda y: torch.tensor(-y.detach().numpy()), [1.0], 4.0, compile=False)


@both_paths
def test_a_reaction_may_take_a_gradient_itself(compile):
    def rates(y):
        with torch.enable_grad():
            y = y.detach().requires_grad_()
            return -torch.autograd.grad((y**4).sum() / 4, y)[0]

    y = pt.integrate_cells(rates, [1.0], 4.0, compile=compile)
    assert y.item() == pytest.approx(1 / 3, rel=2e-6)


@both_paths
@pytest.mark.parametrize(
    "rates",
    [
        torch.vmap(lambda y: torch.stack([-(y[0] ** 3)])),
        torch.func.grad(lambda y: -(y**4).sum() / 4),
        lambda y: torch.tensor([[-(cell[0] ** 3)] for cell in y]),
    ],
    ids=["vmap", "grad", "list"],
)
def test_a_reaction_may_be_written_cell_by_cell(rates, compile):
    y = pt.integrate_cells(rates, [1.0], 4.0, max_steps=100, compile=compile)
    assert y.item() == pytest.approx(1 / 3, rel=2e-6)


def test_a_compiled_reaction_may_squeeze():
    y = pt.integrate_cells(lambda y: -(y.squeeze()[:, None] ** 3), [1.0], 4.0)
    assert y.item() == pytest.approx(1 / 3, rel=2e-6)


@both_paths
def test_a_default_network_gets_float64_arithmetic(compile):
    torch.manual_seed(0)
    layers = nn.Linear(2, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.SiLU()
    network = nn.Sequential(*layers, nn.Linear(8, 2), nn.Softplus())
    y = pt.integrate_cells(network, [0.3, -0.2], 1.0, rtol=1e-9, compile=compile)
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}
    np.testing.assert_allclose(y.detach(), radau(network.double(), [0.3, -0.2], 1.0), rtol=1e-8)


@both_paths
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_stoichiometry_matrix(layout, compile):
    dense = torch.tensor([[-1.0, 0], [1, -2], [0, 1]])
    sparse = dense.to_sparse(layout=layout)

    def rates(y, matrix=sparse):
        return (matrix @ torch.stack([3 * y[..., 0], y[..., 1] ** 2])).T

    y = pt.integrate_cells(rates, [1.0, 0, 0], 2.0, compile=compile)
    expected = radau(lambda y: rates(y, dense.double()), [1.0, 0, 0], 2.0)
    np.testing.assert_allclose(y, expected, rtol=2e-5)


@pytest.mark.parametrize(("species", "reactions"), [(12, 20), (100, 300)])
def test_a_large_mechanism_matches_radau(species, reactions):
    rates, start = random_mechanism(species, reactions)
    y = pt.integrate_cells(rates, start, 0.1, rtol=1e-7)
    np.testing.assert_allclose(y, radau(rates, start.numpy(), 0.1), rtol=2e-6, atol=1e-11)


def test_a_cell_whose_pivots_need_exchanging_is_right_and_disturbs_no_other():
    def rates(y, w):
        a, b, c = y.unbind(-1)
        return torch.stack([w * (b - 1), w * (c - a), -w * (b - 1 + c) + a - c], -1)

    # At a large w the steps grow until the zero on the diagonal is no pivot.
    w, y0 = torch.tensor([1.0, 1e9, 2.0], dtype=torch.float64), torch.ones(3, 3).double()
    y = pt.integrate_cells(rates, y0, 1.0, parameters={"w": w}, max_steps=2000)
    torch.testing.assert_close(y[1], y.new_tensor([0, 1, 0]), rtol=0, atol=1e-9)
    assert torch.equal(y[::2], pt.integrate_cells(rates, y0[::2], 1.0, parameters={"w": w[::2]}))
