"""What a user may write as a Riemann solver, and what is said of the rest."""

import math
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from support.sweeps import DELTA, DT, advanced, rough

from petsctorch.claw.riemann import RiemannSolver, tracing
from petsctorch.claw.riemann.shallow import shallow_roe_with_efix as shallow
from petsctorch.claw.sweeps import Classic, SharpClaw, Sweeps
from petsctorch.codegen.backends import forced

UPWIND = Classic(order=1)


def assert_advects(sweeps, speed, data=None, method=UPWIND):
    q, _ = rough(1, 0, (21,))
    found, number = advanced(sweeps, method, q, None, data=data or {})
    jump = (q[:, 2:-2] - q[:, 1:-3]) if speed > 0 else (q[:, 3:-1] - q[:, 2:-2])
    torch.testing.assert_close(found, q[:, 2:-2] - speed * DT / DELTA[0] * jump, rtol=0, atol=1e-15)
    assert float(number) == pytest.approx(abs(speed) * DT / DELTA[0], rel=1e-15)


def advecting(speed):
    return Sweeps(RiemannSolver(lambda a, b, problem_data: ([b - a], [speed(problem_data)])))


def test_tensors_that_get_no_gradient_are_named():
    speed, factor = (torch.ones((), dtype=torch.float64, requires_grad=True) for _ in range(2))
    with pytest.warns(UserWarning, match=r"no gradient by problem_data\['u'\], a tensor of shape"):
        assert_advects(advecting(lambda data: data["u"] * factor), 1.0, {"u": speed})


def test_new_values_need_no_new_trace_and_other_entries_are_ignored():
    sweeps = advecting(lambda data: data["u"] * data["factors"][1] - data.get("drift", 0))
    with mock.patch.object(tracing, "trace", wraps=tracing.trace) as trace:
        for u, factor in (
            (0, 1),
            (1, np.float32(1)),
            (0.3, -2.0),
            (np.int64(2), torch.tensor(0.5)),
        ):
            data = {"u": u, "factors": [0, factor], "label": object(), "large": np.empty(10**6)}
            assert_advects(sweeps, float(u * factor), data)
        assert trace.call_count == 1
        assert_advects(sweeps, 0.9, data | {"drift": 0.1})


@pytest.mark.parametrize(
    ("speed", "cases"),
    [
        (lambda data: math.sqrt(data["a"]), [(4.0, 2), (9.0, 3)]),
        (lambda data: sum(range(data["a"])), [(3, 3), (2, 1)]),
        (lambda data: 2 if data["a"] > 0 else -1, [(1.0, 2), (-1.0, -1)]),
        (lambda data: {"up": 1, "down": -1}[data["a"]], [("up", 1), ("down", -1)]),
        (lambda data: 2 if data["a"] is True else 3, [(True, 2), (False, 3)]),
        (lambda data: data["a"]["u"], [({"u": 0.3}, 0.3), ({"u": 0.4}, 0.4)]),
        (lambda data: data["a"][70], [(np.arange(99) / 70, 1), (np.full(99, 0.3), 0.3)]),
    ],
)
def test_entries_that_python_reads_are_traced_again_when_they_change(speed, cases):
    sweeps = advecting(speed)
    with warnings.catch_warnings(action="error"), forced("torch"):
        for value, expected in cases:
            assert_advects(sweeps, expected, {"a": value})


def test_solvers_share_no_state_and_follow_what_they_close_over():
    speeds = [0.7, -0.4]
    first, second = advecting(lambda _: speeds[0]), advecting(lambda _: speeds[1])
    for _ in range(2):
        assert_advects(first, speeds[0])
        assert_advects(second, speeds[1])
        speeds[0] = 0.2
        first.refresh()
        second.refresh()


def test_new_tensors_are_float64_and_arguments_may_be_overwritten():
    def normal(left, right):
        speeds = torch.zeros(1, left.shape[1])
        speeds[0] = torch.where(left[0] > 0, 0.1, 0.2)
        return [right.sub_(left)], speeds

    assert_advects(Sweeps(RiemannSolver(normal)), 0.1)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("speed", [0.3, -0.3])
def test_fwaves_go_where_their_speeds_take_them(speed):
    sweeps = Sweeps(RiemannSolver(lambda a, b: ([speed * (b - a)], [speed]), fwave=True))
    with forced("torch"):
        assert_advects(sweeps, speed, method=UPWIND._replace(fwave=True))


def test_an_fwave_is_shared_at_rest_and_not_lost_at_a_speed_that_is_nan():
    sweeps = Sweeps(RiemannSolver(lambda a, b: ([b - a], [(a[0] - a[0].abs()).sqrt()]), fwave=True))
    q, _ = rough(1, 0, (9,))
    q[0, 9] = -1
    with forced("torch"):
        found, _ = advanced(sweeps, UPWIND._replace(fwave=True), q, None)
    expected = q[:, 2:-2] - DT / DELTA[0] * (q[:, 3:-1] - q[:, 1:-3]) / 2
    expected[:, 7:] = math.nan
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-15, equal_nan=True)


