"""Traced programs against torch.func, run as Python so that nothing needs compiling."""

import numpy as np
import pytest
import torch

from petsctorch.models.pointwise import Pointwise, as_columns
from petsctorch.models.tracing.program import _definitions, trace

MATRIX = torch.arange(9.0, dtype=torch.float64).view(3, 3) / 7 - 0.4
NETWORK = torch.nn.Sequential(
    torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3)
).double()


def filled_in_place(y):
    out = torch.zeros_like(y)
    out[..., 0] = -y[..., 0] * y[..., 1]
    out[..., 1] += y[..., 2] ** 2
    out[..., 1] -= 3
    out[..., 2] = 0.25
    return out


def masked(y):
    y[y < 0.8] = 0.1
    out = y * y
    out[y[..., 0] > 1] = 0.5
    return out


def with_everything(y, t, k, kind):
    return torch.sin(t)[..., None] * y * k + (kind == 1)[..., None] * y.flip(-1)


FUNCTIONS = {
    "powers": lambda y: y**2 - y**-3 + y**0.5 + y**2.5 + 2**y + y ** y.roll(1, -1),
    "quotients": lambda y: 1 / y + y / (1 + y.sum(-1, keepdim=True)) + y.rsqrt() - (2 - y),
    "transcendental": lambda y: (-1 / y).exp() * y.log() + y.tanh() + y.sigmoid() + y.erf(),
    "angles": lambda y: y.cos() * y.tan() + y.atan() + torch.atan2(y, y.flip(-1)) + y.log1p(),
    "kinks": lambda y: (y - 1).abs() + y.clamp(0.7, 1.2) + (y - 1).relu() + y.maximum(y.flip(-1)),
    "choices": lambda y: torch.where((y > 1) & ~(y > 1.3), y * y, -y) + (y < 0.8).double() * y,
    "matrices": lambda y: y @ MATRIX.T + (y @ MATRIX[0])[..., None],
    "einsum": lambda y: torch.einsum("...i,...j,ij->...i", y, y, MATRIX),
    "indices": lambda y: y[..., [0, 0, 2]] * y.index_select(-1, torch.tensor([1, 1, 0])),
    "pieces": lambda y: torch.cat([y[..., 1:] * y[..., :1], y.mean(-1, True)], -1),
    "transposed": lambda y: torch.stack([a * b for a, b in zip(y.T, y.T.flip(0), strict=True)]).T,
    "mass action": lambda y: (y[..., None, :] ** MATRIX.round().abs()).prod(-1) @ MATRIX,
    "in place": filled_in_place,
    "clamps its argument": lambda y: y.clamp_(min=1.0) * 2,
    "masked": masked,
    "drag": lambda y: -y * y.norm(dim=-1, keepdim=True),
    "constant": lambda y: torch.ones_like(y),
    "module": NETWORK,
    "inputs": with_everything,
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_program_equals_torch_func_away_from_where_it_was_traced(name):
    torch.manual_seed(0)
    y, t = torch.rand(12, 3, dtype=torch.float64) + 0.5, torch.rand(12, dtype=torch.float64)
    inputs = {"k": torch.rand_like(y), "kind": torch.arange(12) % 2} if name == "inputs" else {}
    function = Pointwise(FUNCTIONS[name])
    # Zero is where a rule that looks at values, as prod's does, would take another branch.
    program = trace(function, torch.zeros_like(y), 0.0, inputs)
    linearise = _definitions(program.source)["linearise"]

    expected = [part.detach().flatten(1).numpy() for part in function.linearised(y, t, inputs)]
    columns = as_columns(inputs, len(y)).numpy()
    for cell in range(len(y)):
        found = np.empty(3), np.empty(9), np.empty(3)
        linearise(y[cell].numpy(), t[cell].item(), columns[cell], program.constants, *found)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs[cell], rtol=1e-12, atol=1e-13)


def traced(function):
    return trace(Pointwise(function), torch.ones(1, 2, dtype=torch.float64), 0.0, {})


def test_other_coefficients_give_the_same_source():
    first, second = (traced(lambda y, rate=rate: -rate * y * y) for rate in (3.5, 7.25))
    assert first.source == second.source
    assert not np.array_equal(first.constants, second.constants)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda y: y if y.sum() > 0 else -y, "reads a value into Python"),
        (torch.lgamma, "lgamma"),
        (lambda y: y * torch.rand(2), "different values"),
        (lambda y: y * MATRIX[0][(y > 0).long()], "indexes by a computed value"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, reason):
    with pytest.warns(UserWarning, match=reason):
        assert traced(function) is None


@pytest.mark.parametrize("function", [lambda y: y - y.mean(), lambda y: torch.stack([y[1], y[0]])])
def test_a_function_that_mixes_cells_is_refused(function):
    with pytest.raises(ValueError, match="mixes cells"):
        traced(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, t: y * torch.as_tensor(np.interp(t.detach().numpy(), [0, 1], [0, 5]))[..., None],
        lambda y: y * np.ones(2),
        lambda y: y * y.tolist()[0][0],
    ],
)
def test_values_cannot_leave_torch_and_return_as_constants(function):
    with pytest.raises(TypeError, match="NumPy or into a list"):
        traced(function)


def test_a_branch_that_is_left_out_does_not_spoil_the_jacobian():
    function = Pointwise(lambda y: torch.where(y > 0, -y.sqrt() - 1 / y**0.3, 0.0) - 3 * y)
    y, t = torch.tensor([[-1.0, 0.0]], dtype=torch.float64), torch.zeros(1, dtype=torch.float64)
    program, found = trace(function, y, 0.0, {}), (np.empty(2), np.empty(4), np.empty(2))
    names = _definitions(program.source.replace("math.sqrt", "np.sqrt"))
    with np.errstate(all="ignore"):
        names["linearise"](y[0].numpy(), 0.0, None, program.constants, *found)
    np.testing.assert_array_equal(found[1], [-3, 0, 0, -3])
    np.testing.assert_allclose(function.linearised(y, t, {})[1][0, :, 0], [-3, 0], atol=1e-6)
