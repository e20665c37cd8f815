import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from support.reactions import robertson

import petsctorch as pt
from petsctorch.bench import _hires

both_paths = pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])


def hires(y):
    return torch.stack(_hires.rates(y.unbind(-1)), dim=-1)


def forced(y, t, k):
    """Relaxes at rate k to sin t, plus a term that blows up for k = 0."""
    t, k = t[..., None], k[..., None]
    return torch.where(k == 0, y * y, torch.cos(t) - k * (y - torch.sin(t)))


def exact(y0, k, start, end):
    return np.sin(end) + (y0 - np.sin(start)) * torch.exp(-k[..., None] * (end - start))


@both_paths
def test_hires_matches_radau(compile):
    starts = np.array(_hires.START) * np.array([[1.0], [0.8]])
    y = pt.integrate_cells(hires, starts, _hires.DURATION, rtol=1e-7, atol=1e-10, compile=compile)
    for start, found in zip(starts, y, strict=True):
        span, rhs = (0, _hires.DURATION), lambda t, y: _hires.rates(y)
        radau = solve_ivp(rhs, span, start, "Radau", rtol=1e-10, atol=1e-13).y[:, -1]
        np.testing.assert_allclose(found, radau, rtol=1e-6)


@both_paths
def test_robertson_reaches_the_published_values(compile):
    atol = [1e-16, 1e-20, 1e-10]
    y = pt.integrate_cells(robertson, [1.0, 0, 0], 1e11, rtol=1e-7, atol=atol, compile=compile)
    published = [2.083340149701255e-8, 8.333360770334713e-14, 0.9999999791665050]
    np.testing.assert_allclose(y, published, rtol=1e-6)


@both_paths
def test_time_and_parameters_reach_each_cell(compile):
    k = torch.logspace(-1, 6, 12, dtype=torch.float64).view(4, 3)
    y0 = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3, 1)
    y = pt.integrate_cells(forced, y0, 2.0, parameters={"k": k}, start_time=1.0, compile=compile)
    torch.testing.assert_close(y, exact(y0, k, 1.0, 3.0), rtol=0, atol=5e-6)
    assert y0[0, 0, 0] == -1


@both_paths
def test_one_step_has_order_four_and_damps_stiff_modes(compile):
    def error(k, h):
        # Tolerances this loose take a single step.
        y0, k = torch.tensor([[0.3]], dtype=torch.float64), torch.tensor([k], dtype=torch.float64)
        options = {"atol": 1e30, "max_steps": 1, "start_time": 1.0, "compile": compile}
        y = pt.integrate_cells(forced, y0, h, parameters={"k": k}, **options)
        return float((y - exact(y0, k, 1.0, 1.0 + h)).abs())

    assert np.log2(error(1.0, 0.04) / error(1.0, 0.02)) == pytest.approx(5, abs=0.15)
    assert error(1e12, 0.5) < 1e-10


@both_paths
def test_rows_that_need_exchanging_are_solved(compile):
    matrix = torch.tensor([[0, 1.0, 0], [-1e6, -1e3, 50], [2e4, 0, -7]], dtype=torch.float64)
    y0 = torch.eye(3, dtype=torch.float64)
    y = pt.integrate_cells(lambda y: y @ matrix.T, y0, 0.5, compile=compile)
    torch.testing.assert_close(y, torch.matrix_exp(0.5 * matrix).T, rtol=2e-5, atol=1e-8)


@given(st.integers(0, 2**32), st.integers(1, 700), st.sampled_from([200, 3000, 1 << 26]))
def test_a_cell_depends_on_neither_its_neighbours_nor_the_budget(seed, count, budget):
    random = np.random.default_rng(seed)
    y0 = random.random((count, 3)) * [1, 1e-5, 1]
    whole = pt.integrate_cells(robertson, y0, 10.0)
    some = random.permutation(count)[: min(count, 20)]
    assert torch.equal(
        pt.integrate_cells(robertson, y0[some], 10.0, memory_budget=budget), whole[some]
    )


def test_threads_share_the_cells_without_changing_them():
    y0 = np.random.default_rng(0).random((3, 1001, 3)) * [1, 1e-5, 1]
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(pt.integrate_cells(robertson, y0, 1.0, memory_budget=50_000 * threads**2))
    torch.set_num_threads(before)
    assert torch.equal(*results)