def test_transverse_solvers_are_told_their_side_axes_and_cells():
    # aux holds each cell's place, and q is its x, so each call can check what it is given.
    cells = torch.stack(torch.meshgrid(*[torch.arange(7.0).double()] * 3, indexing="ij"))
    aux = cells.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    seen = set()

    def checking(shifts):
        def split(left, right, part, aux_below, aux, aux_above, axis, normal_axis, side):
            if bool((aux == aux.round()).all() & (aux.std(1) > 0).all()):  # Not a trial call.
                offsets = aux - (left, right)[side]
                assert (offsets.abs().sum(0) == shifts).all() and not offsets[axis].any()
                assert ((right - left)[normal_axis] == 1).all()
                assert ((aux_above - aux)[axis] == 1).all() and ((aux - aux_below)[axis] == 1).all()
                seen.add((shifts, axis, normal_axis, side))
            return part, part

        return split

    solver = RiemannSolver(lambda a, b: ([b - a], [1]), checking(0), checking(1))
    with pytest.warns(UserWarning, match="runs eagerly"), forced("torch"):
        advanced(Sweeps(solver), Classic(transverse_waves=22), aux, aux)
    assert len(seen) == 2 * 6 * 2


@pytest.mark.parametrize(
    ("hide", "reason"),
    [
        (lambda q: q if (q[0] > 0).all() else -q, "reads a value into Python"),
        (lambda q: torch.from_numpy(q.numpy()), "passes its arguments to NumPy"),
    ],
)
def test_what_cannot_be_traced_runs_eagerly_with_one_warning(hide, reason):
    def normal(left, right, problem_data, axis):
        return shallow.normal(hide(left), right, problem_data=problem_data, axis=axis)

    eager = Sweeps(RiemannSolver(normal, shallow.transverse))
    with pytest.warns(UserWarning, match=f"normal. runs eagerly.*{reason}") as caught:
        for method, is_split in [(Classic(transverse_waves=2), False), (SharpClaw(), False)]:
            q, _ = rough(3, 0, (13, 9), method.num_ghost)
            with forced("cpu" if "NumPy" in reason and method == SharpClaw() else "torch"):
                found = advanced(eager, method, q, None, is_split=is_split)
            expected = advanced(Sweeps(shallow), method, q, None, is_split=is_split)
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-14)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("normal", "error", "words"),
    [
        (lambda a, b: b - a, TypeError, r"must return \(waves, speeds\) or .* shape \(2, 23\)"),
        (lambda a, b: ((b - a)[None], [1]), TypeError, "its waves in a list"),
        (lambda a, b: ([b[0] - a[0]], [1]), ValueError, r"each wave as .* shape \(23,\)"),
        (lambda a, b: ([(b - a).T], [1]), ValueError, r"\(2, n\).* shape \(23, 2\)"),
        (lambda a, b: ([b - a], [1, 2]), ValueError, r"the speeds .* it gave \[1, 2\]"),
        (lambda a, b: ([b - a], [None]), ValueError, r"the speeds .* it gave \[None\]"),
        (lambda a, b: ([b - a], [1], a, b[:1]), ValueError, "each fluctuation"),
        (lambda a, b: ([b - a], [a.max()]), ValueError, "each interface alike and alone"),
        (lambda a, b: ([b - a], [float(a.max())]), ValueError, "each interface alike and alone"),
        (lambda a, b: ([b - a], [max(a[0], 1)]), RuntimeError, "at once: use torch.where"),
        (lambda a, b, aux_left: aux_left[0], IndexError, r"tried on .* aux_left \(0, 23\)"),
        (lambda a, b, problem_data: problem_data["g"], KeyError, r"problem_data\['g'\], which"),
        (lambda a, b: ([b - a], [1]), ValueError, "no transverse solver"),
    ],
)
def test_a_faulty_solver_is_told_what_is_wrong(normal, error, words):
    q, _ = rough(2, 0, (5, 5))
    with pytest.raises(error, match=words):
        advanced(Sweeps(RiemannSolver(normal)), Classic(transverse_waves=1), q, None)


def test_arguments_that_a_solver_cannot_get_are_named_at_once():
    with pytest.raises(TypeError, match=r"must take \(left, right\), then any of aux_left.*gamma"):
        RiemannSolver(lambda left, right, gamma: None)
    with pytest.raises(TypeError, match="transverse Riemann solver must be a function, not 3"):
        RiemannSolver(lambda left, right, scale=2: None, 3)
