"""The gradients of `integrate_cells`, against exact solutions, SciPy and Taylor's formula."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from torch import nn

import petsctorch as pt
from petsctorch.models.cells import compiled, gradient, reverse_compiled

pytestmark = pytest.mark.filterwarnings("error")
both_ways = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])


def variable(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def robertson(y, k):
    a, b, c = y.unbind(-1)
    first, second = k * a - 1e4 * b * c, 3e7 * b * b
    return torch.stack([-first, first - second, second], dim=-1)


def robertson_gradient(k, of=(1.0, 1e4, 0.0), y0=(1.0, 0, 0), **options):
    y0, k = variable([y0] * len(k)), variable(k)
    y = pt.integrate_cells(robertson, y0, 40.0, parameters={"k": k}, **options)
    (y @ y.new_tensor(of)).sum().backward()
    return torch.cat([y0.grad, k.grad[:, None]], dim=1)


def robertson_sensitivities(k):
    def rates(t, z):
        (a, b, c), s = z[:3], z[3:].reshape(3, 4)
        first, second = k * a - 1e4 * b * c, 3e7 * b * b
        of_first = np.array([k, -1e4 * c, -1e4 * b]) @ s + [0, 0, 0, a]
        of_second = 6e7 * b * s[1]
        return [-first, first - second, second, *-of_first, *(of_first - of_second), *of_second]

    z = solve_ivp(rates, (0, 40), [1, 0, 0, *np.eye(3, 4).flat], "LSODA", rtol=1e-11, atol=1e-15).y
    return z[3:, -1].reshape(3, 4)


def test_a_stiff_gradient_equals_scipys_sensitivities():
    k = [0.01, 0.04, 0.3]
    expected = np.array([[1, 1e4, 0] @ robertson_sensitivities(each) for each in k])
    np.testing.assert_allclose(robertson_gradient(k), expected, rtol=2e-5)
    np.testing.assert_allclose(robertson_gradient(k, rtol=1e-9), expected, rtol=2e-8)


def test_the_eager_gradient_is_the_compiled_one():
    ours, eager = (robertson_gradient([0.01, 0.3], rtol=1e-3, compile=c) for c in (True, False))
    torch.testing.assert_close(ours, eager, rtol=1e-9, atol=0)


def test_a_conserved_total_has_the_exact_gradient():
    found = robertson_gradient([0.04], of=(1.0, 1, 1))
    torch.testing.assert_close(found, found.new_tensor([[1, 1, 1, 0]]), rtol=0, atol=1e-12)


def test_a_budget_bounds_the_tape_and_changes_no_digit(monkeypatch):
    k, blank, sizes = np.linspace(0.01, 0.3, 19).tolist(), gradient.Tape.blank, []
    expected = robertson_gradient(k, switch_times=[1.0])

    def measured(*arguments):
        sizes.append((tape := blank(*arguments)).rows.nbytes)
        return tape

    monkeypatch.setattr(gradient.Tape, "blank", measured)
    for budget in (2_000, 60_000):  # Less than one cell's steps, and those of a few.
        sizes.clear()
        assert robertson_gradient(k, switch_times=[1.0], memory_budget=budget).equal(expected)
        assert budget / 4 < max(sizes) <= budget / 2


def test_a_cell_at_rest_takes_one_step_but_its_gradient_is_accurate():
    # With nothing there, a decays into b, and b stays.
    found = robertson_gradient([0.04], of=(1.0, 0, 0), y0=(0.0, 0, 0))[0, 0]
    assert abs(found / math.exp(-40 * 0.04) - 1) < 1e-6

    y0, turn = variable([[0.0, 0]]), torch.tensor([300.0, -300])
    pt.integrate_cells(lambda y: y.flip(-1) * turn, y0, 1.0)[0, 0].backward()
    np.testing.assert_allclose(y0.grad[0], [math.cos(300), math.sin(300)], atol=1e-6)


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()
        self.log_rate = nn.Parameter(torch.tensor(3.0, dtype=torch.float64))

    def forward(self, y, t, k, drive):
        pull = self.log_rate.exp() * (y.flip(-1) * y - y * k[..., None])
        return self.layers(y) + pull * y.new_tensor([1, 0.01]) + drive * (3 * t).sin()[..., None]


@both_ways
def test_taylors_remainder_is_of_second_order_in_every_input(compile):
    closure, y0 = Closure(), variable([[[0.3, 0.2], [0.1, 0.5]], [[0.4, 0.1], [0.2, 0.2]]])
    parameters = {"k": variable(2.0), "drive": variable([[[1.0, 0.5], [0.2, -0.3]]])}
    options = {"parameters": parameters, "start_time": 0.2, "switch_times": [0.5]}

    def loss(**more):
        return pt.integrate_cells(closure, y0, 0.5, **options, **more).square().sum()

    inputs = [y0, *parameters.values(), *closure.parameters()]
    gradients = torch.autograd.grad(loss(compile=compile, rtol=1e-8 if compile else 1e-4), inputs)
    kernels = compiled.stiff_cells, reverse_compiled.stiff_cells_undone
    misses = [each.cache_info().misses for each in kernels]
    with torch.no_grad():
        base = loss(rtol=1e-10)
        for tensor, slope in zip(inputs, gradients, strict=True):
            way, kept, remainders = torch.randn_like(tensor), tensor.clone(), []
            for step in (2e-2, 1e-2):
                tensor.copy_(kept + step * way)
                remainders.append(loss(rtol=1e-10) - base - step * (slope * way).sum())
            tensor.copy_(kept)
            assert abs(math.log2(remainders[0] / remainders[1]) - 2) < 0.1
    if compile:
        nn.init.zeros_(closure.layers[2].weight)
        loss().backward()
        assert misses == [each.cache_info().misses for each in kernels]


@both_ways
def test_a_tensor_computed_from_another_counts_once_and_keeps_its_dtype(compile):
    logarithm, y0 = variable(0.5, torch.float32), torch.ones(3, 1)
    k = logarithm.exp()
    y = pt.integrate_cells(lambda y: -(k + logarithm) * y, y0, 1.0, compile=compile, rtol=1e-5)
    y.sum().backward()
    expected = -3 * (math.exp(0.5) + 1) * math.exp(-math.exp(0.5) - 0.5)
    assert y.dtype == torch.float32 and abs(logarithm.grad / expected - 1) < 1e-4


def test_an_eager_weight_is_found_though_the_first_cell_never_uses_it():
    k = variable(2.0)

    def rhs(y):
        f = -y
        if (large := y > 5).any():
            f[large] = -k * y[large]
        return f

    y = pt.integrate_cells(rhs, [[1.0], [100.0]], 0.5, compile=False, rtol=1e-5)
    assert abs(torch.autograd.grad(y.sum(), k)[0] / (-50 / math.e) - 1) < 1e-4


def test_weights_that_the_compiler_cannot_follow_have_an_eager_gradient_or_a_warning():
    matrix = variable([[2.0]])
    y = pt.integrate_cells(lambda y: -y @ torch.linalg.inv(matrix), [[1.0]], 1.0)
    with pytest.warns(UserWarning, match="gradient runs eagerly.*linalg"):
        y.sum().backward()
    assert abs(matrix.grad / (math.exp(-0.5) / 4) - 1) < 1e-5
    y = pt.integrate_cells(lambda y: -y * matrix.item(), [[1.0]], 0.01)
    with pytest.warns(UserWarning) as caught:
        y.sum().backward()
    assert "Python number" in str(caught[-1].message)


def test_a_closure_that_changes_before_the_backward_pass_is_never_mistaken():
    y0, results = variable([[1.0]]), []
    for compile in (True, False):
        k = 2.0
        results.append(pt.integrate_cells(lambda y: -k * y, y0, 0.1, compile=compile))  # noqa: B023
    k = 3.0
    assert abs(torch.autograd.grad(results[0].sum(), y0)[0] - math.exp(-0.2)) < 1e-6
    with pytest.raises(RuntimeError, match="closes over has changed"):
        results[1].sum().backward()


def half_order(y, k):
    root = k[..., 0] * y[..., 0].sqrt()
    return torch.stack([k[..., 1] - root, root], dim=-1)


@pytest.mark.parametrize("unit", [1.0, 1e-20])
def test_a_slope_that_is_not_finite_reaches_only_what_depends_on_it(unit):
    # Cells: a stays zero, a runs out, a is fed from zero, and nothing of the kind.
    y0 = variable([[0.0, 0], [0.25, 0], [0, 0], [4, 0]])
    k = variable([[unit, 0], [unit, 0], [unit, unit], [unit, 0]])

    def product(k):
        return pt.integrate_cells(half_order, y0, 2 / unit, parameters={"k": k}, rtol=1e-8)[:, 1]

    with pytest.warns(UserWarning, match="by y0, parameter 'k' is not finite"):
        product(k).sum().backward()
    assert y0.grad.isnan().nonzero().tolist() == [[0, 0], [2, 0]]
    # A feed would act while a is zero.
    assert k.grad.isnan().nonzero().tolist() == [[0, 1], [1, 1]]
    np.testing.assert_allclose(y0.grad[[1, 3]], [[1, 1], [0.5, 1]], atol=1e-5)
    np.testing.assert_allclose(k.grad[[0, 1, 3], 0] * unit, [0, 0, 2], atol=1e-5)
    for column in range(2):
        step = 1e-3 * unit * torch.eye(2)[column].double() * (k[:, 1:] > 0)
        slope = (product(k + step) - product(k - step))[2] / 2e-3
        assert abs(k.grad[2, column] * unit / slope - 1) < 1e-4


def test_eagerly_such_a_slope_is_loud_too_and_an_unused_cell_does_no_harm():
    y0, k = variable([[0.0, 0], [4, 0]]), variable([[1.0, 0]])
    y = pt.integrate_cells(half_order, y0, 0.1, parameters={"k": k}, compile=False)
    assert torch.autograd.grad(y[1, 1], k, retain_graph=True)[0].isfinite().all()
    with pytest.warns(UserWarning, match="not finite"):
        assert torch.autograd.grad(y[:, 1].sum(), y0)[0][0, 0].isnan()


@both_ways
def test_a_jump_that_a_variable_moves_is_named_and_a_kink_is_not(compile):
    def rhs(y, t, jump, until):
        return -(y - 1).relu() - 1 - jump[..., None] * (y > 1.5) - 1.0 * (t < until)[..., None]

    def slope(jump, until):
        parameters = {"jump": torch.tensor(jump), "until": variable(until)}
        y = pt.integrate_cells(rhs, y0, 1.0, parameters=parameters, compile=compile, rtol=1e-3)
        return torch.autograd.grad(y.sum(), y0)[0]

    y0 = variable([[2.0], [2.0]])
    np.testing.assert_allclose(slope([0.0, 0], [-1.0, -1]), 0.5, rtol=1e-2)
    for jump, until in (([0.0, 1], [-1.0, -1]), ([0.0, 0], [-1.0, 0.3])):
        with pytest.warns(UserWarning, match="1 of 2 cells, first in cell 1: a rate jumps"):
            slope(jump, until)


@pytest.mark.parametrize(("decay", "switches"), [(0.0, None), (50.0, [0.5])])
def test_a_jump_just_where_a_step_ends_is_named(decay, switches):
    def rhs(y, t, onset, decay):
        return (decay * t**9 - 1.0 * (t > onset))[..., None] * y

    parameters = {"onset": variable(0.5), "decay": decay}
    known = {"parameters": parameters, "switch_times": switches, "rtol": 1e-2}
    with pytest.warns(UserWarning, match="a rate jumps"):
        pt.integrate_cells(rhs, variable([[1.0, 0.0]]), 1.0, **known).sum().backward()


def test_what_gets_no_gradient_is_named():
    y0, number = variable([[1.0, 0, 0]]), variable(0.04)
    for name in ("duration", "start_time", "switch_times"):
        with pytest.warns(UserWarning, match=f"no gradient by {name}"):
            pt.integrate_cells(robertson, y0, **{"duration": 1, name: number}, parameters={"k": 1})
    with pytest.warns(UserWarning, match="no gradient by the list parameter 'k'"):
        pt.integrate_cells(robertson, y0, 1.0, parameters={"k": [number]})
    y = pt.integrate_cells(robertson, y0, 1.0, parameters={"k": number})
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), y0, create_graph=True)
    pt.integrate_cells(robertson, y0, 0.0, parameters={"k": number}).sum().backward()
    assert (y0.grad == 1).all() and number.grad == 0