@both_paths
def test_failed_cells_are_listed_and_the_rest_finish(compile):
    y0, k = torch.ones(2, 3, 1, dtype=torch.float64), torch.ones(2, 3, dtype=torch.float64)
    k[0, 2], y0[1, 1] = 0, torch.nan
    with pytest.raises(pt.CellsFailedError, match=r"2 of 6 .* cell \(0, 2\)") as caught:
        pt.integrate_cells(forced, y0, 2.0, rtol=1e-3, parameters={"k": k}, compile=compile)
    failure = caught.value
    assert failure.indices.tolist() == [[0, 2], [1, 1]]
    assert failure.times.tolist() == pytest.approx([1, 0], abs=1e-2)  # y' = y² ends at t = 1.
    torch.testing.assert_close(failure.y[:, 0], exact(y0, k, 0, 2.0)[:, 0], rtol=2e-3, atol=0)


@both_paths
def test_each_cause_of_failure_is_named(compile):
    with pytest.raises(pt.CellsFailedError, match="max_steps"):
        pt.integrate_cells(robertson, [[1.0, 0, 0]], 1e11, max_steps=5, compile=compile)
    with pytest.raises(pt.CellsFailedError, match=r"cell 1, stopped at t = 0: .* not finite"):
        pt.integrate_cells(robertson, [[1.0, 0, 0], [np.inf, 0, 0]], 1e-3, compile=compile)


def test_trivial_tasks_and_float32():
    assert pt.integrate_cells(robertson, torch.empty(0, 3), 1.0).shape == (0, 3)
    y0 = torch.tensor([[1.0, 0, 0], [0, 0, 0]])
    assert torch.equal(pt.integrate_cells(robertson, y0, 0), y0)
    with torch.inference_mode():
        y = pt.integrate_cells(robertson, y0, 1.0)
    assert torch.equal(y, pt.integrate_cells(robertson, y0.double(), 1.0).float())


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"rhs": lambda y: y[..., :2]}, ValueError, r"returned shape \(2, 2\)"),
        ({"rhs": lambda y: [y]}, TypeError, "returned a list"),
        ({"rhs": lambda t, y: y}, TypeError, r"write \(y, t\)"),
        ({"y0": torch.ones(4, 3, dtype=torch.int64)}, ValueError, "int64"),
        ({"duration": -1}, ValueError, "duration must be positive or zero, not -1"),
        ({"rtol": float("nan")}, ValueError, "rtol must be finite"),
        ({"atol": [1e-9] * 2}, ValueError, "3 species"),
        ({"atol": 0}, ValueError, "atol must be positive"),
        ({"parameters": {"k": torch.ones(5)}}, ValueError, r"'k' has shape \(5,\)"),
        ({"memory_budget": 10}, ValueError, "one cell takes"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        pt.integrate_cells(**{"rhs": robertson, "y0": torch.ones(4, 3), "duration": 1.0} | changes)


@pytest.mark.parametrize("compile", [True, False])
def test_a_half_order_reaction_starts_from_nothing(compile):
    y = pt.integrate_cells(lambda y: 1 - y.sqrt(), [[0.0]], 1.0, compile=compile).item()
    assert -2 * (y**0.5 + np.log(1 - y**0.5)) == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("rhs", [lambda y: y.mean() - y, lambda y, t: y * float(t[0].detach())])
def test_an_eager_function_that_mixes_cells_is_refused(rhs):
    with pytest.raises(ValueError, match="mixes cells"):
        pt.integrate_cells(rhs, torch.ones(5, 2), 1.0, compile=False)


def test_a_product_along_the_wrong_axis_is_explained():
    with pytest.raises(RuntimeError, match=r"state \(3, 2\), k \(3,\)"):
        pt.integrate_cells(
            lambda y, k: -k * y, torch.ones(2, 2), 1.0, parameters={"k": [1, 2]}, compile=False
        )


def test_a_failure_survives_a_trip_between_processes():
    with pytest.raises(pt.CellsFailedError) as caught:
        pt.integrate_cells(torch.neg, [[1.0], [np.nan]], 1e-3, compile=False)
    assert pickle.loads(pickle.dumps(caught.value)).indices.tolist() == [[1]]
